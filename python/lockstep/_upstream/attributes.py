"""Changes attributes of another library's module, class or object for the length of a block."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lockstep._upstream import require


@contextlib.contextmanager
def temporarily(owner: object, **values: Any) -> Iterator[None]:
    """Set attributes inside a ``with`` block, and restore them when the block ends.

    An attribute that the owner inherited from its class is inherited again afterwards.

    Raises:
        UpstreamChanged: If the owner lacks one of the attributes, so that setting it would have
            no effect.
    """
    require(owner, *values)
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)

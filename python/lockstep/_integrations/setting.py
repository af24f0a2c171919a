"""Changes another library's object for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def setting(owner: Any, **values: Any) -> Iterator[None]:
    """Change attributes, and put them back. One that has gone from the library is an error."""
    before = {name: getattr(owner, name) for name in values}
    own = vars(owner).keys() & values.keys()
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            delattr(owner, name)
        for name in own:
            setattr(owner, name, before[name])

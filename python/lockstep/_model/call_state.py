"""State that belongs to one call of a model, but cannot travel in the call's arguments."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import nn

from lockstep._upstream.torch.modules import forward_hooks, forward_pre_hooks

Value = TypeVar("Value")


@dataclass(eq=False)
class _Entry(Generic[Value]):
    value: Value


# The entries of the calls that the current context is in, with the innermost call first.
_own_entries: ContextVar[tuple[_Entry[Any], ...]] = ContextVar("lockstep_calls", default=())


_installing = threading.Lock()


def install_once(
    module: nn.Module, hook: Callable[..., Any], before: bool, **options: bool
) -> None:
    """Give a module a hook that stays, and that does nothing until a ``CallState`` has a value.

    A hook that was added for one call would also run in the calls of other threads.

    Args:
        **options: The arguments of torch's method that registers the hook.
    """
    with _installing:
        if before and hook not in forward_pre_hooks(module):
            module.register_forward_pre_hook(hook, **options)
        elif not before and hook not in forward_hooks(module):
            module.register_forward_hook(hook, **options)


class CallState(Generic[Value]):
    """Passes a value to a hook that runs later in the same call, and hides it from other calls.

    A ContextVar would do that by itself, but ``torch.compile`` cannot trace one. With this class, a
    hook can test ``in_use`` without breaking the graph, and only then look for its value.

    Attributes:
        in_use: The entries of all calls that hold a value, in any context. It is usually empty.
    """

    def __init__(self) -> None:
        self.in_use: list[_Entry[Value]] = []

    def get(self) -> Value | None:
        """Return the current call's value, or None if it has none."""
        entry = self._own_entry()
        return None if entry is None else entry.value

    def put(self, value: Value) -> None:
        """Give the current call a value, which it holds until ``take`` is called."""
        self._add(_Entry(value))

    def take(self) -> Value | None:
        """Remove and return the current call's value, or return None if it has none."""
        if (entry := self._own_entry()) is None:
            return None
        self._remove(entry)
        return entry.value

    @contextlib.contextmanager
    def holding(self, value: Value) -> Iterator[None]:
        """Give a value to the calls that are made inside a block."""
        entry = _Entry(value)
        try:
            self._add(entry)
            yield
        finally:
            self._remove(entry)

    def _own_entry(self) -> _Entry[Value] | None:
        return next((entry for entry in _own_entries.get() if entry in self.in_use), None)

    def _add(self, entry: _Entry[Value]) -> None:
        _own_entries.set((entry, *_own_entries.get()))
        self.in_use.append(entry)

    def _remove(self, entry: _Entry[Value]) -> None:
        with contextlib.suppress(ValueError):  # A copy of this context may have removed it.
            self.in_use.remove(entry)
        _own_entries.set(tuple(other for other in _own_entries.get() if other is not entry))

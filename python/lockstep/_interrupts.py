"""Postpones Ctrl-C to a point at which stopping leaves nothing half done.

A KeyboardInterrupt in the middle of an exchange leaves messages half sent, which makes the ranks'
connections unusable. Python cannot interrupt a wait in gloo or NCCL in any case. In the middle of
an offloaded layer's update, a KeyboardInterrupt would leave only some of the weights updated.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class _Handler:
    """Calls the program's own handler at once, and postpones the exception that it raises."""

    def __init__(self, original: Callable[[int, FrameType | None], Any]) -> None:
        self.postpones = True
        self._original = original
        self._postponed: list[BaseException] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._original(number, frame)
        except BaseException as error:
            if self._postponed or not self.postpones:
                self._postponed.clear()
                raise
            self._postponed.append(error)

    def raise_postponed(self) -> None:
        if self._postponed:
            raise self._postponed.pop() from None


def _current_handler() -> Any:
    """Return the handler of Ctrl-C, or None outside the main thread, which Ctrl-C never reaches."""
    in_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if in_main else None


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Raise a first Ctrl-C only at the block's end, or where it is ``allowed``.

    A second Ctrl-C is raised at once.
    """
    if not callable(original := _current_handler()):
        yield
        return
    signal.signal(signal.SIGINT, handler := _Handler(original))
    try:
        yield
    finally:
        if _current_handler() is handler:
            signal.signal(signal.SIGINT, original)
        handler.raise_postponed()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let Ctrl-C into a part of a ``postponed`` block whose errors are shared with all ranks."""
    if not isinstance(handler := _current_handler(), _Handler):
        yield
        return
    try:
        handler.postpones = False
        handler.raise_postponed()
        yield
    finally:
        handler.postpones = True

"""Postpones Ctrl-C to a point at which stopping leaves the ranks in step with each other.

A KeyboardInterrupt in the middle of an exchange leaves messages half sent, after which the ranks'
connections are of no more use. Python cannot interrupt a wait in gloo or NCCL in any case.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class _Handler:
    """Calls the program's own handler at once, and keeps what that raises for later."""

    def __init__(self, original: Callable[[int, FrameType | None], Any]) -> None:
        self.postpones = True
        self._original = original
        self._kept: list[BaseException] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._original(number, frame)
        except BaseException as error:
            if self._kept or not self.postpones:
                self._kept.clear()
                raise
            self._kept.append(error)

    def raise_kept(self) -> None:
        if self._kept:
            raise self._kept.pop() from None


def _current_handler() -> Any:
    """Return None in any thread but the main one, which alone is interrupted."""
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
        handler.raise_kept()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let Ctrl-C interrupt a part of a ``postponed`` block whose errors reach all ranks."""
    if not isinstance(handler := _current_handler(), _Handler):
        yield
        return
    try:
        handler.postpones = False
        handler.raise_kept()
        yield
    finally:
        handler.postpones = True

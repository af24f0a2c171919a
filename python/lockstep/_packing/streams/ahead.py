"""Works one item ahead of the caller, in a thread."""

import atexit
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")

_PATIENCE = 10  # seconds to wait at the end for a source that is stuck


class Ahead(Generic[T]):
    """The thread is a daemon, unlike an executor's, so that a stuck source cannot keep the process.

    Args:
        interrupt: Makes the work fail soon.
    """

    def __init__(self, items: Iterator[T], interrupt: Callable[[], None]) -> None:
        self._items, self._interrupt, self._closed = items, interrupt, False
        self._begin()
        atexit.register(self.close)  # a thread that wakes in gloo after the exit would abort

    def _begin(self) -> None:
        future: Future[T | None] = Future()

        def work() -> None:
            try:
                future.set_result(next(self._items, None))
            except BaseException as error:
                future.set_exception(error)

        self._next = future
        self._thread = threading.Thread(target=work, name="lockstep stream", daemon=True)
        self._thread.start()

    def take(self) -> T | None:
        """Return the next item, or None after the last."""
        if self._closed:
            raise RuntimeError("a later pass over the stream has ended this one")
        if (item := self._next.result()) is not None:
            self._begin()
        return item

    def close(self, patience: float | None = _PATIENCE) -> bool:
        """Stop the work, and report whether it has stopped."""
        if not self._closed:
            self._closed = True
            self._interrupt()
            atexit.unregister(self.close)
        if self._thread is not threading.current_thread():  # which may be collecting garbage
            self._thread.join(patience)
        return not self._thread.is_alive()

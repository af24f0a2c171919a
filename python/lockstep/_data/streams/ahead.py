"""The threads that prepare a stream's windows while the caller trains."""

import atexit
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.util import Finalize
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_AHEAD, _READER = "lockstep stream", "lockstep reader"
_PATIENCE = 10  # seconds to wait at the end for a source that is stuck


class Ahead(Generic[T]):
    """Works one item ahead of the caller.

    The thread is a daemon, unlike an executor's, so that a stuck source cannot keep the process.

    Args:
        interrupt: Makes the work fail soon.
    """

    def __init__(self, items: Iterator[T], interrupt: Callable[[], None]) -> None:
        self._items, self._interrupt, self._closed = items, interrupt, False
        self._begin()
        self._exited = False
        atexit.register(self._exit)  # a thread that wakes in gloo after the exit would abort

    def _begin(self) -> None:
        future: Future[T | None] = Future()

        def work() -> None:
            try:
                future.set_result(next(self._items, None))
            except BaseException as error:
                future.set_exception(error)

        self._next = future
        self._thread = threading.Thread(target=work, name=_AHEAD, daemon=True)
        self._thread.start()

    def take(self) -> T | None:
        """Return the next item, or None after the last."""
        if self._closed:
            raise RuntimeError("a later pass over the stream has ended this one")
        if (item := self._next.result()) is not None:
            self._begin()
        return item

    def close(self, patience: float | None = _PATIENCE) -> bool:
        """Stop the work, and report whether it has stopped so that the caller can clean up."""
        if self._exited:  # the interpreter is taking the modules apart
            return False
        if not self._closed:
            self._closed = True
            self._interrupt()
            atexit.unregister(self._exit)
        if threading.current_thread().name not in (_AHEAD, _READER):  # which may collect garbage
            self._thread.join(patience)
        return not self._thread.is_alive()

    def _exit(self) -> None:
        self.close()
        self._exited = True


class ReaderThread:
    """Makes all calls in one thread, since a SQLite connection works only in the one that opened
    it, and a generator may hold a connection from the peek until the end of the pass."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._thread is threading.current_thread():  # which is collecting garbage
            return function(*arguments)
        if not (self._thread and self._thread.is_alive()):  # a forked process inherits no thread
            self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
            self._thread = threading.Thread(None, _answer, _READER, (self._calls,), daemon=True)
            self._thread.start()
            Finalize(self, self._calls.put, (None,))
        future: Future[T] = Future()
        self._calls.put((future, function, arguments))
        return future.result()


def _answer(calls: "queue.SimpleQueue[Any]") -> None:
    while call := calls.get():
        future, function, arguments = call
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)
        del call, future, function, arguments  # or the reader would outlive its loader

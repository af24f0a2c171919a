"""The threads that prepare a stream's windows while the caller trains."""

import atexit
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.util import Finalize
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_PREFETCH_THREAD, _READER_THREAD = "lockstep stream", "lockstep reader"
_CLOSE_TIMEOUT_SECONDS = 10  # how long to wait at the end for a stream that is stuck


class Prefetcher(Generic[T]):
    """Gets the next item of an iterator in a thread, while the caller uses the current item.

    The thread is a daemon, unlike an executor's, so that a stuck stream cannot block the exit.

    Args:
        items: The iterator, which must not yield None.
        interrupt: A function that makes the iterator raise soon.
    """

    def __init__(self, items: Iterator[T], interrupt: Callable[[], None]) -> None:
        self._items, self._interrupt = items, interrupt
        self._closed = self._exited = False
        self._fetch_next()
        # A thread that returned from gloo while the interpreter exits would abort the process.
        atexit.register(self._at_exit)

    def _fetch_next(self) -> None:
        future: Future[T | None] = Future()

        def fetch() -> None:
            try:
                future.set_result(next(self._items, None))
            except BaseException as error:
                future.set_exception(error)

        self._next = future
        self._thread = threading.Thread(target=fetch, name=_PREFETCH_THREAD, daemon=True)
        self._thread.start()

    def take(self) -> T | None:
        """Return the next item, or None after the last item."""
        if self._closed:
            raise RuntimeError("a later pass over the stream has ended this one")
        if (item := self._next.result()) is not None:
            self._fetch_next()
        return item

    def close(self, timeout: float | None = _CLOSE_TIMEOUT_SECONDS) -> bool:
        """Interrupt the thread, and wait for it to end.

        Returns:
            Whether the thread has ended, so that the caller may close what the iterator uses.
        """
        if self._exited:  # the interpreter is already unloading modules
            return False
        if not self._closed:
            self._closed = True
            self._interrupt()
            atexit.unregister(self._at_exit)
        # The garbage collector may call this method in one of the threads that it would wait for.
        if threading.current_thread().name not in (_PREFETCH_THREAD, _READER_THREAD):
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _at_exit(self) -> None:
        self.close()
        self._exited = True


class ReaderThread:
    """Runs functions in one long-lived thread, whichever thread calls them.

    A generator may hold a SQLite connection from the peek until the end of the pass, and such a
    connection works only in the thread that opened it.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function in the thread, and return its result."""
        if self._thread is threading.current_thread():  # the garbage collector is the caller
            return function(*arguments)
        if not (self._thread and self._thread.is_alive()):  # a forked process inherits no thread
            self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
            self._thread = threading.Thread(
                target=_run_calls, name=_READER_THREAD, args=(self._calls,), daemon=True
            )
            self._thread.start()
            Finalize(self, self._calls.put, (None,))
        future: Future[T] = Future()
        self._calls.put((future, function, arguments))
        return future.result()


def _run_calls(calls: "queue.SimpleQueue[Any]") -> None:
    while call := calls.get():
        future, function, arguments = call
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)
        del call, future, function, arguments  # these would keep the reader alive after its loader

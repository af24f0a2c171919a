"""The thread that loads weights while the model computes.

The thread is built on a bare lock and a ``SimpleQueue``. ``concurrent.futures`` would be shorter,
but it takes its locks in Python code, where Ctrl-C can leave one of them held for ever.
"""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from lockstep._offload.memory.devices import Fetch, Loaded

_Queue = SimpleQueue[Callable[[], None] | None]  # None tells the thread to end.


class Load:
    """The load of one weight, like a future.

    Attributes:
        outcome: The loaded weight, or the error that the load raised. None until the load ends.
        is_queued: Whether the reader thread runs the load. If not, the load has ended already.
        unfinished: A lock that is held until the load ends.
    """

    def __init__(self, fetch: Fetch | Loaded) -> None:
        self.outcome: Loaded | Exception | None = fetch if isinstance(fetch, Loaded) else None
        self.is_queued = self.outcome is None
        self.unfinished = threading.Lock()
        if self.is_queued:
            self.unfinished.acquire()

    def run(self, fetch: Fetch) -> None:
        """Load the weight. The reader thread calls this."""
        try:
            self.outcome = fetch()
        except Exception as error:
            self.outcome = error
        self.unfinished.release()

    def drop_outcome(self) -> None:
        """Drop the loaded tensor, and with it any pages that were mapped for it."""
        self.outcome = None


class LoadThread:
    """Runs loads one at a time, in the order in which they were submitted.

    Because of that order, the load of a weight that was evicted early cannot overwrite the weight
    that took its slot. The thread ends when this object is collected.
    """

    def __init__(self) -> None:
        self._queue: _Queue = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self._queue,), name="lockstep-offload", daemon=True
        )
        self._thread.start()
        # A forked process lacks the thread. Thread.is_alive would tell that too, but Ctrl-C inside
        # that method can mark a live thread as ended.
        self._process = os.getpid()
        weakref.finalize(self, _stop, self._queue, self._thread)

    def submit(self, fetch: Fetch | Loaded) -> Load:
        """Queue a load, unless the weight is loaded already."""
        self._require_own_process()
        load = Load(fetch)
        if not isinstance(fetch, Loaded):
            self._queue.put(partial(load.run, fetch))
        return load

    def discard(self, load: Load) -> None:
        """Free what a load has mapped, on the thread that mapped it."""
        if load.is_queued:
            self._queue.put(load.drop_outcome)
        else:
            load.drop_outcome()

    def wait(self, load: Load) -> Loaded | Exception:
        """Wait until a load has ended, and return its outcome."""
        while load.outcome is None:
            self._require_own_process()
            load.unfinished.acquire(timeout=1)
        return load.outcome

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "an offloaded model cannot run in a forked process\n"
                "hint: offload it in the process that uses it"
            )


def _serve(queue: _Queue) -> None:
    while task := queue.get():
        task()


def _stop(queue: _Queue, thread: threading.Thread) -> None:
    """End the thread. A thread that is inside PyTorch when Python exits aborts the process."""
    queue.put(None)
    if thread is not threading.current_thread():
        thread.join()

"""The thread that carries out loads while the model computes.

It is built on a bare lock and a SimpleQueue. concurrent.futures takes its locks in Python code,
where Ctrl-C can leave one held for ever.
"""

import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from lockstep._offload.memory import Fetch, Loaded

_Queue = SimpleQueue[Callable[[], None] | None]


class Load:
    """A load that has been asked for. ``outcome`` is None until it has ended."""

    def __init__(self, fetch: Fetch) -> None:
        self.outcome: Loaded | Exception | None = None
        self.running = threading.Lock()
        self.running.acquire()
        self._fetch = fetch

    def run(self) -> None:
        try:
            self.outcome = self._fetch()
        except Exception as error:
            self.outcome = error
        self.running.release()

    def forget(self) -> None:
        self.outcome = None


class Reader:
    """Runs loads in order, so one that was given up cannot overwrite a later one's slot."""

    def __init__(self) -> None:
        self._queue: _Queue = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self._queue,), name="lockstep-offload", daemon=True
        )
        self._thread.start()
        self._process = os.getpid()  # Ctrl-C in Thread.is_alive can mark a live thread as ended
        weakref.finalize(self, _stop, self._queue, self._thread)

    def start(self, fetch: Fetch) -> Load:
        load = Load(fetch)
        self._queue.put(load.run)
        return load

    def discard(self, load: Load) -> None:
        """Free what a load has mapped. On the caller's thread, that could swallow a Ctrl-C."""
        self._queue.put(load.forget)

    def wait(self, load: Load) -> Loaded | Exception:
        while load.outcome is None:
            if os.getpid() != self._process:
                raise RuntimeError(
                    "an offloaded model cannot run in a forked process\n"
                    "hint: offload it in the process that uses it"
                )
            load.running.acquire(timeout=1)
        return load.outcome


def _serve(queue: _Queue) -> None:
    while task := queue.get():
        task()


def _stop(queue: _Queue, thread: threading.Thread) -> None:
    """End the thread. One that is inside PyTorch when Python exits would abort the process."""
    queue.put(None)
    if thread is not threading.current_thread():
        thread.join()

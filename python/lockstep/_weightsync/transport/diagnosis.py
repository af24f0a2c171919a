"""Finds the rank that made a transfer fail.

When a rank loses its connection, its own peer is seldom the cause, because that peer was usually
waiting for a third rank. So every rank that sees the failure checks in at the group's store, and a
rank that does not check in is the cause.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from lockstep._upstream.torch.distributed import Store
from lockstep._weightsync.transport import name_ranks

CHECK_IN_SECONDS = 5.0
"""How long the other ranks have to check in."""

_POLL_SECONDS = 0.05

_LINGER_SECONDS = 0.5
"""How long a rank waits for the others to read the cause. It may host the store, and exit next."""

_CAUSE_KEY = "cause"
_NO_STORE = "the group's store does not answer, so its host, which is usually rank 0, may be dead"


class Diagnosis:
    """One rank's part in finding the cause of one failure."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._cause = _NO_STORE

    def find_cause(self) -> str:
        """Check in, and return a description of the cause that is the same on all ranks."""
        _with_deadline(self._check_in_and_wait)
        return self._cause

    def report_own_failure(self, error: BaseException) -> None:
        """Tell the other ranks that the failure began on this rank."""
        cause = f"rank {self._rank} failed with {type(error).__name__}: {error}"
        _with_deadline(lambda: self._propose(cause))

    def _check_in_and_wait(self) -> None:
        store, keys = self._store, [str(rank) for rank in range(self._size)]
        store.set(keys[self._rank], "here")
        deadline = time.monotonic() + CHECK_IN_SECONDS
        while time.monotonic() < deadline and not (store.check([_CAUSE_KEY]) or store.check(keys)):
            time.sleep(_POLL_SECONDS)
        cause = "all ranks are alive, so the network failed or the timeout is too short"
        if not store.check([_CAUSE_KEY]):
            absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
            if absent:
                cause = f"no answer from {name_ranks(absent)}: dead, stuck, or not in this call"
        self._propose(cause)

    def _propose(self, cause: str) -> None:
        """Record a cause in the store. If another rank has recorded one, adopt that instead."""
        self._cause = cause  # This stands if the store fails in the next line.
        self._cause = self._store.compare_set(_CAUSE_KEY, "", cause).decode()
        time.sleep(_LINGER_SECONDS)


def _with_deadline(use_store: Callable[[], None]) -> None:
    """Call a function in a thread, because a store blocks for minutes if its host is frozen."""

    def ignoring_store_errors() -> None:
        with contextlib.suppress(RuntimeError):
            use_store()

    thread = threading.Thread(target=ignoring_store_errors, daemon=True)
    thread.start()
    thread.join(2 * CHECK_IN_SECONDS)

"""Finds the rank that made a sync fail.

A rank's own peer is seldom to blame: it was waiting for another. So all ranks that fail sign in
at the group's store, and whoever does not is the cause.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from torch._C._distributed_c10d import Store

from lockstep._weightsync.transport import name_ranks

PATIENCE = 5.0
"""The seconds that the other ranks have to sign in."""

_NO_STORE = "the group's store does not answer, so its host, which is usually rank 0, may be dead"


class RollCall:
    """One rank's part in the roll call of one WeightSync."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._verdict = _NO_STORE

    def call(self) -> str:
        """Sign in, and return the verdict that all ranks share."""
        _attempt(self._call)
        return self._verdict

    def report_failure(self, error: BaseException) -> None:
        """Tell the others that the failure began on this rank."""
        verdict = f"rank {self._rank} failed with {type(error).__name__}: {error}"
        _attempt(lambda: self._settle(verdict))

    def _call(self) -> None:
        store, ranks = self._store, [str(rank) for rank in range(self._size)]
        store.set(ranks[self._rank], "here")
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and not (store.check(["verdict"]) or store.check(ranks)):
            time.sleep(0.05)
        verdict = "all ranks are alive, so the network failed or the timeout is too short"
        if not store.check(["verdict"]) and (
            absent := [int(r) for r in ranks if not store.check([r])]
        ):
            verdict = f"no answer from {name_ranks(absent)}: dead, stuck, or not in this call"
        self._settle(verdict)

    def _settle(self, verdict: str) -> None:
        """Record a verdict, unless another rank was first."""
        self._verdict = verdict
        self._verdict = self._store.compare_set("verdict", "", verdict).decode()
        time.sleep(0.5)  # This process may host the store, and is likely to exit next.


def _attempt(action: Callable[[], None]) -> None:
    """Use the store from a thread, since it blocks for minutes if its host is frozen."""

    def quietly() -> None:
        with contextlib.suppress(RuntimeError):
            action()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    thread.join(2 * PATIENCE)

"""Finds the rank that made a sync fail.

A rank's own peer is seldom to blame: it was waiting for another. So all ranks that fail sign in
at the group's store, and whoever does not is the cause.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

PATIENCE = 5.0
"""The seconds that the other ranks have to sign in."""

_NO_STORE = "the group's store does not answer, so its host, which is usually rank 0, may be dead"


class RollCall:
    """One rank's part in the roll call of one WeightSync."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self._group, self._name = group, name
        self._verdict = _NO_STORE

    def call(self) -> str:
        """Sign in, and return the verdict that all ranks share."""
        _attempt(self._call)
        return self._verdict

    def report_failure(self, error: BaseException) -> None:
        """Tell the others that the failure began on this rank."""
        verdict = f"rank {self._group.rank()} failed with {type(error).__name__}: {error}"
        _attempt(lambda: self._settle(self._store(), verdict))

    def _store(self) -> Store:
        store = dist.distributed_c10d._get_process_group_store(self._group)
        return PrefixStore(f"lockstep/sync/{self._name}", store)

    def _call(self) -> None:
        store, ranks = self._store(), [str(rank) for rank in range(self._group.size())]
        store.set(ranks[self._group.rank()], "here")
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and not (store.check(["verdict"]) or store.check(ranks)):
            time.sleep(0.05)
        verdict = "all ranks are alive, so the network failed or the timeout is too short"
        if not store.check(["verdict"]) and (
            absent := [int(r) for r in ranks if not store.check([r])]
        ):
            verdict = f"no answer from {name_ranks(absent)}: dead, stuck, or not in this call"
        self._settle(store, verdict)

    def _settle(self, store: Store, verdict: str) -> None:
        """Record a verdict, unless another rank was first."""
        self._verdict = verdict
        self._verdict = store.compare_set("verdict", "", verdict).decode()
        time.sleep(0.5)  # This process may host the store, and is likely to exit next.


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in sorted(set(ranks))]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f"rank{'s' * (len(names) > 1)} {', '.join(names[:8])}{more}"


def _attempt(action: Callable[[], None]) -> None:
    """Use the store from a thread, since it blocks for minutes if its host is frozen."""

    def quietly() -> None:
        with contextlib.suppress(RuntimeError):
            action()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    thread.join(2 * PATIENCE)

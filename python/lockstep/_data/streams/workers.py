"""Has a rank's shards read, either in the rank's own process or in its workers."""

import threading
import weakref
from collections import Counter
from collections.abc import Mapping
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np

from lockstep._data.streams.blocks import RowCheck
from lockstep._data.streams.fixed_readers import FixedReaders
from lockstep._data.streams.messages import ReadResult, Request, Reread
from lockstep._data.streams.reader import FirstRows, Reader
from lockstep._data.streams.samples import Checks
from lockstep._data.streams.shards import ShardId, Stream
from lockstep._data.streams.threads import ReaderThread
from lockstep._data.streams.worker_info import WorkerInfo
from lockstep._data.streams.worker_process import WorkerOptions, WorkerProcess

# Names a reader: a worker's id, the shard of a PyTorch stream that a worker was started for, or
# None for the rank's own process.
_ReaderKey = int | ShardId | None


class WatchFor(NamedTuple):
    """What the user has not told the loader, so that the readers must look out for it.

    Attributes:
        division: Whether to watch for a PyTorch stream that divides itself among workers.
        state: Whether to watch for state in the user's functions.
    """

    division: bool
    state: bool


class _Pass(NamedTuple):
    """The arguments of ``Reader.begin``."""

    checks: Checks
    epoch: int
    stateful: bool


class Workers:
    """The readers of one rank.

    The shards of a Hugging Face stream share ``num_workers`` processes. A PyTorch stream divides
    itself by ``get_worker_info()``, so each of its shards gets a process of its own, which is told
    which worker of how many it is. Without workers, a thread of the rank reads.

    Attributes:
        abandoned: Setting this event makes a read that is in progress raise.
    """

    def __init__(
        self, stream: Stream, options: WorkerOptions, seed: int, rank: int, watch_for: WatchFor
    ) -> None:
        self.stream, self.options = stream, options
        self.abandoned = threading.Event()
        self._seed, self._rank, self._watch_for = seed, rank, watch_for
        self._own_reader = Reader(stream, watch_for.state)
        self._own_reader.is_abandoned = self.abandoned.is_set
        self._thread = ReaderThread()
        Finalize(self, _close_reader, (weakref.ref(self._own_reader),), exitpriority=0)
        self._pass: _Pass | None = None
        self._processes: dict[_ReaderKey, WorkerProcess] = {}
        # The workers that have peeked and wait for the first pass, by id and number of workers.
        self._after_peek: dict[tuple[int, int], WorkerProcess] = {}
        self._reader_of: dict[ShardId, _ReaderKey] = {}  # for each open shard
        # The number of open shards by reader and component. The component None counts all of them.
        self._open_counts: Counter[tuple[_ReaderKey, int | None]] = Counter()

    def peek(self, check: RowCheck[Any], component: int, shards: int, worker: int) -> FirstRows:
        """Return the first rows of a component.

        Args:
            check: As in ``Reader.peek``.
            component: The component.
            shards: How many shards the component has.
            worker: The worker that is to read a Hugging Face stream, modulo the number of workers.
        """
        if not (workers := self.options.num_workers):
            return self._thread.call(self._own_reader.peek, check, component)
        if not self.stream.is_pytorch:
            worker %= workers
            if (worker, workers) not in self._after_peek:
                process = self._start(worker, workers, salt=(0, self._rank, worker))
                self._after_peek[worker, workers] = process
            found: FirstRows = self._after_peek[worker, workers].call("peek", check, component)
            return found
        for shard in range(shards):
            process = self._after_peek[shard, shards] = self._start(shard, shards, (self._rank,))
            found = process.call("peek", check, component)
            if found.rows:
                break
        return found._replace(shards=shard + 1)

    def begin(
        self, checks: Checks, epoch: int, shard_counts: list[int], fixed_readers: FixedReaders
    ) -> None:
        """Start a pass.

        Args:
            checks: What the readers check of each row.
            epoch: The epoch.
            shard_counts: For each partition of a PyTorch stream, the number of shards.
            fixed_readers: The shards that a particular worker must read.
        """
        if self._pass:
            self.close()
        self.abandoned.clear()
        self._pass = _Pass(checks, epoch, stateful=fixed_readers.shard_counts is None)
        self._shard_counts, self._fixed = shard_counts, fixed_readers
        self._thread.call(self._own_reader.begin, *self._pass)
        workers = 0 if self.stream.is_pytorch else self.options.num_workers
        for worker in range(workers):
            salt = epoch, self._rank, worker
            process = self._after_peek.pop((worker, workers), None)
            if process and epoch:  # the worker was seeded for epoch 0
                process.call("seed", self._seed_for(salt))
            self._processes[worker] = process or self._start(worker, workers, salt)
            self._processes[worker].call("begin", *self._pass)

    def read(self, requests: Mapping[ShardId, Request]) -> dict[ShardId, ReadResult]:
        """Answer a request for each of some shards. A request to close a shard has no answer."""
        requests = {k: v for k, v in requests.items() if v is not None or k in self._reader_of}
        resumes = any(isinstance(request, Reread) for request in requests.values())
        can_retry = resumes and self.stream.is_pytorch and bool(self._after_peek)
        try:
            return self._read(requests)
        except ValueError:
            if not can_retry:
                raise
        # A worker that has peeked has another seed than a worker that is started for a pass. The
        # saved run may have used either kind, so the other kind is tried too.
        self.close()
        return self._read(requests)

    def _read(self, requests: Mapping[ShardId, Request]) -> dict[ShardId, ReadResult]:
        for key in sorted(requests, key=self._fixed.includes, reverse=True):
            if key not in self._reader_of:
                reader = self._reader_of[key] = self._choose_reader(key)
                self._open_counts.update([(reader, key.component), (reader, None)])
        by_reader: dict[_ReaderKey, dict[ShardId, Request]] = {}
        for key, request in requests.items():
            by_reader.setdefault(self._reader_of[key], {})[key] = request

        own_requests = by_reader.pop(None, {})
        for reader, its_requests in by_reader.items():
            self._processes[reader].send("read", its_requests)
        results = self._thread.call(self._own_reader.read, own_requests) if own_requests else {}
        for reader in by_reader:
            results.update(self._processes[reader].receive())

        for key in requests:
            if key not in results or results[key].ended:
                reader = self._reader_of.pop(key)
                self._open_counts.subtract([(reader, key.component), (reader, None)])
        return results

    def changed_variables(self) -> set[str]:
        """Return the variables that the user's functions have changed although none should."""
        if not self._processes:
            return self._thread.call(self._own_reader.changed_variables)
        return set().union(*(each.call("changed_variables") for each in self._processes.values()))

    def close(self) -> None:
        """End all workers, and close all shards."""
        for process in *self._processes.values(), *self._after_peek.values():
            process.close()
        self._processes, self._after_peek = {}, {}
        self._reader_of, self._open_counts = {}, Counter()
        self._thread.call(self._own_reader.close)

    def _choose_reader(self, key: ShardId) -> _ReaderKey:
        if self.stream.is_pytorch:
            return self._start_pytorch_reader(key)
        if not self._processes:
            return None
        if self._fixed.includes(key):
            return self._fixed.worker(key.component, key.partition) % len(self._processes)
        counts = self._open_counts
        return min(self._processes, key=lambda w: (counts[w, key.component], counts[w, None]))

    def _start_pytorch_reader(self, key: ShardId) -> _ReaderKey:
        assert self._pass
        workers = self._shard_counts[key.partition]
        if workers == 1 and not self.options.num_workers:
            return None
        process = self._after_peek.pop((key.number, workers), None)
        salt = self._pass.epoch, 1, *key  # saved states depend on these seeds
        self._processes[key] = process or self._start(key.number, workers, salt)
        self._processes[key].call("begin", *self._pass)
        return key

    def _seed_for(self, salt: tuple[int, ...]) -> int:
        return int(np.random.SeedSequence([self._seed, *salt]).generate_state(1)[0])

    def _start(self, worker: int, workers: int, salt: tuple[int, ...]) -> WorkerProcess:
        reads_for_all = self._watch_for.division and workers < self.options.num_workers
        info = WorkerInfo(worker, workers, self._seed_for(salt), reads_for_all)
        watches_state, is_abandoned = self._watch_for.state, self.abandoned.is_set
        return WorkerProcess(self.stream, info, self.options, watches_state, is_abandoned)


def _close_reader(reference: "weakref.ref[Reader]") -> None:
    """Close a reader's shards before the exit, which Arrow's threads could otherwise hold up."""
    if reader := reference():
        reader.close()

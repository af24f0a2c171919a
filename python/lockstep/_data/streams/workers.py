"""Has a rank's shards read, in this process or in workers."""

import gc
import math
import multiprocessing
import random
import signal
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from lockstep._data.streams.ahead import ReaderThread
from lockstep._data.streams.pins import Pins
from lockstep._data.streams.reader import (
    Check,
    Peeked,
    Reader,
    Request,
    Reread,
    Rows,
    ShardId,
    Stopped,
)
from lockstep._data.streams.samples import Checks
from lockstep._data.streams.shards import Stream
from lockstep._data.streams.worker_info import WorkerInfo
from lockstep._errors import HintedError
from lockstep._upstream import UpstreamChanged

_POLL = 0.1  # seconds


@dataclass(frozen=True)
class Options:
    """DataLoader's arguments of the same names."""

    num_workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    timeout: float = 0

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Options":
        checked: DataLoader[Any] = DataLoader([], **arguments)  # type: ignore[arg-type]
        return cls(**{field.name: getattr(checked, field.name) for field in fields(cls)})


class WorkerDied(HintedError, RuntimeError):
    """A worker process ended while it was still needed."""


class Doubts(NamedTuple):
    """What the user has not said, and must be watched for.

    Attributes:
        division: Whether a PyTorch dataset divides itself among workers.
        state: Whether the user's functions have state.
    """

    division: bool
    state: bool


class Workers:
    """A PyTorch dataset divides itself by ``get_worker_info``, so each of its shards gets a process
    that is told which worker of how many it is. Other shards share ``num_workers`` processes."""

    def __init__(
        self, stream: Stream, options: Options, seed: int, rank: int, doubts: Doubts
    ) -> None:
        self.stream, self.options, self._seed, self._rank = stream, options, seed, rank
        self.stopping = threading.Event()
        self._doubts = doubts
        self._reader = Reader(stream, doubts.state)
        self._reader.stopped = self.stopping.is_set
        self._thread = ReaderThread()
        Finalize(self, _close, (weakref.ref(self._reader),), exitpriority=0)
        self._processes: dict[Hashable, _Process] = {}
        self._peeked: dict[tuple[int, int], _Process] = {}  # by which worker of how many
        self._homes: dict[ShardId, Hashable] = {}
        self._loads: Counter[tuple[Hashable, int | None]] = Counter()  # by source, and in all
        self._begun: tuple[Checks, int, bool] | None = None

    def peek(self, check: Check[Any], source: int, shards: int, worker: int) -> Peeked:
        """Return the first rows of a source that has so many shards, as one worker reads them."""
        if not (workers := self.options.num_workers):
            return self._thread.call(self._reader.peek, check, source)
        if self.stream.pytorch is None:
            if (seat := (worker % workers, workers)) not in self._peeked:
                self._peeked[seat] = self._start(*seat, 0, self._rank, seat[0])
            peeked: Peeked = self._call(self._peeked[seat], "peek", check, source)
            return peeked
        for shard in range(shards):
            self._peeked[shard, shards] = self._start(shard, shards, self._rank)
            peeked = self._call(self._peeked[shard, shards], "peek", check, source)
            if peeked.rows:
                break
        return peeked._replace(shards=shard + 1)

    def begin(self, checks: Checks, epoch: int, counts: list[int], pins: Pins) -> None:
        """Start a pass, in which a PyTorch dataset's parts have so many shards each."""
        if self._begun:
            self.close()
        self.stopping.clear()
        self._begun, self._counts, self._pins = (checks, epoch, pins.shards is None), counts, pins
        self._thread.call(self._reader.begin, *self._begun)
        workers = self.options.num_workers if self.stream.pytorch is None else 0
        for worker in range(workers):
            salt = epoch, self._rank, worker
            process = self._peeked.pop((worker, workers), None)
            if process and epoch:
                self._call(process, "seed", self._seed_for(*salt))
            self._processes[worker] = process or self._start(worker, workers, *salt)
            self._call(self._processes[worker], "begin", *self._begun)

    def read(self, requests: Mapping[ShardId, Request]) -> dict[ShardId, Rows]:
        requests = {
            k: asked for k, asked in requests.items() if asked is not None or k in self._homes
        }
        restarts = self._peeked and any(isinstance(each, Reread) for each in requests.values())
        try:
            return self._read(requests)
        except ValueError:
            if not restarts or self.stream.pytorch is None:
                raise
        # A worker that has peeked has another seed than those which are started for a pass, and
        # the saved run may have had either kind.
        self.close()
        return self._read(requests)

    def _read(self, requests: Mapping[ShardId, Request]) -> dict[ShardId, Rows]:
        for key in sorted(requests, key=self._pins.holds, reverse=True):
            if key not in self._homes:
                home = self._homes[key] = self._home(key)
                self._loads.update([(home, key.source), (home, None)])
        shares: dict[Hashable, dict[ShardId, Request]] = {}
        for key, request in requests.items():
            shares.setdefault(self._homes[key], {})[key] = request
        own = shares.pop(None, {})
        for home, share in shares.items():
            self._processes[home].send("read", share)
        replies = self._thread.call(self._reader.read, own) if own else {}
        for home in shares:
            replies.update(self._receive(self._processes[home]))
        for key in requests:
            if key not in replies or replies[key].ended:
                home = self._homes.pop(key)
                self._loads.subtract([(home, key.source), (home, None)])
        return replies

    def changed(self) -> set[str]:
        """Return the variables that the user's functions were not expected to change, but have."""
        if not self._processes:
            return self._thread.call(self._reader.changed)
        return set().union(*(self._call(each, "changed") for each in self._processes.values()))

    def close(self) -> None:
        for process in *self._processes.values(), *self._peeked.values():
            process.close()
        self._processes, self._peeked, self._homes, self._loads = {}, {}, {}, Counter()
        self._thread.call(self._reader.close)

    def _home(self, key: ShardId) -> Hashable:
        """Choose the process for a shard. None is this one."""
        assert self._begun
        if self.stream.pytorch is None:
            if self._processes and self._pins.holds(key):
                return self._pins.worker(key.source, key.part) % len(self._processes)
            loads = self._loads
            return min(
                self._processes, key=lambda w: (loads[w, key.source], loads[w, None]), default=None
            )
        count = self._counts[key.part]
        if count == 1 and not self.options.num_workers:
            return None
        process = self._peeked.pop((key.number, count), None)
        self._processes[key] = process or self._start(key.number, count, self._begun[1], 1, *key)
        self._call(self._processes[key], "begin", *self._begun)
        return key

    def _seed_for(self, *salt: int) -> int:
        return int(np.random.SeedSequence([self._seed, *salt]).generate_state(1)[0])

    def _start(self, worker: int, workers: int, *salt: int) -> "_Process":
        unsure = self._doubts.division and workers < self.options.num_workers
        info = WorkerInfo(worker, workers, self._seed_for(*salt), unsure)
        return _Process(self.stream, info, self.options, self._doubts.state)

    def _call(self, process: "_Process", method: str, *arguments: Any) -> Any:
        process.send(method, *arguments)
        return self._receive(process)

    def _receive(self, process: "_Process") -> Any:
        deadline = time.monotonic() + (self.options.timeout or math.inf)
        while not process.pipe.poll(_POLL) and process.process.is_alive():
            if self.stopping.is_set():
                raise Stopped
            if time.monotonic() > deadline:
                raise RuntimeError(f"the stream gave no rows for {self.options.timeout} seconds")
        return process.receive()


class _Process:
    def __init__(self, stream: Stream, info: WorkerInfo, options: Options, watches: bool) -> None:
        context = options.multiprocessing_context or multiprocessing
        self.pipe, theirs = context.Pipe()
        arguments = theirs, self.pipe, stream, info, options.worker_init_fn, watches
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.close = Finalize(self, _end, (self.process, self.pipe))  # never in a forked process

    def send(self, method: str, *arguments: Any) -> None:
        self.pipe.send((method, arguments))

    def receive(self) -> Any:
        try:
            if not self.pipe.poll():
                raise EOFError
            answer, error, trace = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            raise WorkerDied(
                f"a worker that read the stream ended with status {self.process.exitcode}",
                "if it ran out of memory, lower window or num_workers",
                ["window", "num_workers"],
            ) from None
        if error:
            raise error from RuntimeError(f"in a worker:\n{trace}")
        return answer


def _close(reference: "weakref.ref[Reader]") -> None:
    """Close the open shards before the exit, which Arrow's threads could otherwise hold up."""
    if reader := reference():
        reader.close()


def _end(process: Any, pipe: Any) -> None:
    process.kill()
    process.join()
    pipe.close()


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _serve(
    pipe: Any,
    parents_end: Any,
    stream: Stream,
    info: WorkerInfo,
    initialize: Callable[[int], None] | None,
    watches: bool,
) -> None:
    """Answer calls of a reader's methods, until the rank is gone."""
    gc.freeze()  # the rank's garbage may hold its files and threads
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the rank's to handle
    torch.set_num_threads(1)
    _seed(info.seed)
    reader, is_set_up = Reader(stream, watches), False
    try:
        while True:
            method, arguments = pipe.recv()
            try:
                if not is_set_up:  # here, so that the rank is told of any error
                    if stream.pytorch is not None:
                        info.install(stream.pytorch)
                    if initialize:
                        initialize(info.worker)
                    is_set_up = True
                answer = (_seed if method == "seed" else getattr(reader, method))(*arguments)
                info.check_use()
                pipe.send((answer, None, None))
            except Exception as error:
                pipe.send((None, _picklable(error), traceback.format_exc()))
    except (EOFError, OSError):
        return


def _picklable(error: Exception) -> Exception:
    """Return an error that can be sent to the rank. Lockstep's own errors keep their data."""
    if isinstance(error, HintedError | UpstreamChanged):
        return error
    return (ValueError if isinstance(error, ValueError) else RuntimeError)(str(error))

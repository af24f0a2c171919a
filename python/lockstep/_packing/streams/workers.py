"""Has a rank's shards read, in this process or in workers."""

import gc
import math
import multiprocessing
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields
from multiprocessing.util import Finalize
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lockstep._packing.streams.reader import Check, Reader, Reread, Rows, ShardId, Stopped
from lockstep._packing.streams.samples import Checks
from lockstep._packing.streams.shards import Stream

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


class Workers:
    """A PyTorch dataset divides itself by ``get_worker_info``, so each of its shards gets a process
    that is told which worker of how many it is. Other shards share ``num_workers`` processes."""

    def __init__(self, stream: Stream, options: Options, seed: int, rank: int) -> None:
        self.stream, self.options, self._seed, self._rank = stream, options, seed, rank
        self.stopping = threading.Event()
        self._reader = Reader(stream)
        self._reader.stopped = self.stopping.is_set
        self._processes: dict[Hashable, _Process] = {}
        self._peeked: dict[Hashable, _Process] = {}
        self._homes: dict[ShardId, Hashable] = {}

    def peek(self, check: Check[Any], worker: int, workers: int, alike: bool) -> list[Any]:
        """Return the first rows that a worker would read.

        Unless all are to draw random numbers ``alike``, training goes on from there.
        """
        if not self.options.num_workers or self.stream.pytorch is None:
            return self._reader.peek(check, alike)
        process = self._start(worker, workers, 0 if alike else self._rank)
        try:
            process.send("peek", check, alike)
            rows: list[Any] = self._receive(process)
            return rows
        finally:
            if alike:
                process.close()
            else:
                self._peeked[worker, workers] = process

    def begin(self, checks: Checks, epoch: int, counts: list[int]) -> None:
        """Start a pass, in which a PyTorch dataset's parts have so many shards each."""
        self.close()
        self.stopping.clear()
        self._begun, self._counts = (checks, epoch), counts
        self._reader.begin(checks, epoch)
        salt = epoch, self._rank
        for worker in range(self.options.num_workers if self.stream.pytorch is None else 0):
            self._processes[worker] = self._start(worker, self.options.num_workers, *salt, worker)
            self._processes[worker].send("begin", *self._begun)
            self._receive(self._processes[worker])

    def read(self, requests: Mapping[ShardId, float | Reread | None]) -> dict[ShardId, Rows]:
        shares: dict[Hashable, dict[ShardId, float | Reread | None]] = {}
        requests = {
            k: asked for k, asked in requests.items() if asked is not None or k in self._homes
        }
        for key, request in requests.items():
            if key not in self._homes:
                self._homes[key] = self._home(key)
            shares.setdefault(self._homes[key], {})[key] = request
        own = shares.pop(None, {})
        for home, share in shares.items():
            self._processes[home].send("read", share)
        replies = self._reader.read(own)
        for home in shares:
            replies.update(self._receive(self._processes[home]))
        for key in requests:
            if key not in replies or replies[key].ended:
                del self._homes[key]
        return replies

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].close()
        self._reader.close()
        self._homes = {}

    def _home(self, key: ShardId) -> Hashable:
        """Choose the process for a shard. None is this one."""
        if self.stream.pytorch is None:
            loads = Counter((home, other.source) for other, home in self._homes.items())
            totals = Counter(self._homes.values())
            return min(
                self._processes, key=lambda w: (loads[w, key.source], totals[w]), default=None
            )
        count = self._counts[key.part]
        if count == 1 and not self.options.num_workers:
            return None
        process = self._peeked.pop((key.number, count), None)
        self._processes[key] = process or self._start(key.number, count, self._begun[1], 1, *key)
        self._processes[key].send("begin", *self._begun)
        self._receive(self._processes[key])
        return key

    def _start(self, worker: int, workers: int, *salt: int) -> "_Process":
        seed = int(np.random.SeedSequence([self._seed, *salt]).generate_state(1)[0])
        info = SimpleNamespace(id=worker, num_workers=workers, seed=seed, dataset=None)
        return _Process(self.stream, info, self.options)

    def _receive(self, process: "_Process") -> Any:
        deadline = time.monotonic() + (self.options.timeout or math.inf)
        while not process.pipe.poll(_POLL) and process.process.is_alive():
            if self.stopping.is_set():
                raise Stopped
            if time.monotonic() > deadline:
                raise RuntimeError(f"the stream gave no rows for {self.options.timeout} seconds")
        return process.receive()


class _Process:
    def __init__(self, stream: Stream, info: SimpleNamespace, options: Options) -> None:
        context = options.multiprocessing_context or multiprocessing
        self.pipe, theirs = context.Pipe()
        arguments = theirs, self.pipe, stream, info, options.worker_init_fn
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
            raise RuntimeError(
                f"a worker that read the stream ended with status {self.process.exitcode}\n"
                "hint: if it ran out of memory, lower window or num_workers"
            ) from None
        if error:
            raise error from RuntimeError(f"in a worker:\n{trace}")
        return answer


def _end(process: Any, pipe: Any) -> None:
    process.kill()
    process.join()
    pipe.close()


def _serve(
    pipe: Any,
    parents_end: Any,
    stream: Stream,
    info: SimpleNamespace,
    initialize: Callable[[int], None] | None,
) -> None:
    """Answer calls of a reader's methods, until the rank is gone."""
    gc.freeze()  # the rank's garbage may hold its files and threads
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the rank's to handle
    torch.set_num_threads(1)
    torch.manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(info.seed)
    if stream.pytorch is not None:
        info.dataset = stream.pytorch
        vars(sys.modules["torch.utils.data._utils.worker"])["_worker_info"] = info
    reader = Reader(stream)
    try:
        while True:
            method, arguments = pipe.recv()
            try:
                if initialize:
                    initialize(info.id)
                    initialize = None
                pipe.send((getattr(reader, method)(*arguments), None, None))
            except Exception as error:
                kind = ValueError if isinstance(error, ValueError) else RuntimeError
                pipe.send((None, kind(str(error)), traceback.format_exc()))
    except (EOFError, OSError):
        return

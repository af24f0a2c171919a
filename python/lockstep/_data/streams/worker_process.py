"""A worker process, which runs the methods of a ``Reader`` at its rank's request."""

import gc
import math
import multiprocessing
import random
import signal
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lockstep._data.streams.open_shard import PassAbandoned
from lockstep._data.streams.reader import Reader
from lockstep._data.streams.shards import Stream
from lockstep._data.streams.worker_info import WorkerInfo
from lockstep._errors import HintedError
from lockstep._upstream import UpstreamChanged

_POLL_SECONDS = 0.1  # how often a waiting rank checks whether it should stop waiting


@dataclass(frozen=True)
class WorkerOptions:
    """The arguments of ``DataLoader`` that have the same names."""

    num_workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    timeout: float = 0

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "WorkerOptions":
        """Return the options among some arguments, which ``DataLoader`` checks first."""
        checked: DataLoader[Any] = DataLoader([], **arguments)  # type: ignore[arg-type]
        return cls(**{field.name: getattr(checked, field.name) for field in fields(cls)})


class WorkerDied(HintedError, RuntimeError):
    """A worker process ended while it was still needed."""


class WorkerProcess:
    """Starts a worker, and lets the rank call the methods of the worker's ``Reader``.

    Args:
        stream: The stream to read.
        info: The worker's id and seed.
        options: How to start the worker, and how long to wait for it.
        watches_state: As in ``Reader``.
        is_abandoned: Says whether the rank has left its loop, and so should stop waiting.

    Attributes:
        close: A function that ends the worker. It does nothing in a forked copy of the rank.
    """

    def __init__(
        self,
        stream: Stream,
        info: WorkerInfo,
        options: WorkerOptions,
        watches_state: bool,
        is_abandoned: Callable[[], bool],
    ) -> None:
        self._timeout, self._is_abandoned = options.timeout, is_abandoned
        context = options.multiprocessing_context or multiprocessing
        self._pipe, workers_end = context.Pipe()
        arguments = workers_end, self._pipe, stream, info, options.worker_init_fn, watches_state
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        workers_end.close()
        self.close = Finalize(self, _kill, (self._process, self._pipe))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the reader, or "seed" to seed the worker, and return the result."""
        self.send(method, *arguments)
        return self.receive()

    def send(self, method: str, *arguments: Any) -> None:
        """Start a call, whose result ``receive`` returns."""
        self._pipe.send((method, arguments))

    def receive(self) -> Any:
        """Wait for the result of a call, or raise the call's error."""
        deadline = time.monotonic() + (self._timeout or math.inf)
        while not self._pipe.poll(_POLL_SECONDS) and self._process.is_alive():
            if self._is_abandoned():
                raise PassAbandoned
            if time.monotonic() > deadline:
                raise RuntimeError(f"the stream gave no rows for {self._timeout} seconds")
        try:
            if not self._pipe.poll():
                raise EOFError
            result, error, trace = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise WorkerDied(
                f"a worker that read the stream ended with status {self._process.exitcode}",
                "if it ran out of memory, lower window or num_workers",
                ["window", "num_workers"],
            ) from None
        if error:
            raise error from RuntimeError(f"in a worker:\n{trace}")
        return result


def _kill(process: Any, pipe: Any) -> None:
    process.kill()
    process.join()
    pipe.close()


def _serve(
    pipe: Any,
    ranks_end: Any,
    stream: Stream,
    info: WorkerInfo,
    worker_init_fn: Callable[[int], None] | None,
    watches_state: bool,
) -> None:
    """Answer the rank's calls until the rank closes the pipe. This is the worker's main loop."""
    gc.freeze()  # collecting the garbage that was inherited could close the rank's files
    ranks_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the rank handles Ctrl-C
    torch.set_num_threads(1)
    _seed(info.seed)
    reader, is_set_up = Reader(stream, watches_state), False
    try:
        while True:
            method, arguments = pipe.recv()
            try:
                if not is_set_up:  # within the first call, so that the rank is told of any error
                    if stream.is_pytorch:
                        info.install(stream.pytorch_dataset)
                    if worker_init_fn:
                        worker_init_fn(info.worker)
                    is_set_up = True
                result = (_seed if method == "seed" else getattr(reader, method))(*arguments)
                info.check_use()
                pipe.send((result, None, None))
            except Exception as error:
                pipe.send((None, _picklable(error), traceback.format_exc()))
    except (EOFError, OSError):
        return


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _picklable(error: Exception) -> Exception:
    """Return an error that can be sent to the rank. Lockstep's own errors keep their data."""
    if isinstance(error, HintedError | UpstreamChanged):
        return error
    return (ValueError if isinstance(error, ValueError) else RuntimeError)(str(error))

"""What ``get_worker_info()`` returns in a worker that reads a PyTorch stream."""

import warnings
from typing import Any

from lockstep._errors import InputError
from lockstep._upstream.torch.workers import set_worker_info


class WorkerInfo:
    """Has the attributes of PyTorch's ``WorkerInfo``, and records which of them the stream reads.

    Unless the user says how a stream is divided, one worker reads it and is told that there is no
    other worker. That gives all rows if the stream ignores workers, or divides itself by
    ``num_workers``. It loses rows if the stream looks only at ``id``.

    Args:
        worker: The worker's id.
        workers: The number of workers.
        seed: The worker's seed.
        reads_for_all: Whether this worker reads alone although the user asked for several workers.
    """

    def __init__(self, worker: int, workers: int, seed: int, reads_for_all: bool) -> None:
        self.worker, self.seed = worker, seed
        self._workers, self._needs_check = workers, reads_for_all
        self._attributes_read: set[str] = set()

    @property
    def id(self) -> int:
        self._attributes_read.add("id")
        return self.worker

    @property
    def num_workers(self) -> int:
        self._attributes_read.add("num_workers")
        return self._workers

    @property
    def dataset(self) -> Any:
        self._attributes_read.add("dataset")  # a worker_init_fn may store the id in the dataset
        return self._dataset

    def install(self, dataset: Any) -> None:
        """Make ``get_worker_info()`` return this object in this process."""
        self._dataset = dataset
        set_worker_info(self)

    def check_use(self) -> None:
        """Refuse a stream that may be leaving rows to workers which do not exist."""
        if not (self._needs_check and self._attributes_read):
            return
        name = type(self._dataset).__name__
        if "num_workers" not in self._attributes_read:
            raise InputError(
                f"{name} depends on which worker reads it, so it cannot be known whether it "
                "divides itself",
                "pass divided='workers' if each worker gets rows of its own, or divided=False if "
                "each would get all rows",
                ["divided"],
            )
        self._needs_check = False
        warnings.warn(
            f"one worker reads all of {name}; if it divides itself by get_worker_info(), pass "
            "divided='workers' so that all workers share the work",
            stacklevel=1,
        )

"""What ``get_worker_info()`` returns in a worker that reads a PyTorch stream."""

import warnings
from typing import Any

from lockstep._errors import InputError
from lockstep._upstream.torch.workers import set_worker_info


class WorkerInfo:
    """Notes which of its attributes the dataset asks for.

    Unless the user says how a dataset is divided, one worker reads it and is told that there is no
    other. That gives all rows if the dataset ignores workers, or divides itself by ``num_workers``.

    Args:
        unsure: Whether this is such a worker, although the user asked for several.
    """

    def __init__(self, worker: int, workers: int, seed: int, unsure: bool) -> None:
        self.worker, self.seed = worker, seed
        self._workers, self._unsure = workers, unsure
        self._asked: set[str] = set()

    @property
    def id(self) -> int:
        self._asked.add("id")
        return self.worker

    @property
    def num_workers(self) -> int:
        self._asked.add("num_workers")
        return self._workers

    @property
    def dataset(self) -> Any:
        self._asked.add("dataset")  # which worker_init_fn can then give the worker's id
        return self._dataset

    def install(self, dataset: Any) -> None:
        """Have ``get_worker_info()`` return this object in this process."""
        self._dataset = dataset
        set_worker_info(self)

    def check_use(self) -> None:
        """Refuse a dataset that may be leaving rows to workers which do not exist."""
        if not (self._unsure and self._asked):
            return
        name = type(self._dataset).__name__
        if "num_workers" not in self._asked:
            raise InputError(
                f"{name} depends on which worker reads it, so it cannot be known whether it "
                "divides itself",
                "pass divided='workers' if each worker gets rows of its own, or divided=False if "
                "each would get all rows",
                ["divided"],
            )
        self._unsure = False
        warnings.warn(
            f"one worker reads all of {name}; if it divides itself by get_worker_info(), pass "
            "divided='workers' so that all workers share the work",
            stacklevel=1,
        )

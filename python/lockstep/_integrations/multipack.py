"""Multipack V2's interface, on Lockstep's planner."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lockstep import PackedSampler


class MultipackDistributedBatchSampler(PackedSampler):
    """Stands in for Multipack V2's sampler: rows keep their order, so shuffle them first.

    Where Multipack loses samples, this class does not. A row over the budget is an error, and
    if too few rows are left for the ranks of a step, it warns and repeats one as filler.
    """

    def __init__(
        self,
        batch_max_length: int,
        lengths: ArrayLike,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last_batch: bool = False,
    ) -> None:
        super().__init__(
            lengths, batch_max_length, num_replicas, rank, shuffle=False, drop_last=drop_last_batch
        )
        self.batch_max_length = batch_max_length
        self.lengths = lengths
        self.drop_last_batch = drop_last_batch

    def iter(self) -> Iterator[NDArray[np.int64]]:
        """Yield this rank's batches as arrays of row numbers."""
        return (np.array(batch, np.int64) for batch in self)

    def estimate_num_batches(self) -> int:
        """Return the number of batches, which here is exact."""
        return len(self)

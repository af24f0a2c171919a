"""The interface of Multipack V2's sampler, on Lockstep's planner."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lockstep import PackedSampler


class MultipackDistributedBatchSampler(PackedSampler):
    """A replacement for Multipack V2's sampler, with the same arguments and methods.

    Rows keep their order, as they do in Multipack, so shuffle the dataset first. Unlike Multipack,
    this sampler loses no samples. If too few rows are left to give every rank a batch in the last
    step, it warns and repeats a row as filler.

    Args:
        batch_max_length: The most tokens in one batch.
        lengths: The token count of every row.
        num_replicas: The number of data-parallel ranks. The default is the world size.
        rank: This process's rank. The default is its rank in the world.
        drop_last_batch: Whether to leave out the rows that remain after the last full step.

    Raises:
        ValueError: If a row is longer than ``batch_max_length``.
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
        """Return an iterator over this rank's batches, each an array of row numbers."""
        return (np.array(batch, np.int64) for batch in self)

    def estimate_num_batches(self) -> int:
        """Return the number of this rank's batches. Despite the name, the number is exact."""
        return len(self)

"""The samples that have been read from a shard, and wait for their window."""

from dataclasses import dataclass, field

import numpy as np

from lockstep._data.rows.row import Row
from lockstep._data.streams.messages import ReadResult, Reread, checksum_of
from lockstep._data.streams.samples import SAMPLE_INFO, SampleInfos
from lockstep._data.streams.shards import BlockStart


@dataclass
class ShardBuffer:
    """The samples that have been read from one shard, and are not in an earlier window.

    Every rank has a buffer for each such shard, but only the reading rank has the samples in it.

    Attributes:
        rank: The rank that reads the shard.
        start: The number of the buffer's first row among the rows that the shard yields.
        draws: How many draws have been taken from the shard.
        ended: Whether no more rows will be read from the shard.
        block_starts: The start of each block, from the block that holds ``previous_group`` on.
        previous_group: The infos of the group of rows just before the buffer. A resumed run reads
            that group again, so that it can check its position even if the buffer is empty.
        infos: What all ranks know of each sample in the buffer.
        samples: The samples, if this rank has read them.
    """

    rank: int = 0
    start: int = 0
    draws: float = 0
    ended: bool = False
    block_starts: list[BlockStart] = field(default_factory=lambda: [BlockStart()])
    previous_group: SampleInfos = field(default_factory=lambda: np.zeros(0, SAMPLE_INFO))
    infos: SampleInfos = field(default_factory=lambda: np.zeros(0, SAMPLE_INFO))
    samples: list[Row] = field(default_factory=list)

    @property
    def stop(self) -> int:
        """The number of the first row after the buffer."""
        return int(self.infos["row"][-1]) + 1 if len(self.infos) else self.start

    def extend(self, result: ReadResult) -> None:
        """Add the shard's next samples."""
        self.infos = np.concatenate([self.infos, result.infos])
        self.samples += result.samples
        self.block_starts += result.block_starts
        self.draws, self.ended = result.draws, result.ended

    def consume(self, count: int, group_size: int) -> None:
        """Remove the first samples, which a window has taken."""
        if count:
            taken, self.infos = self.infos[:count], self.infos[count:].copy()
            self.start = int(taken["row"][-1]) + 1
            self.previous_group = taken[taken["row"] >= self.start - group_size]
            del self.samples[:count]
        earlier = sum(block.rows <= self.start - group_size for block in self.block_starts)
        del self.block_starts[: max(earlier - 1, 0)]

    def truncate(self, count: int) -> None:
        """Keep only the first samples."""
        self.infos = self.infos[:count]
        del self.samples[count:]

    def to_reread(self) -> Reread:
        """Return the request that would read the buffer again, together with its previous group."""
        infos = np.concatenate([self.previous_group, self.infos])
        start = int(infos["row"][0]) if len(infos) else self.start
        return Reread(self.block_starts[0], start, self.stop, checksum_of(infos))

    def refill(self, result: ReadResult) -> None:
        """Restore the buffer from the answer to the request that ``to_reread`` gave."""
        previous = int((result.infos["row"] < self.start).sum())
        self.previous_group, self.infos = result.infos[:previous], result.infos[previous:]
        self.samples, self.block_starts = result.samples[previous:], result.block_starts

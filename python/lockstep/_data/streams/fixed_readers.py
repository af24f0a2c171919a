"""Says which shards must be read by a particular process."""

from dataclasses import dataclass

from lockstep._data.streams.shards import ShardId


@dataclass(frozen=True)
class FixedReaders:
    """The shards that cannot be given to whichever reader has the least work.

    A shard that has been peeked at must be read by the process that holds its first rows. If the
    user's functions have state, all shards must be read by the process that holds the state.

    Attributes:
        partition_ranks: For each partition, the ranks that see it.
        readers: For each component, the number of its fixed reader. The readers of a partition are
            numbered from the first worker of each rank, then the second of each rank, and so on.
        shard_counts: For each component and partition, how many of the first shards the fixed
            reader must read. An empty list means no shards, and None means all shards.
    """

    partition_ranks: list[list[int]]
    readers: list[int]
    shard_counts: list[list[int]] | None

    def includes(self, key: ShardId) -> bool:
        """Report whether a shard must be read by the fixed reader of its component."""
        if self.shard_counts is None:
            return True
        if not self.shard_counts or key.repetition:
            return False
        return key.number < self.shard_counts[key.component][key.partition]

    def rank(self, component: int, partition: int) -> int:
        """Return the rank of a component's fixed reader."""
        ranks = self.partition_ranks[partition]
        return ranks[self.readers[component] % len(ranks)]

    def worker(self, component: int, partition: int) -> int:
        """Return the fixed reader's worker, which the caller takes modulo the number of workers."""
        return self.readers[component] // len(self.partition_ranks[partition])

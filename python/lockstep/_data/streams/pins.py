"""Says which shards must be read by a particular process."""

from dataclasses import dataclass

from lockstep._data.streams.reader import ShardId


@dataclass(frozen=True)
class Pins:
    """Each source has a reader that peeks at it. Readers are numbered by rank, and then by worker.

    Attributes:
        hosts: For each part, the ranks that see it.
        readers: For each source, its reader.
        shards: For each source and part, how many of the first shards that reader must read.
            None stands for all, which a stream whose functions have state needs.
    """

    hosts: list[list[int]]
    readers: list[int]
    shards: list[list[int]] | None

    def holds(self, key: ShardId) -> bool:
        if self.shards is None:
            return True
        return bool(self.shards) and not key.lap and key.number < self.shards[key.source][key.part]

    def rank(self, source: int, part: int) -> int:
        return self.hosts[part][self.readers[source] % len(self.hosts[part])]

    def worker(self, source: int, part: int) -> int:
        """Return a number that is still to be reduced modulo the number of workers."""
        return self.readers[source] // len(self.hosts[part])

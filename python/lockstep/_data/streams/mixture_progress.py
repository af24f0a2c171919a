"""How far an epoch has come through the components of a stream."""

from dataclasses import dataclass


@dataclass
class ComponentProgress:
    """How far one component has been read.

    Attributes:
        opened: For each partition, how many shards the current repetition has opened.
        repetition: The number of the current repetition in the epoch.
        finished_repetitions: How many repetitions have ended in the current cycle of the mixture.
        surplus: How many more draws the component has given than its weight has asked for so far.
        no_draws_yet: Whether the current repetition has not given any draw.
        exhausted: Whether the component has reached its end in the current cycle.
        stopped: Whether the component gives nothing more in the current cycle. With the stopping
            strategy "all_exhausted", an exhausted component starts again and is not stopped.
    """

    opened: list[int]
    repetition: int = 0
    finished_repetitions: int = 0
    surplus: float = 0
    no_draws_yet: bool = True
    exhausted: bool = False
    stopped: bool = False


@dataclass
class MixtureProgress:
    """Everything that the mixer keeps from one window to the next, apart from the buffers.

    Attributes:
        shard_counts: For each component and partition, the number of shards. The numbers are fixed
            for the whole epoch, even if a PyTorch stream is resumed with other workers.
        shuffle: The loader's ``shuffle`` argument, as it was when the epoch began.
        components: The progress of each component.
        cycle: How often the whole mixture has ended. A ``repeat`` of a mixture has several cycles.
        no_draws_yet: Whether the current cycle has not had any draw.
        ended: Whether the epoch has no more rows to read.
        stateful: Whether the user's functions are known to have state.
    """

    shard_counts: list[list[int]]
    shuffle: bool
    components: list[ComponentProgress]
    cycle: int = 0
    no_draws_yet: bool = True
    ended: bool = False
    stateful: bool = False

    @classmethod
    def at_start(cls, shard_counts: list[list[int]], shuffle: bool) -> "MixtureProgress":
        """Return the progress at the start of an epoch."""
        components = [ComponentProgress([0] * len(partitions)) for partitions in shard_counts]
        return cls(shard_counts, shuffle, components)

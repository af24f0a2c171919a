"""The sizes that a step's batches may have, and what each size costs in time."""

from dataclasses import dataclass

# A batch's overhead where it has not been measured. The figure is an estimate between that of a CPU
# and that of a GPU. It keeps the planner from making more batches for a small gain.
_UNMEASURED_OVERHEAD = 256


@dataclass(frozen=True)
class BatchSize:
    """One range of batch sizes, which begins after the range before it.

    Attributes:
        tokens: The most tokens that a batch in this range computes.
        slowdown: The time that such a batch takes for each unit of cost, in thousandths of the
            fastest range's time. Recomputed layers raise it, and so do a CPU's cache misses.
    """

    tokens: int
    slowdown: int = 1000


@dataclass(frozen=True)
class BatchSizes:
    """What the planner needs in order to choose the size of each batch of a step.

    Attributes:
        ranges: The ranges in ascending order. No batch may exceed the last one.
        overhead: The time that every batch takes whatever it holds, as a number of tokens.
    """

    ranges: tuple[BatchSize, ...]
    overhead: int = _UNMEASURED_OVERHEAD

    @property
    def max_tokens(self) -> int:
        """The most tokens that fit in one batch."""
        return self.ranges[-1].tokens

    def up_to(self, tokens: int) -> "BatchSizes":
        """Return the same ranges, cut off at a number of tokens that is at most ``max_tokens``."""
        below = tuple(size for size in self.ranges if size.tokens < tokens)
        last = BatchSize(tokens, self.ranges[len(below)].slowdown)
        return BatchSizes((*below, last), self.overhead)

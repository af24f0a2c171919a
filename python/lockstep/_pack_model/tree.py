"""Finds the prefixes that a call's samples share, and makes the samples a window of one step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lockstep._data.arrays import MAX_LENGTH
from lockstep._data.plans.batch import row_numbers
from lockstep._data.plans.placement import Placement
from lockstep._data.plans.plan import Plan
from lockstep._data.plans.prefixes import Prefixes, prefix_tree, worth_sharing
from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import Spans
from lockstep._data.settings import Settings
from lockstep._data.window import Window
from lockstep._model.bounds import SampleBounds
from lockstep._model.cost import Cost
from lockstep._model.segments import Indices, Segments, join_ranges

_TOKENS_ALONE = Cost()  # the cost under which all tokens count the same


@dataclass(frozen=True)
class PackedSamples:
    """The samples that one rank computes, in the order of its packed row.

    Attributes:
        samples: Each sample, as an array that holds a token and a position for each index.
        numbers: Each sample's number among the samples that the ``PrefixTree`` was made from.
        placement: Where the samples' tokens lie in the row, if any tokens are shared.
    """

    samples: list[Indices]
    numbers: list[int]
    placement: Placement | None

    @property
    def lengths(self) -> Indices:
        return _lengths(self.samples)

    @property
    def size(self) -> int:
        """The number of tokens in the packed row."""
        return int(self.placement.row_indices.max() + 1 if self.placement else self.lengths.sum())

    def row(self) -> Indices:
        """Return the token and the position at each index of the packed row."""
        joined = np.concatenate(self.samples)
        if self.placement is None:
            return joined
        row = np.empty_like(joined, shape=(self.size, joined.shape[1]))
        row[self.placement.row_indices] = joined[self.placement.sample_indices]
        return row

    def layout(self) -> tuple[SampleBounds | Segments, Indices]:
        """Return what attention needs, and the index in the row of each token of each sample."""
        if self.placement:
            return self.placement.segments, self.placement.row_indices
        lengths = self.lengths.tolist()
        return SampleBounds.from_lengths(lengths), join_ranges([(0, sum(lengths))])


@dataclass(frozen=True)
class PrefixTree:
    """Samples in an order that puts those with a common prefix next to each other.

    Attributes:
        samples: Each sample, as an array that holds a token and a position for each index.
        numbers: Each sample's number among the samples that the tree was made from.
        shared: How many leading tokens each sample has in common with the sample before it.
    """

    samples: list[Indices]
    numbers: list[int]
    shared: Indices

    @classmethod
    def of(
        cls,
        samples: Sequence[Indices],
        shares: bool,
        duplicates_apart: bool = False,
        cost: Cost = _TOKENS_ALONE,
    ) -> "PrefixTree":
        """Find the prefixes that are worth sharing.

        Args:
            duplicates_apart: Whether equal samples must share nothing. A loss that passes a sample
                twice, as SimCSE and R-Drop do, needs each copy to have dropout of its own.
        """
        numbers, shared = list(range(len(samples))), np.zeros(len(samples), np.int64)
        if shares:
            ranking: list[int] = []
            common: list[int] = []
            for part in _without_duplicates(samples) if duplicates_apart else [numbers]:
                order, counts = prefix_tree([samples[number] for number in part])
                ranking, common = ranking + [part[i] for i in order], common + counts
            lengths = _lengths(samples)[ranking]
            if (worthwhile := worth_sharing(lengths, np.array(common), cost)).any():
                numbers, shared = ranking, worthwhile.astype(np.int64)
        return cls([samples[number] for number in numbers], numbers, shared)

    @property
    def size(self) -> int:
        """The number of tokens that one rank would compute."""
        return int((_lengths(self.samples) - self.shared).sum())

    def cost(self, cost: Cost) -> float:
        """Return the modelled cost of computing all the samples on one rank."""
        whole, shared = cost([_lengths(self.samples), self.shared])
        return float((whole - shared * (self.shared > 0)).sum())

    def window(self, ranks: int, cost: Cost) -> Window:
        """Return the samples as one step, with one batch for each rank."""
        settings = Settings(max_tokens=MAX_LENGTH, num_replicas=ranks, is_one_step=True, cost=cost)
        window = Window(Problem(Spans(_lengths(self.samples).astype(np.int32)), None, settings))
        if self.shared.any():
            order = np.arange(len(self.samples), dtype=np.int32)
            window = window.sharing(Prefixes(order, self.shared.astype(np.int32)))
        return (
            window if ranks > 1 else replace(window, known_plan=Plan.of_one_batch(window.problem))
        )

    def batch_of(self, window: Window, rank: int) -> PackedSamples:
        """Return a rank's samples in a window that this tree has made."""
        (batch,) = window.batches(0, rank)
        members = row_numbers(batch)
        samples, numbers = [self.samples[i] for i in members], [self.numbers[i] for i in members]
        return PackedSamples(samples, numbers, batch._placement)


def _lengths(samples: Sequence[Indices]) -> Indices:
    return np.array([len(sample) for sample in samples], np.int64)


def _without_duplicates(samples: Sequence[Indices]) -> list[list[int]]:
    """Divide the samples' numbers into lists: each sample's first copy, its second, and so on."""
    copies = Counter[bytes]()
    parts: dict[int, list[int]] = {}
    for number, sample in enumerate(samples):
        copies[key := sample.tobytes()] += 1
        parts.setdefault(copies[key], []).append(number)
    return list(parts.values())

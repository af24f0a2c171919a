"""Lays samples out in one row, with the prefixes that they share computed once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep._data.plans.placement import NO_FILLER, Sample, place
from lockstep._data.plans.prefixes import prefix_tree
from lockstep._model.samples import Samples
from lockstep._model.segments import Places, Segments, ranges

# The part of a sample, and of a row, that sharing must save. Attending to ancestors costs about
# as much as that, in calls on a CPU and in copies of keys on a GPU.
_WORTH_SHARING = 0.04


@dataclass(frozen=True)
class Tree:
    """Samples in the order of their row. A sample has a token and a position in each line.

    Attributes:
        numbers: Each sample's number among those that the tree was made from.
        shared: How many leading tokens each sample has in common with the one before.
    """

    samples: list[Places]
    numbers: list[int]
    shared: Places

    @classmethod
    def of(cls, samples: Sequence[Places], shares: bool, duplicates_apart: bool = False) -> "Tree":
        """Find the prefixes that are worth sharing.

        Args:
            duplicates_apart: Whether equal samples must share nothing. A loss that passes a sample
                twice, as SimCSE and R-Drop do, needs each copy to have dropout of its own.
        """
        numbers, shared = list(range(len(samples))), np.zeros(len(samples), np.int64)
        if shares and _may_share(samples):
            ranking: list[int] = []
            common: list[int] = []
            for part in _without_duplicates(samples) if duplicates_apart else [numbers]:
                order, counts = prefix_tree([samples[number] for number in part])
                ranking, common = ranking + [part[i] for i in order], common + counts
            lengths = np.array([len(samples[number]) for number in ranking])
            worthwhile = np.where(common >= _WORTH_SHARING * lengths, common, 0)
            if worthwhile.sum() >= _WORTH_SHARING * lengths.sum():
                numbers, shared = ranking, worthwhile
        return cls([samples[number] for number in numbers], numbers, shared)

    @property
    def lengths(self) -> Places:
        return np.array([len(sample) for sample in self.samples], np.int64)

    @property
    def size(self) -> int:
        """The number of tokens that are computed."""
        return int((self.lengths - self.shared).sum())

    def part(self, members: Sequence[int]) -> "Tree":
        """Return the tree of some samples, which are given by their ascending places in this."""
        between = zip([-1, *members], members, strict=False)
        shared = [self.shared[before + 1 : i + 1].min() for before, i in between]
        samples, numbers = [self.samples[i] for i in members], [self.numbers[i] for i in members]
        return Tree(samples, numbers, np.array([0, *shared[1:]], np.int64))

    def row(self) -> Places:
        """Return the token and the position of each line that is computed."""
        return np.concatenate([s[n:] for s, n in zip(self.samples, self.shared, strict=True)])

    def layout(self) -> tuple[Samples | Segments, Places]:
        """Return what attention needs, and where in the row each token of each sample is."""
        lengths = self.lengths.tolist()
        spans = enumerate(zip(self.shared.tolist(), lengths, strict=True))
        entries = [(Sample(NO_FILLER, 0, i), start, stop) for i, (start, stop) in spans]
        if self.shared.any() and (placement := place([entries], 0)[1]):
            return placement.segments, placement.places
        return Samples.of(lengths), ranges([(0, sum(lengths))])


def _may_share(samples: Sequence[Places]) -> bool:
    """Rule out most batches of unrelated samples quickly."""
    start = max(int(_WORTH_SHARING * min(map(len, samples))), 1)
    return len({sample[:start].tobytes() for sample in samples}) < len(samples)


def _without_duplicates(samples: Sequence[Places]) -> list[list[int]]:
    """Divide the samples' numbers into lists: each sample's first copy, its second, and so on."""
    copies = Counter[bytes]()
    parts: dict[int, list[int]] = {}
    for number, sample in enumerate(samples):
        copies[key := sample.tobytes()] += 1
        parts.setdefault(copies[key], []).append(number)
    return list(parts.values())

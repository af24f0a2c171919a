"""Cuts a packed row into pieces, which are the runs of tokens in which no branch starts."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from lockstep._model.attention.masks import PackedRow
from lockstep._model.segments import Segments, Span

# The parent of a piece that no piece of this rank precedes in its sample.
NO_PARENT = -1


class Piece(NamedTuple):
    """Tokens that lie together in the packed row, and of which only the last may be branched from.

    Attributes:
        offset: The index of the first token in the row.
        size: The number of tokens.
        parent: The number of the piece that precedes this one in its sample, or ``NO_PARENT``.
    """

    offset: int
    size: int
    parent: int = NO_PARENT


@dataclass(frozen=True)
class Crossings:
    """The spans whose effect on the state must travel between this rank and each other rank.

    Attributes:
        sent: For each rank, the spans of this rank that are ancestors of its segments.
        received: For each rank, its spans that are ancestors of this rank's segments.
    """

    sent: list[list[Span]]
    received: list[list[Span]]

    @classmethod
    def of(cls, segments: Segments) -> "Crossings":
        sent: list[set[Span]] = [set() for _ in range(segments.ranks)]
        received: list[set[Span]] = [set() for _ in range(segments.ranks)]
        for span, ancestors in segments.known if segments.exchanges else ():
            for ancestor in ancestors:
                if span.rank == segments.rank != ancestor.rank:
                    received[ancestor.rank].add(ancestor)
                elif ancestor.rank == segments.rank != span.rank:
                    sent[span.rank].add(ancestor)
        return cls([*map(sorted, sent)], [*map(sorted, received)])


def require_whole_row(row: PackedRow, batch: int, tokens: int) -> None:
    """Raise NotImplementedError unless a function was called on exactly the row's tokens."""
    expected = sum(row.bounds.lengths) + row.padding
    if (batch, tokens) != (1, expected):
        raise NotImplementedError(
            f"the layer mixes {batch} rows of {tokens:,} tokens, not one row of {expected:,}"
        )


def pieces_of(row: PackedRow) -> list[Piece]:
    """Return the pieces of a row's samples, in the order of the row."""
    samples, bounds = row.samples, row.bounds

    def plan() -> list[Piece]:
        if isinstance(samples, Segments):
            return _cut_segments(samples)
        offsets = itertools.accumulate(bounds.lengths, initial=0)
        return [Piece(*pair) for pair in zip(offsets, bounds.lengths, strict=False) if pair[1]]

    return bounds.cached(("pieces",), plan)


def _cut_segments(segments: Segments) -> list[Piece]:
    # Where the previous token ends, for each segment that does not simply continue the row.
    jumps: dict[int, int | None] = {}
    for span, ancestors in segments.own:
        is_local = bool(ancestors) and ancestors[-1].rank == segments.rank
        end = ancestors[-1].offset + ancestors[-1].size if is_local else None
        if end != span.offset:
            jumps[span.offset] = end
    cuts = {*jumps, *(end for end in jumps.values() if end), sum(segments.bounds.lengths)}
    for span in itertools.chain(*Crossings.of(segments).sent):
        cuts |= {span.offset, span.offset + span.size}
    ranges = list(itertools.pairwise(sorted(cuts)))
    ending_at: dict[int | None, int] = {stop: number for number, (_, stop) in enumerate(ranges)}
    ending_at[None] = NO_PARENT
    return [
        Piece(start, stop - start, ending_at[jumps.get(start, start)]) for start, stop in ranges
    ]


def by_depth(parents: list[int]) -> list[list[int]]:
    """Return the numbers of a forest's roots, then those of their children, and so on."""
    children: dict[int, list[int]] = {}
    for number, parent in enumerate(parents):
        children.setdefault(parent, []).append(number)
    levels, level = [], [NO_PARENT]
    while level := [child for parent in level for child in children.get(parent, ())]:
        levels.append(level)
    return levels

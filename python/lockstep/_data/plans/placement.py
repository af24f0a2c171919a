"""Works out a rank's segments from where a plan puts the tokens of a round.

A *round* is one batch on every rank. All ranks read the same plan, so each rank knows without
asking what the other ranks will send and expect.

One rank *owns* each sample, and computes the sample's loss. A rank may also compute tokens of
samples that it does not own, whose outputs it then sends to their owners.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lockstep._model.segments import (
    Indices,
    Route,
    Segment,
    Segments,
    Span,
    clip_spans,
    join_ranges,
)


class Sample(NamedTuple):
    """Identifies a sample within a round.

    Attributes:
        filler_rank: The rank on which the sample is repeated as filler, or else ``NO_FILLER``.
        origin: The token of the row at which the sample begins, which is 0 unless the row is split.
        row: The planner's number for the row.
    """

    filler_rank: int
    origin: int
    row: int


NO_FILLER = -1

Entry = tuple[Sample, int, int]  # A sample, and the start and stop of the tokens that are computed.
SpansBySample = Mapping[Sample, list[Span]]


@dataclass(frozen=True)
class Placement:
    """How to make a batch of segments from some samples.

    Attributes:
        owned: How many of the samples, from the first on, this rank owns.
        row_indices: For each token of the samples that this rank computes, its index in the packed
            row. Tokens that samples share have the same index.
        sample_indices: The indices of the same tokens when all the samples are laid end to end.
    """

    owned: int
    row_indices: Indices
    sample_indices: Indices
    segments: Segments


def place(
    batches: Sequence[Sequence[Entry]],
    rank: int,
    row_of: Callable[[Sample], int] = lambda sample: sample.row,
    group_of: Callable[[Sample], int] | None = None,
    whole_groups: bool = False,
) -> tuple[dict[Sample, int], Placement | None]:
    """Return the samples that a rank must read, with their lengths, and how to lay them out.

    The placement is None if the rank's batch is an ordinary packed batch of whole samples.

    Args:
        batches: The entries of each rank's batch.
        row_of: Gives a sample's row in the dataset. A group's samples are served in that order.
        whole_groups: Whether one rank must own all samples of a group.
    """
    listed = _listed_spans(batches)

    def group(sample: Sample) -> tuple[int, ...]:
        return (sample.filler_rank, group_of(sample)) if group_of else sample

    # Across ranks, the planner shares prefixes only within any groups.
    paths = _paths(listed, group if group_of and len(batches) > 1 else lambda _: ())

    # For each group, the number of its first sample in the round, and the rank where that begins.
    leaders: dict[tuple[int, ...], tuple[int, int]] = {}
    for number, (sample, spans) in enumerate(listed.items()):
        leaders.setdefault(group(sample), (number, spans[0].rank))
    order = sorted(listed, key=lambda sample: (leaders[group(sample)], row_of(sample)))
    owners = {s: leaders[group(s)][1] if whole_groups else listed[s][0].rank for s in order}

    crosses_ranks = any(span.rank != owners[sample] for sample in order for span in paths[sample])
    if not crosses_ranks and len(batches) > 1:
        return place([batches[rank]], 0, row_of, group_of)

    owned = [sample for sample in order if owners[sample] == rank]
    of_others = [s for s in order if owners[s] != rank and any(p.rank == rank for p in paths[s])]
    lengths = {sample: paths[sample][-1].stop for sample in owned + of_others}
    if not crosses_ranks and not any(start for _, start, _ in batches[rank]):
        return lengths, None

    offsets = dict(zip(lengths, np.cumsum([0, *lengths.values()]).tolist(), strict=False))
    by_owner = sorted(lengths, key=owners.__getitem__)
    computed = [(s, span) for s in by_owner for span in paths[s] if span.rank == rank]
    arriving = sorted(((s, span) for s in owned for span in paths[s]), key=lambda p: p[1].rank)
    route = Route(
        row_indices=join_ranges((span.offset, span.size) for _, span in computed),
        sends=_tokens_by_rank(len(batches), ((owners[s], span) for s, span in computed)),
        arrivals=join_ranges((offsets[s] + span.start, span.size) for s, span in arriving),
        receives=_tokens_by_rank(len(batches), ((span.rank, span) for _, span in arriving)),
    )
    segments = sorted(
        Segment(span, clip_spans(paths[s], 0, span.start))
        for s in lengths
        for span in listed[s]
        if span.size
    )
    if len(batches) == 1:
        ends = {listed[s][0].offset + listed[s][0].size for s in lengths if len(listed[s]) == 1}
        segments = _joined(segments, ends)
    sample_indices = join_ranges((offsets[s] + span.start, span.size) for s, span in computed)
    return lengths, Placement(
        len(owned), route.row_indices, sample_indices, Segments(rank, segments, route)
    )


def _listed_spans(batches: Sequence[Sequence[Entry]]) -> SpansBySample:
    """Return the spans that the plan lists for each sample, from its earliest tokens on."""
    spans = defaultdict(list)
    for rank, entries in enumerate(batches):
        offset = 0
        for sample, start, stop in entries:
            spans[sample].append(Span(rank, offset, start, stop))
            offset += stop - start
    return {sample: sorted(own, key=lambda span: span.start) for sample, own in spans.items()}


def _paths(listed: SpansBySample, tree_of: Callable[[Sample], Hashable]) -> SpansBySample:
    """Return the spans of all tokens of each sample.

    A sample takes any prefix from the sample of its tree that precedes it in the planner's order.
    """
    paths: dict[Sample, list[Span]] = {}
    latest: dict[Hashable, list[Span]] = {}
    for sample in sorted(listed):
        shared, tree = listed[sample][0].start, tree_of(sample)
        prefix = clip_spans(latest[tree], 0, shared) if shared else []
        paths[sample] = latest[tree] = prefix + [span for span in listed[sample] if span.size]
    return paths


def _joined(segments: list[Segment], ends: set[int]) -> list[Segment]:
    """Join each segment to the one before it if it merely continues that sample, as a turn does.

    Args:
        ends: The offsets in the packed row at which samples end.
    """
    joined: list[Segment] = []
    for number, segment in enumerate(segments):
        span, ancestors = segment
        if number and span.offset in ends and ancestors[-1:] == [segments[number - 1].span]:
            earlier = joined.pop()
            segment = earlier._replace(span=earlier.span._replace(stop=span.stop))
        joined.append(segment)
    return joined


def _tokens_by_rank(ranks: int, spans: Iterable[tuple[int, Span]]) -> list[int]:
    tokens = [0] * ranks
    for rank, span in spans:
        tokens[rank] += span.size
    return tokens

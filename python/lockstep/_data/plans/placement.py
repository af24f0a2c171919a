"""Works out a rank's segments from where a plan puts the tokens of a round.

A *round* is one batch on every rank. All ranks read the same plan, so each knows without asking
what the others will send and expect.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    """A row of a plan, or the piece of a split one that begins at ``first``.

    Filler repeats a sample, and so is told apart by its rank.
    """

    filler_rank: int
    first: int
    row: int


NO_FILLER = -1

Entry = tuple[Sample, int, int]  # and the tokens of it that a batch computes
Paths = Mapping[Sample, list[Span]]


@dataclass(frozen=True)
class Placement:
    """How to make a batch of segments from some samples.

    Attributes:
        owned: How many of the samples, from the first on, are the batch's own. The others only
            have tokens in its line.
        places: Where in the line each token of theirs goes, if it is computed here.
        origins: Where those tokens are, with all the samples end to end.
    """

    owned: int
    places: Indices
    origins: Indices
    segments: Segments


def place(
    batches: Sequence[Sequence[Entry]],
    rank: int,
    row_of: Callable[[Sample], int] = lambda sample: sample.row,
    group_of: Callable[[Sample], int] | None = None,
    whole_groups: bool = False,
) -> tuple[dict[Sample, int], Placement | None]:
    """Return the samples that a rank must read with their lengths, and how to lay them out.

    That is None for an ordinary packed batch.

    Args:
        row_of: Gives a sample's row in the dataset. A group's samples are served in that order.
        whole_groups: Whether one batch must own all samples of a group.
    """
    runs = _runs(batches)
    paths = _paths(runs)

    def family(sample: Sample) -> tuple[int, ...]:
        return (sample.filler_rank, group_of(sample)) if group_of else sample

    leaders: dict[tuple[int, ...], tuple[int, int]] = {}
    for number, (sample, own) in enumerate(runs.items()):
        leaders.setdefault(family(sample), (number, own[0].rank))
    order = sorted(runs, key=lambda sample: (leaders[family(sample)], row_of(sample)))
    owners = {s: leaders[family(s)][1] if whole_groups else runs[s][0].rank for s in order}

    crosses = any(run.rank != owners[sample] for sample in order for run in paths[sample])
    if not crosses and len(batches) > 1:
        return place([batches[rank]], 0, row_of, group_of)

    owned = [sample for sample in order if owners[sample] == rank]
    guests = [s for s in order if owners[s] != rank and any(r.rank == rank for r in paths[s])]
    lengths = {sample: paths[sample][-1].stop for sample in owned + guests}
    if not crosses and not any(start for _, start, _ in batches[rank]):
        return lengths, None

    firsts = dict(zip(lengths, np.cumsum([0, *lengths.values()]).tolist(), strict=False))
    by_owner = sorted(lengths, key=owners.__getitem__)
    here = [(s, run) for s in by_owner for run in paths[s] if run.rank == rank]
    away = sorted(((s, run) for s in owned for run in paths[s]), key=lambda pair: pair[1].rank)
    route = Route(
        row_indices=join_ranges((run.offset, run.size) for _, run in here),
        sends=_tokens_by_rank(len(batches), ((owners[s], run) for s, run in here)),
        arrivals=join_ranges((firsts[s] + run.start, run.size) for s, run in away),
        receives=_tokens_by_rank(len(batches), ((run.rank, run) for _, run in away)),
    )
    segments = sorted(
        Segment(run, clip_spans(paths[s], 0, run.start))
        for s in lengths
        for run in runs[s]
        if run.size
    )
    origins = join_ranges((firsts[s] + run.start, run.size) for s, run in here)
    return lengths, Placement(
        len(owned), route.row_indices, origins, Segments(rank, segments, route)
    )


def _runs(batches: Sequence[Sequence[Entry]]) -> Paths:
    """Return the runs that the plan lists for each sample, from its earliest tokens on."""
    runs = defaultdict(list)
    for rank, entries in enumerate(batches):
        offset = 0
        for sample, start, stop in entries:
            runs[sample].append(Span(rank, offset, start, stop))
            offset += stop - start
    return {sample: sorted(own, key=lambda run: run.start) for sample, own in runs.items()}


def _paths(runs: Paths) -> Paths:
    """Return the runs of all tokens of each sample. Its first may be those of the row before."""
    paths: dict[Sample, list[Span]] = {}
    for sample in sorted(runs):
        shared = runs[sample][0].start
        prefix = clip_spans(paths[sample._replace(row=sample.row - 1)], 0, shared) if shared else []
        paths[sample] = prefix + [run for run in runs[sample] if run.size]
    return paths


def _tokens_by_rank(ranks: int, runs: Iterable[tuple[int, Span]]) -> list[int]:
    tokens = [0] * ranks
    for rank, run in runs:
        tokens[rank] += run.size
    return tokens

"""Divides a call's pairs of queries and keys into the parts that ``variable_length`` computes.

The kernel takes a list of *sequences*. Each has some consecutive queries and keys of its own, so a
key that several sequences see must be copied for each of them. There are three kinds of parts:

- In an *own* part, each segment is a sequence that attends causally.
- In a *shared* part, consecutive segments form one sequence, which attends to ancestors that they
  have in common. Those ancestors are then left out of the own part, and so are not copied for each
  segment. A tree with several levels may get a shared part for each.
- In a *bidirectional* part, the queries of each bidirectional range attend to their later keys.

Ancestors stay in the own part if copying them takes less time than one more part would. Such copies
last only for one call of the kernel, and no part has more than about twice the keys of the row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep._model.attention.call import MOST_KEYS_PER_TOKEN, AttentionCall
from lockstep._model.segments import join_ranges
from lockstep._upstream.torch.attention import UNLIMITED, FlashLayout

# The time of the forward and backward passes, as numbers that move through the GPU's memory. A copy
# of a key costs the first two amounts for each feature of the key and of a query. A shared part
# costs the third for each feature of its queries, and the fourth for launching its operators.
# The costs are estimates from counting the passes over each tensor.
_KEY_COST, _KEY_COST_IN_QUERY_HEADS, _QUERY_COST, _PART_COST = 24, 8, 20, 100_000_000
# The kernel's backward pass allocates as much for each sequence as for this many keys.
_KEYS_PER_SEQUENCE = 128
# A part is never divided for memory's sake if its keys times a query's features are at most this.
_SMALL_PART = 2**25
# The backward pass is parallel over keys, but not over queries. So a shared part's sequence has at
# most this many queries, or as many as it has keys.
_MOST_QUERIES = 2048

# The first index and the size of each of some spans of keys.
_Spans = list[tuple[int, int]]


class Part(NamedTuple):
    """One call of the kernel.

    Attributes:
        queries: Where the part's queries are in the row.
        keys: The indices of the part's keys, or None if those are just the row's keys.
        layout: How the queries and the keys form sequences.
        keyless: Whether each query is one of those between the part's sequences, which see no key.
            The shape is [queries, 1]. It is None if there are no such queries.
    """

    queries: slice
    keys: Tensor | None
    layout: FlashLayout
    keyless: Tensor | None


class _Sequence(NamedTuple):
    """The queries ``start:stop`` of the row, and their keys."""

    start: int
    stop: int
    keys: _Spans

    @property
    def key_count(self) -> int:
        return sum(size for _, size in self.keys)


def plan_parts(call: AttentionCall) -> tuple[list[Part], list[Part]]:
    """Return the own parts, which have each query once and in order, and the further parts."""
    window, device = call.window, call.query.device
    earlier = window.size - 1 if window and not window.chunked else UNLIMITED
    if call.segment_keys or (window and window.chunked):
        sequences = list(_segments(call))
        further = _share_ancestors(call, sequences)
        own = list(_parts(call, sequences, (earlier, 0)))
    else:
        # The offsets may be on the GPU already, and reading them would wait for it.
        offsets, longest = call.query_bounds.offsets_on(device), call.query_bounds.longest
        layout = FlashLayout(offsets, offsets, longest, longest, (earlier, 0))
        own, further = [Part(slice(None), None, layout, None)], []
    return own, [*further, *_parts(call, list(_later_keys(call)), (0, UNLIMITED))]


def _segments(call: AttentionCall) -> Iterator[_Sequence]:
    """Yield a sequence for each sample or segment, or for each of its chunks."""
    chunk = call.window.size if call.window and call.window.chunked else None
    offsets = accumulate(call.query_bounds.lengths, initial=0)
    for number, (start, stop) in enumerate(pairwise(offsets)):
        ancestors = call.segment_keys.spans[number][:-1] if call.segment_keys else []
        # A segment's visible ancestors all lie in its first chunk.
        origin = start - sum(size for _, size in ancestors)
        edges = range(origin + chunk, stop, chunk) if chunk else ()
        for first, end in pairwise([start, *edges, stop]):
            yield _Sequence(first, end, [*ancestors, (first, end - first)])
            ancestors = []


def _later_keys(call: AttentionCall) -> Iterator[_Sequence]:
    """Yield a sequence for each bidirectional range, in which each key is one after its query."""
    ranges = call.bidirectional
    chunk_starts = np.array([], np.int64)
    if ranges and call.window and call.window.chunked:
        chunk_starts = np.array([sequence.start for sequence in _segments(call)])
    for first, end in ranges:
        inside = chunk_starts[(first < chunk_starts) & (chunk_starts < end)].tolist()
        for start, stop in pairwise([first, *inside, end]):
            if stop - start > 1:
                yield _Sequence(start, stop - 1, [(start + 1, stop - start - 1)])


def _share_ancestors(call: AttentionCall, sequences: list[_Sequence]) -> list[Part]:
    """Move common ancestors out of the sequences and into shared parts, while that saves time."""
    (_, heads, _, size), key_heads = call.query.shape, call.key.shape[1]
    key_cost = size * (_KEY_COST * key_heads + _KEY_COST_IN_QUERY_HEADS * heads)
    # Ancestors can be shared only if a sliding window hides none of them from any query.
    reach = call.window.size if call.window and not call.window.chunked else np.inf
    may_share = [sequence.key_count <= reach for sequence in sequences]
    parts: list[Part] = []
    while True:
        ancestors = (
            s.keys[:-1] if may else [] for s, may in zip(sequences, may_share, strict=True)
        )
        saved, groups = _best_groups([_common_keys(*pair) for pair in pairwise(ancestors)])
        if not groups:
            return parts
        queries = sequences[groups[-1].last].stop - sequences[groups[0].first].start
        cost = queries * heads * size * _QUERY_COST + _PART_COST
        if saved * key_cost < cost and not call.is_test:
            return parts
        shared = []
        for first, last, count in groups:
            common, _ = _split(sequences[first].keys, count)
            start, stop = sequences[first].start, sequences[last].stop
            edges = [*range(start, stop, max(_MOST_QUERIES, count)), stop]
            shared += [_Sequence(*pair, common) for pair in pairwise(edges)]
            for number in range(first, last + 1):
                start, stop, keys = sequences[number]
                sequences[number] = _Sequence(start, stop, _split(keys, count)[1])
        parts += _parts(call, shared, (UNLIMITED, UNLIMITED))


def _common_keys(left: _Spans, right: _Spans) -> int:
    """Return how many keys two lists of spans have in common at their start."""
    count = 0
    for (start, size), (other_start, other_size) in zip(left, right, strict=False):
        if start == other_start:
            count += min(size, other_size)
        if (start, size) != (other_start, other_size):
            break
    return count


def _split(spans: _Spans, count: int) -> tuple[_Spans, _Spans]:
    """Return the spans of the first ``count`` keys, and the spans of the others."""
    before, after = [], []
    for start, size in spans:
        taken = min(size, count)
        count -= taken
        if taken:
            before.append((start, taken))
        if taken < size:
            after.append((start + taken, size - taken))
    return before, after


class _Group(NamedTuple):
    """The sequences from ``first`` to ``last``, whose first ``common`` keys are the same."""

    first: int
    last: int
    common: int


@dataclass
class _Branch:
    """A run of sequences with some keys in common, and the best groups within it so far."""

    first: int
    common: int
    saved: int = 0
    groups: list[_Group] = field(default_factory=list)


def _best_groups(common_with_next: list[int]) -> tuple[int, list[_Group]]:
    """Return the most copies of keys that disjoint groups can save, and those groups.

    The runs of sequences that have keys in common nest like a tree. Each run either becomes one
    group, or keeps the best groups of the runs inside it.
    """
    open_runs = [_Branch(0, 0)]
    for number, common in enumerate([*common_with_next, 0]):
        inner = _Branch(number, common)
        while open_runs[-1].common > common:
            run = open_runs.pop()
            inner = _Branch(run.first, common, run.saved + inner.saved, run.groups + inner.groups)
            if (saved := (number - run.first) * run.common) >= inner.saved:
                inner.saved, inner.groups = saved, [_Group(run.first, number, run.common)]
        if open_runs[-1].common < common:
            open_runs.append(inner)
        else:
            open_runs[-1].saved += inner.saved
            open_runs[-1].groups += inner.groups
    return open_runs[0].saved, open_runs[0].groups


def _parts(
    call: AttentionCall, sequences: list[_Sequence], window: tuple[int, int]
) -> Iterator[Part]:
    """Put some sequences into as few parts as the limit on a part's memory allows."""
    features = call.query.shape[1] * call.query.shape[3]
    limit = max(MOST_KEYS_PER_TOKEN * call.key.shape[2], _SMALL_PART // features)
    members: list[_Sequence] = []
    keys = 0
    for sequence in sequences:
        more = sequence.key_count + _KEYS_PER_SEQUENCE
        if members and keys + more > limit:
            yield _part(call, members, window)
            members, keys = [], 0
        if members and members[-1].stop < sequence.start:
            members.append(_Sequence(members[-1].stop, sequence.start, []))
        members.append(sequence)
        keys += more
    if members:
        yield _part(call, members, window)


def _part(call: AttentionCall, sequences: list[_Sequence], window: tuple[int, int]) -> Part:
    def on_device(array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(call.query.device, non_blocking=True)

    queries, keys = np.array([(0, 0), *((s.stop - s.start, s.key_count) for s in sequences)]).T
    of_queries, of_keys = (on_device(counts.cumsum(dtype=np.int32)) for counts in (queries, keys))
    layout = FlashLayout(of_queries, of_keys, int(queries.max()), int(keys.max()), window)
    indices = join_ranges(span for sequence in sequences for span in sequence.keys)
    is_row = np.array_equal(indices, np.arange(call.key.shape[2]))
    return Part(
        slice(sequences[0].start, sequences[-1].stop),
        None if is_row else on_device(indices),
        layout,
        None if keys[1:].all() else on_device(np.repeat(keys == 0, queries)[:, None]),
    )

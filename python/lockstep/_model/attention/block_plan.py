"""Divides the queries of a packed row into the blocks that ``blocks`` computes."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep._model.attention.call import AttentionCall
from lockstep._model.segments import Indices

# The unit of cost is one query's attention to one key. Each key of a block costs this much more,
# to gather it and to add up its gradient. Each block costs the second number, divided by the
# features of a query in all heads. Both were measured on one thread, at widths of 64 to 1,024.
_KEY_COST, _BLOCK_WORK = 3, 600_000
# The kernel is inefficient on fewer queries than this.
_SMALLEST_BLOCK = 32
# A block's mask begins at its first key that some query does not see. If a window is wider than
# this, the keys that it hides from some queries therefore go last, which costs a copy of the keys.
_WIDEST_MASK = 256


class Block(NamedTuple):
    """Some consecutive queries, and all the keys that any of them sees.

    Attributes:
        queries: Where the queries are among those that are wanted.
        keys: The spans of keys, which the kernel gets one after the other.
        unmasked: How many of those keys, from the first on, all the queries see.
        mask: The additive mask for the other keys. Each query has a row for each of the heads that
            share a key head.
    """

    queries: slice
    keys: list[slice]
    unmasked: int
    mask: Tensor


class _Piece(NamedTuple):
    """Some queries of one segment.

    A key's *position* is its index among the keys of the segment.

    Attributes:
        spans: The size of each span of keys that any query sees, by the span's first index.
        positions: The position of each span's first key, by the same index.
        firsts: The position of the first key that each query sees.
        stops: The position after the last key that each query sees.
    """

    spans: dict[int, int]
    positions: dict[int, int]
    firsts: Indices
    stops: Indices

    def seen_by_all(self, start: int) -> int:
        """Return how many keys all queries see at the front of the span with a first index."""
        if start not in self.spans or self.positions[start] < self.firsts[-1]:
            return 0
        return max(min(int(self.stops[0]) - self.positions[start], self.spans[start]), 0)


def plan_blocks(call: AttentionCall) -> list[Block]:
    """Divide long segments into pieces, and join consecutive pieces wherever that costs less."""
    block_cost = _BLOCK_WORK / (call.query.shape[1] * call.query.shape[3])

    def cost(queries: int, spans: dict[int, int]) -> float:
        return (queries + _KEY_COST) * sum(spans.values()) + block_cost

    blocks: list[Block] = []
    pieces: list[_Piece] = []
    spans: dict[int, int] = {}
    first = count = 0
    for piece in _pieces(call, block_cost):
        more = len(piece.stops)
        joined = spans | {at: max(size, spans.get(at, 0)) for at, size in piece.spans.items()}
        fits = count + more <= _best_size(sum(joined.values()), block_cost)
        is_cheaper = cost(count + more, joined) < cost(count, spans) + cost(more, piece.spans)
        if pieces and not (fits and is_cheaper):
            blocks.append(_block(call, slice(first, first + count), pieces, spans))
            pieces, joined, first, count = [], piece.spans, first + count, 0
        pieces.append(piece)
        spans, count = joined, count + more
    return [*blocks, _block(call, slice(first, first + count), pieces, spans)] if pieces else []


def _best_size(keys: int, block_cost: float) -> int:
    """Return the number of queries at which a block's overhead equals its masked triangle."""
    return max(math.isqrt(int(2 * (block_cost + _KEY_COST * keys))), _SMALLEST_BLOCK)


def _pieces(call: AttentionCall, block_cost: float) -> Iterator[_Piece]:
    """Yield the wanted queries of each segment, in pieces of about the best size."""
    offsets, wanted = call.query_bounds.offsets.tolist(), call.wanted_queries
    wanted = np.arange(offsets[-1]) if wanted is None else wanted
    edges = wanted.searchsorted(offsets).tolist()
    firsts, stops = (positions[wanted] for positions in call.visible_keys())
    for number, (start, keys) in enumerate(zip(offsets, call.key_bounds.lengths, strict=False)):
        if not (queries := edges[number + 1] - edges[number]):
            continue
        spans = call.segment_keys.spans[number] if call.segment_keys else [(start, keys)]
        reach = min(keys, call.window.size) if call.window else keys
        count = max(round(queries / _best_size(reach, block_cost)), 1)
        cuts = (edges[number] + part * queries // count for part in range(count + 1))
        for first, end in pairwise(cuts):
            yield _piece(spans, firsts[first:end], stops[first:end])


def _piece(spans: list[tuple[int, int]], firsts: Indices, stops: Indices) -> _Piece:
    """Make a piece of some queries, given all the spans of their segment's keys."""
    first, middle, stop = int(firsts[0]), int(firsts[-1]), int(stops[-1])
    ranges = [(first, stop)]
    if middle > first and stop - middle > _WIDEST_MASK:
        ranges = [(middle, stop), (first, middle)]
    piece = _Piece({}, {}, firsts, stops)
    for low, high in ranges:
        position = 0
        for start, size in spans:
            skipped, end = max(low - position, 0), min(high - position, size)
            if skipped < end:
                piece.spans[start + skipped] = end - skipped
                piece.positions[start + skipped] = position + skipped
            position += size
    return piece


def _block(
    call: AttentionCall, queries: slice, pieces: list[_Piece], spans: dict[int, int]
) -> Block:
    """Make a block of some pieces, given the spans of keys that any of them sees."""
    unmasked = 0
    for start, size in spans.items():
        unmasked += (seen := min(piece.seen_by_all(start) for piece in pieces))
        if seen < size:
            break

    # The mask's columns count from the first masked key, so an earlier key has a negative column.
    *columns, width = accumulate(spans.values(), initial=-unmasked)
    column_of = dict(zip(spans, columns, strict=True))
    mask = np.full((queries.stop - queries.start, width), -np.inf, np.float32)
    first_row = 0
    for piece in pieces:
        rows = mask[first_row : first_row + len(piece.stops)]
        first_row += len(rows)
        for start, size in piece.spans.items():
            column, seen = column_of[start], piece.seen_by_all(start)
            rows[:, max(column, 0) : max(column + seen, 0)] = 0
            if seen < size:
                at = piece.positions[start] + np.arange(seen, size)
                visible = (piece.firsts[:, None] <= at) & (at < piece.stops[:, None])
                rows[:, column + seen : column + size][visible] = 0
    for_heads = torch.from_numpy(mask.repeat(call.query.shape[1] // call.key.shape[1], axis=0))
    return Block(queries, _joined(spans), unmasked, for_heads.to(call.dtype))


def _joined(spans: dict[int, int]) -> list[slice]:
    """Return spans as slices, with one slice for spans that follow each other in the row."""
    slices: list[slice] = []
    for start, size in spans.items():
        first = slices.pop().start if slices and slices[-1].stop == start else start
        slices.append(slice(first, start + size))
    return slices

"""Batches in which the tokens of a sample do not all lie together.

Such a batch *owns* whole samples: its labels and other columns are those of the samples, end to
end. But its ``input_ids``, the tokens that it computes, are a packed row of *segments*. A segment
is a span of one sample's tokens. It attends causally to itself, and fully to its *ancestors*, which
are the spans that hold the earlier tokens of its sample. An ancestor is in the same packed row if a
prefix is shared, and on another rank if a sample is split.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from lockstep._model.bounds import AttentionWindow, SampleBounds, outside_inference_mode
from lockstep._model.exchange import Exchange

# The keys under which a batch holds its segments. They are the old and the new name of
# transformers' cache, so a model without Lockstep's hooks fails on the batch under every release.
# Such a model would ignore a key of Lockstep's own, and compute each segment without its ancestors.
SEGMENT_KEYS = "past_key_values", "cache"

Indices = NDArray[np.int64]


class Span(NamedTuple):
    """Positions ``start:stop`` of a sample, which begin at ``offset`` in a rank's packed row."""

    rank: int
    offset: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Segment(NamedTuple):
    """A span of a sample, and the spans that hold the sample's earlier tokens."""

    span: Span
    ancestors: list[Span]

    def visible_ancestors(self, window: AttentionWindow | None) -> list[Span]:
        """Return the parts of the ancestors that a layer with this window attends to."""
        start = self.span.start
        return clip_spans(self.ancestors, window.first_visible(start) if window else 0, start)


def clip_spans(spans: Iterable[Span], start: int, stop: int) -> list[Span]:
    """Return the parts of some spans that lie between two positions."""
    clipped = (
        Span(s.rank, s.offset + max(start - s.start, 0), max(s.start, start), min(s.stop, stop))
        for s in spans
    )
    return [span for span in clipped if span.size > 0]


def join_ranges(starts_and_sizes: Iterable[tuple[int, int]]) -> Indices:
    """Return the numbers of several ranges in one array: (5, 2) and (0, 1) give [5, 6, 0]."""
    starts, sizes = np.array([*starts_and_sizes], np.int64).reshape(-1, 2).T
    return np.asarray(np.arange(sizes.sum()) + np.repeat(starts - sizes.cumsum() + sizes, sizes))


@dataclass(frozen=True)
class Route:
    """How values move between the tokens that a rank computes and the samples that it owns.

    Attributes:
        row_indices: For each token that this rank computes, its index in the packed row. A shared
            token is listed once for each of its samples. The list is sorted by the rank that owns
            the sample.
        sends: How many entries of ``row_indices`` belong to each rank.
        arrivals: For each token of this rank's own samples, its index when those samples are laid
            end to end. The list is sorted by the rank that computes the token.
        receives: How many entries of ``arrivals`` each rank computes.
    """

    row_indices: Indices
    sends: list[int]
    arrivals: Indices
    receives: list[int]


class SegmentKeys:
    """Says which keys each segment attends to.

    The indices here count through the keys of this rank's packed row, and then on through the keys
    that were fetched from other ranks.

    Args:
        spans: For each segment, the first index and the size of each span of keys that it sees. The
            segment's own keys are the last span.
        device: The device that holds the keys.
    """

    def __init__(self, spans: list[list[tuple[int, int]]], device: torch.device) -> None:
        self.spans, self._device = spans, device

    @cached_property
    @outside_inference_mode
    def indices(self) -> Tensor:
        """The indices of the first segment's keys, followed by those of the second, and so on."""
        indices = join_ranges(span for spans in self.spans for span in spans)
        return torch.from_numpy(indices).to(self._device)

    @cached_property
    def bounds(self) -> SampleBounds:
        """Where each segment's keys begin and end in ``indices``."""
        return SampleBounds.from_lengths([sum(size for _, size in spans) for spans in self.spans])


@dataclass(frozen=True)
class _FetchPlan:
    """How the layers that have one attention window get their keys from other ranks.

    Attributes:
        sent: The indices of this rank's keys that other ranks need.
        exchange: The exchange of those keys, or None if no sample is split.
        keys: The keys that each segment attends to after the exchange.
    """

    sent: Tensor
    exchange: Exchange | None
    keys: SegmentKeys


class Segments:
    """The layout of a batch with shared or split samples, which the model's hooks read.

    Args:
        rank: This rank's number among the ranks that exchange tokens.
        segments: This rank's segments in the order of its packed row, and the segments of other
            ranks that have an ancestor here.
        route: The route between this rank's packed row and its own samples.

    Attributes:
        rank: The argument of that name.
        ranks: How many ranks exchange tokens, which is 1 if no sample is split.
        known: The argument ``segments``.
        own: This rank's segments, in the order of its packed row.
        bounds: Where each of this rank's segments begins and ends in the packed row.
        shares: Whether any token of the packed row belongs to several samples.
        exchanges: Whether the ranks send each other tokens while they compute this batch.
        affordable_tokens: How many tokens are known to fit in memory, or 0. A layer that runs on
            each sample apart keeps activations for as many, if that is more than the row has.
    """

    def __init__(self, rank: int, segments: Sequence[Segment], route: Route) -> None:
        self.rank, self.known, self._route = rank, segments, route
        self.own = [segment for segment in segments if segment.span.rank == rank]
        self._tokens = sum(segment.span.size for segment in self.own)
        self._fetch_plans: dict[tuple[AttentionWindow | None, torch.device], _FetchPlan] = {}
        self._group: dist.ProcessGroup | None = None
        self.bounds = SampleBounds.from_lengths([segment.span.size for segment in self.own])
        self.shares = len(route.row_indices) > self._tokens
        self.ranks = len(route.sends)
        self.exchanges = self.ranks > 1
        self.affordable_tokens = 0

    @property
    def row_indices(self) -> Tensor:
        """The route's ``row_indices``, as a tensor."""
        return torch.from_numpy(self._route.row_indices)

    @property
    def queries_and_ancestors(self) -> list[tuple[int, int]]:
        """For each of this rank's segments, its own tokens and the tokens of its ancestors."""
        return [(s.span.size, sum(a.size for a in s.ancestors)) for s in self.own]

    def connect(self, group: "dist.ProcessGroup | None") -> None:
        """Set the process group for the exchanges. The worker that made the batch has no group."""
        self._group = group

    def spread(self, values: Tensor) -> Tensor:
        """Send a value for each token of the batch's own samples to the rank that computes it.

        The result has a value for each entry of ``row_indices``.
        """
        route = self._route
        if len(values) != len(route.arrivals):
            raise ValueError(
                f"there are {len(values):,} labels or values, but the batch's samples have "
                f"{len(route.arrivals):,} tokens\nhint: give them the shape of seq_idx"
            )
        values = values[torch.from_numpy(route.arrivals).to(values.device)]
        exchange = self.exchange(route.receives, route.sends)
        return exchange(values) if exchange else values

    def collect(self, values: Tensor) -> Tensor:
        """Undo ``spread``: return each value to the rank that owns its sample."""
        route = self._route
        if exchange := self.exchange(route.sends, route.receives):
            values = exchange(values)
        arrivals = torch.from_numpy(route.arrivals).to(values.device)
        return torch.zeros_like(values).index_copy(0, arrivals, values)

    def keys(self, window: AttentionWindow | None, device: torch.device) -> SegmentKeys:
        """Return which keys each segment attends to, among those that ``fetch`` returns."""
        return self._fetch_plan(window, device).keys

    def fetch(self, states: Tensor, window: AttentionWindow | None) -> Tensor:
        """Append the states of other ranks that the segments attend to, after this rank's own."""
        plan = self._fetch_plan(window, states.device)
        assert plan.exchange
        return torch.cat([states, plan.exchange(states.index_select(0, plan.sent))])

    def exchange(self, sends: list[int], receives: list[int]) -> Exchange | None:
        """Return an exchange among the batch's ranks, or None if they exchange nothing."""
        if len(sends) == 1:
            return None
        assert self._group is not None
        return Exchange(sends, receives, self._group)

    def _fetch_plan(self, window: AttentionWindow | None, device: torch.device) -> _FetchPlan:
        if (window, device) not in self._fetch_plans:
            self._fetch_plans[window, device] = self._plan_fetch(window, device)
        return self._fetch_plans[window, device]

    @outside_inference_mode
    def _plan_fetch(self, window: AttentionWindow | None, device: torch.device) -> _FetchPlan:
        incoming: list[list[Span]] = [[] for _ in self._route.sends]
        outgoing: list[list[Span]] = [[] for _ in self._route.sends]
        for segment in self.known:
            for ancestor in segment.visible_ancestors(window):
                if segment.span.rank == self.rank != ancestor.rank:
                    incoming[ancestor.rank].append(ancestor)
                elif ancestor.rank == self.rank != segment.span.rank:
                    outgoing[segment.span.rank].append(ancestor)
        # A key travels to a rank only once, even if several segments there attend to it.
        received, sent = (
            [np.unique(join_ranges((s.offset, s.size) for s in spans)) for spans in by_rank]
            for by_rank in (incoming, outgoing)
        )
        first_from_rank = np.cumsum([self._tokens, *map(len, received)])

        def first_index(span: Span) -> int:
            if span.rank == self.rank:
                return span.offset
            return int(first_from_rank[span.rank] + received[span.rank].searchsorted(span.offset))

        visible = [[*segment.visible_ancestors(window), segment.span] for segment in self.own]
        return _FetchPlan(
            torch.from_numpy(np.concatenate(sent)).to(device),
            self.exchange([*map(len, sent)], [*map(len, received)]),
            SegmentKeys([[(first_index(s), s.size) for s in spans] for spans in visible], device),
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "this batch has shared or split samples, and the model was not prepared for those\n"
            "hint: pass every model that gets the batches, as in model=[policy, reference]"
        )

    # A model without Lockstep's hooks takes this object for a cache, and first uses one of these.
    get_seq_length = get_mask_sizes = get_query_offset = update = _refuse
    is_sliding = is_compileable = property(_refuse)


def segments_in(batch: Any) -> Segments | None:
    """Return the segments that a batch holds, or None if it holds none or is not a mapping."""
    for name in SEGMENT_KEYS if isinstance(batch, Mapping) else ():
        if isinstance(segments := batch.get(name), Segments):
            return segments
    return None


def intact_segments_in(batch: Mapping[str, Any]) -> Segments | None:
    """Return the same as ``segments_in``, but raise a ValueError if the batch has lost them."""
    if segments := segments_in(batch):
        return segments
    owned, computed = batch.get("seq_idx"), batch.get("input_ids")
    has_whole_samples = "cu_seq_lens_q" in batch or "attention_mask" in batch
    if has_whole_samples or owned is None or computed is None or owned.shape == computed.shape:
        return None
    raise ValueError(
        f"this batch has shared or split samples, and has lost its {SEGMENT_KEYS[0]}\n"
        "hint: keep the values that are not tensors too; the loader's device= moves a batch"
    )

"""Batches in which a sample's tokens do not all lie together.

A batch *owns* whole samples: its labels and columns are theirs, end to end. What it computes, its
``input_ids``, is a line of *segments*: runs of one sample's tokens. A segment attends causally to
itself, and fully to its *ancestors*, the runs that hold the earlier tokens of its sample. Those are
in the same line where a prefix is shared, and on other ranks where a sample is cut.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from lockstep._model.exchange import Exchange
from lockstep._model.samples import Samples, Window, for_any_mode

# The keys under which a batch holds its segments. A model without Lockstep's hooks would pass over
# a name of our own, and compute each segment as if it had no ancestors. These are the old and the
# new name of transformers' cache, so such a model fails under every release.
SEGMENT_KEYS = "past_key_values", "cache"

Places = NDArray[np.int64]


class Run(NamedTuple):
    """Tokens ``start:stop`` of a sample, which lie in a rank's line from ``offset`` on."""

    rank: int
    offset: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Segment(NamedTuple):
    run: Run
    ancestors: list[Run]

    def seen(self, window: Window | None) -> list[Run]:
        """Return as much of the ancestors as a layer looks at."""
        start = self.run.start
        return clip(self.ancestors, window.first_seen(start) if window else 0, start)


def clip(runs: Iterable[Run], start: int, stop: int) -> list[Run]:
    """Return the parts of some runs that lie between two positions."""
    clipped = (
        Run(r.rank, r.offset + max(start - r.start, 0), max(r.start, start), min(r.stop, stop))
        for r in runs
    )
    return [run for run in clipped if run.size > 0]


def ranges(starts_and_sizes: Iterable[tuple[int, int]]) -> Places:
    """Join ranges of numbers."""
    starts, sizes = np.array([*starts_and_sizes], np.int64).reshape(-1, 2).T
    return np.asarray(np.arange(sizes.sum()) + np.repeat(starts - sizes.cumsum() + sizes, sizes))


@dataclass(frozen=True)
class Route:
    """The way between the tokens that are computed and the samples that are owned.

    Attributes:
        places: For each token of each sample that passes through this line, where it is in the
            line. They run by the sample's owner.
        sends: How many of those each rank owns.
        arrivals: For each token of this batch's own samples, where it is among them. They run by
            the rank that computes the token.
        receives: How many of those each rank computes.
    """

    places: Places
    sends: list[int]
    arrivals: Places
    receives: list[int]


class Part(NamedTuple):
    """Some queries, and a run of keys that they see: all of it, or else causally."""

    queries: slice
    keys: slice
    causal: bool


class Keys:
    """Where each segment's keys are, in the line followed by the keys that were fetched."""

    def __init__(self, runs: list[list[tuple[int, int]]], device: torch.device) -> None:
        """Take the start and size of each run of each segment's keys. Its own come last."""
        self._runs, self._device = runs, device

    @cached_property
    @for_any_mode
    def index(self) -> Tensor:
        """Their places, end to end."""
        return torch.from_numpy(ranges(run for runs in self._runs for run in runs)).to(self._device)

    @cached_property
    def samples(self) -> Samples:
        """How many of those each segment has."""
        return Samples.of([sum(size for _, size in runs) for runs in self._runs])

    @cached_property
    def parts(self) -> list[Part]:
        """The same as parts. Neighbours that see the same run, such as a prompt, are one."""
        parts, seeing = [], defaultdict[tuple[int, int], list[slice]](list)
        for *ancestors, (start, size) in self._runs:
            parts.append(Part(own := slice(start, start + size), own, causal=True))
            for queries in map(seeing.__getitem__, ancestors):
                first = queries.pop().start if queries and queries[-1].stop == start else start
                queries.append(slice(first, own.stop))
        for (start, size), each in seeing.items():
            parts += [Part(queries, slice(start, start + size), causal=False) for queries in each]
        return parts


@dataclass(frozen=True)
class _Fetch:
    """What the layers with one window exchange. ``lent`` are the places that others need."""

    lent: Tensor
    exchange: Exchange | None
    keys: Keys


class Segments:
    """Tells a model's hooks how a batch with shared or cut samples is laid out.

    Attributes:
        shares: Whether any token of the line belongs to several samples.
        exchanges: Whether the ranks of its round send each other tokens.
    """

    def __init__(self, rank: int, segments: Sequence[Segment], route: Route) -> None:
        """Take this rank's segments in order, and any others that have an ancestor here."""
        self._rank, self._segments, self._route = rank, segments, route
        self._own = [segment for segment in segments if segment.run.rank == rank]
        self._tokens = sum(segment.run.size for segment in self._own)
        self._fetches: dict[tuple[Window | None, torch.device], _Fetch] = {}
        self._group: dist.ProcessGroup | None = None
        self.queries = Samples.of([segment.run.size for segment in self._own])
        self.shares = len(route.places) > self._tokens
        self.exchanges = len(route.sends) > 1

    @property
    def places(self) -> Tensor:
        return torch.from_numpy(self._route.places)

    def connect(self, group: "dist.ProcessGroup | None") -> None:
        """Give it the ranks to exchange with, which a DataLoader's worker cannot."""
        self._group = group

    def _exchange(self, sends: list[int], receives: list[int]) -> Exchange | None:
        if len(sends) == 1:
            return None
        assert self._group is not None
        return Exchange(sends, receives, self._group)

    def spread(self, values: Tensor) -> Tensor:
        """Take a value for each token of the batch's own samples, and return one for each place."""
        route = self._route
        if len(values) != len(route.arrivals):
            raise ValueError(
                f"there are {len(values):,} labels or values, but the batch's samples have "
                f"{len(route.arrivals):,} tokens\nhint: give them the shape of seq_idx"
            )
        values = values[torch.from_numpy(route.arrivals).to(values.device)]
        exchange = self._exchange(route.receives, route.sends)
        return exchange(values) if exchange else values

    def collect(self, values: Tensor) -> Tensor:
        """Undo ``spread``."""
        route = self._route
        if exchange := self._exchange(route.sends, route.receives):
            values = exchange(values)
        arrivals = torch.from_numpy(route.arrivals).to(values.device)
        return torch.zeros_like(values).index_copy(0, arrivals, values)

    def keys(self, window: Window | None, device: torch.device) -> Keys:
        """Return where each segment's keys are, once ``fetch`` has added those of other ranks."""
        return self._fetch(window, device).keys

    def fetch(self, states: Tensor, window: Window | None) -> Tensor:
        """Take each token's keys, and add those of other ranks that the segments see."""
        fetch = self._fetch(window, states.device)
        assert fetch.exchange
        return torch.cat([states, fetch.exchange(states.index_select(0, fetch.lent))])

    def _fetch(self, window: Window | None, device: torch.device) -> _Fetch:
        if (window, device) not in self._fetches:
            self._fetches[window, device] = self._plan_fetch(window, device)
        return self._fetches[window, device]

    @for_any_mode
    def _plan_fetch(self, window: Window | None, device: torch.device) -> _Fetch:
        wanted: list[list[Run]] = [[] for _ in self._route.sends]
        needed: list[list[Run]] = [[] for _ in self._route.sends]
        for segment in self._segments:
            for run in segment.seen(window):
                if segment.run.rank == self._rank != run.rank:
                    wanted[run.rank].append(run)
                elif run.rank == self._rank != segment.run.rank:
                    needed[segment.run.rank].append(run)
        fetched, lent = (
            [np.unique(ranges((run.offset, run.size) for run in runs)) for runs in by_rank]
            for by_rank in (wanted, needed)
        )
        firsts = np.cumsum([self._tokens, *map(len, fetched)])

        def find(run: Run) -> int:
            if run.rank == self._rank:
                return run.offset
            return int(firsts[run.rank] + fetched[run.rank].searchsorted(run.offset))

        keys = [[*segment.seen(window), segment.run] for segment in self._own]
        return _Fetch(
            torch.from_numpy(np.concatenate(lent)).to(device),
            self._exchange([*map(len, lent)], [*map(len, fetched)]),
            Keys([[(find(run), run.size) for run in runs] for runs in keys], device),
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "this batch has shared or cut samples, and the model was not prepared for those\n"
            "hint: pass every model that gets the batches, as in model=[policy, reference]"
        )

    # What transformers first asks of a cache.
    get_seq_length = get_mask_sizes = get_query_offset = update = _refuse
    is_sliding = is_compileable = property(_refuse)


def segments_in(batch: Any) -> Segments | None:
    """Return the segments that a batch holds, if it is a mapping and holds any."""
    for name in SEGMENT_KEYS if isinstance(batch, Mapping) else ():
        if isinstance(segments := batch.get(name), Segments):
            return segments
    return None


def segments_of(batch: Mapping[str, Any]) -> Segments | None:
    """Return a batch's segments, if it has any. One that has lost them is an error."""
    if segments := segments_in(batch):
        return segments
    owned, computed = batch.get("seq_idx"), batch.get("input_ids")
    whole = "cu_seq_lens_q" in batch or "attention_mask" in batch
    if not (whole or owned is None or computed is None) and owned.shape != computed.shape:
        raise ValueError(
            f"this batch has shared or cut samples, and has lost its {SEGMENT_KEYS[0]}\n"
            "hint: keep the values that are no tensors too; the loader's device= moves a batch"
        )
    return None

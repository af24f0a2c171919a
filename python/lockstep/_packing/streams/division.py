"""Finds out whether a stream comes whole, or divides itself among ranks or workers."""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lockstep._packing.arrays import checksum, to_numpy
from lockstep._packing.streams.channel import Channel
from lockstep._packing.streams.reader import Check
from lockstep._packing.streams.shards import Stream
from lockstep._packing.streams.workers import Workers


@dataclass(frozen=True)
class Division:
    """Who can read what.

    Attributes:
        hosts: For each part, the ranks that see it.
        counts: For each source and part, its shards.
        identity: Stands for the names of all shards.
        first_rows: A few of the stream's, the same on all ranks.
    """

    hosts: list[list[int]]
    counts: list[list[int]]
    identity: str
    first_rows: list[Any]


def open_stream(dataset: Any, ranks: int, alone: bool) -> Stream:
    """Undo any division among ``ranks``. A rank that is ``alone`` cannot reach the others."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)  # without importing it
    if kind is None or not isinstance(dataset, kind) or type(dataset).__iter__ != kind.__iter__:
        return Stream.of_pytorch(dataset)
    from lockstep._packing.streams.huggingface import take_apart

    return take_apart(dataset, ranks, alone)


def divide(
    workers: Workers, channel: Channel, ranks: int, divided: bool | None, check: Check[Any]
) -> Division:
    """Compare the first rows that ranks and workers get, unless the user says how it is."""
    stream, each = workers.stream, workers.options.num_workers
    if divided and channel.size != ranks:
        raise ValueError(
            "divided=True needs to reach the other ranks\n"
            "hint: pass process_group or device_mesh in place of num_replicas and rank"
        )
    may_split = stream.pytorch is not None and each > 0 and divided is not False
    compares = divided is None and (channel.size > 1 or (may_split and each * ranks > 1))
    seats = [(0, 2), (1, 2)] if may_split and compares else [(0, each if may_split else 1)]
    rows: list[Any] = []

    def look() -> _View:
        seen = [workers.peek(check, *seat, alike=compares) for seat in seats]
        rows[:] = [row for some in seen for row in some]
        return _View.of(stream, seen)

    views = channel.gather(look)
    by_rank = divided or (compares and len({view.rows for view in views}) > 1)
    by_worker = may_split and (divided or any(len(set(view.rows)) > 1 for view in views))
    hosts = [[rank] for rank in range(ranks)] if divided else _parts(views, bool(by_rank))
    if compares and (by_rank or by_worker) and channel.gather(look) != views:
        raise ValueError(
            "the stream begins with other rows each time, so it cannot be told whether it is "
            "already divided\nhint: pass divided=False if each rank and worker would get all of "
            "it, and divided=True if each gets rows of its own"
        )
    if len({len(view.counts) for view in views}) > 1:
        raise ValueError("ranks mix different numbers of sources\nhint: give all the same mixture")

    parts = [views[part[0]] for part in hosts]
    counts = [list(own) for own in zip(*(view.counts for view in parts), strict=True)]
    if by_worker:
        counts = [[each if by_rank else each * ranks] * len(parts)]
    first = next((rank for rank, view in enumerate(views) if any(view.rows)), None)
    if first is None:
        raise ValueError("the stream is empty")
    return Division(
        hosts if channel.size == ranks else [list(range(ranks))],
        counts,
        _short([view.names for view in parts]),
        channel.gather(lambda: rows if channel.rank == first else [])[first],
    )


class _View(NamedTuple):
    """What a rank sees of the stream, mostly as hashes.

    Attributes:
        rows: The first ones of each worker that looked, or None if it got none.
        files: The shards' in any order, or None if they have none.
        counts: The shards of each source.
    """

    rows: tuple[str | None, ...]
    names: str
    files: str | None
    seeds: tuple[int, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, stream: Stream, seen: list[list[Any]]) -> "_View":
        shards = [source.shards for source in stream.sources]
        names = [[shard.name for shard in own] for own in shards]
        files = sorted(shard.file for own in shards for shard in own)
        unordered = _short(files) if any(files) else None
        rows = tuple(map(_digest, seen))
        return cls(rows, _short(names), unordered, stream.seeds, tuple(map(len, shards)))


def _parts(views: list[_View], by_rank: bool) -> list[list[int]]:
    """Group the ranks that see the same rows, refusing any that see them in different ways."""
    unless = "; if each rank has data of its own, pass divided=True"
    if len({view.seeds for view in views}) > 1:
        raise ValueError(
            "ranks shuffle or mix the stream with different seeds, so they cannot agree on it\n"
            f"hint: give shuffle and interleave_datasets the same seed on all ranks{unless}"
        )
    parts: dict[Any, list[int]] = {}
    firsts: dict[Any, int] = {}
    for rank, view in enumerate(views):
        part = by_rank and (view.rows if any(view.rows) else rank)
        parts.setdefault(part, []).append(rank)
        for other in parts[part][0], firsts.setdefault(view.files or rank, rank):
            if views[other].names != view.names:
                raise ValueError(
                    f"ranks {other} and {rank} disagree on the stream's shards\n"
                    f"hint: give every rank the same files, in the same order{unless}"
                )
    return list(parts.values())


def _short(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _digest(rows: list[Any]) -> str | None:
    tokens = (row["input_ids"] if isinstance(row, Mapping) else row for row in rows)
    return checksum(*(np.array(to_numpy(ids), np.int64) for ids in tokens)) if rows else None

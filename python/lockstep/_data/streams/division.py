"""Settles whether a stream comes whole, or divides itself among ranks or workers.

No number of rows can show that, so rows are not looked at. Either the way in which the stream was
built shows it, or the user must say.
"""

import sys
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lockstep._data.streams.identity import Identity, short_hash
from lockstep._data.streams.shards import Definition, Stream
from lockstep._data.streams.usercode import Snapshot
from lockstep._distributed import Channel
from lockstep._errors import InputError

Divided = bool | Literal["ranks", "workers"] | None

_WHOLE_OR_OWN = (
    "pass divided=False if every rank would get all rows, or divided=True if each rank gets "
    "rows of its own"
)


@dataclass(frozen=True)
class Division:
    """Who can read what.

    Attributes:
        hosts: For each part, the ranks that see it.
        counts: For each source and part, its shards.
        identity: Stands for the contents of all shards, in order.
        base_names: For each part and source, its shards' names without their directories.
    """

    hosts: list[list[int]]
    counts: list[list[int]]
    identity: str
    base_names: list[list[list[str]]]


def open_stream(dataset: Any, ranks: int, alone: bool) -> Stream:
    """Undo any division among ``ranks``. A rank that is ``alone`` cannot reach the others."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)  # without importing it
    if kind is None or not isinstance(dataset, kind) or type(dataset).__iter__ != kind.__iter__:
        return Stream.of_pytorch(dataset)
    from lockstep._data.streams.huggingface import take_apart

    return take_apart(dataset, ranks, alone)


def by_rank(divided: Divided) -> bool:
    """Report whether the user says that each rank gets rows of its own."""
    if not (divided is None or isinstance(divided, bool) or divided in ("ranks", "workers")):
        raise InputError(
            f"divided is {divided!r}", "pass False, 'ranks', 'workers' or True", ["divided"]
        )
    return divided in (True, "ranks")


def divide(
    stream: Stream, channel: Channel, ranks: int, workers: int, divided: Divided
) -> Division:
    """Return the division among so many ranks, which have so many workers each."""
    if by_rank(divided) and channel.size != ranks:
        raise InputError(
            f"divided={divided!r} needs to reach the other ranks",
            "pass process_group or device_mesh in place of num_replicas and rank",
            ["process_group", "device_mesh", "num_replicas", "rank"],
        )
    if stream.pytorch is not None and divided is None and ranks > 1:
        raise InputError(
            f"{type(stream.pytorch).__name__} is a PyTorch stream, so it cannot be known whether "
            "it divides itself",
            "pass divided=False if every rank and worker would get all rows, divided='ranks' if "
            "each rank gets rows of its own, divided='workers' if it divides itself by "
            "get_worker_info(), or divided=True if it does both",
            ["divided"],
        )
    views = channel.gather(lambda: _View.of(stream, inspects=divided is None and ranks > 1))
    if len({len(view.shards) for view in views}) > 1:
        raise InputError("ranks mix different numbers of sources", "give all the same mixture")
    hosts = [[rank] for rank in range(ranks)] if by_rank(divided) else _parts(views, divided)

    parts = [views[part[0]] for part in hosts]
    sources = zip(*(view.shards for view in parts), strict=True)
    counts = [[len(shards) for shards in source] for source in sources]
    if stream.pytorch is not None and workers and divided in (True, "workers"):
        counts = [[workers if divided is True else workers * ranks] * len(parts)]
    return Division(
        hosts if channel.size == ranks else [list(range(ranks))],
        counts,
        short_hash([(view.contents, view.share) for view in parts]),
        [view.base_names for view in parts],
    )


class _View(NamedTuple):
    """What a rank sees of the stream.

    Attributes:
        shards: Those of each source.
        selectors: What the functions that could divide the stream can reach, if that matters.
        definition: The steps that the stream was built with, if they matter.
    """

    shards: list[list[Identity]]
    base_names: list[list[str]]
    seeds: tuple[int, ...]
    share: tuple[int, int] | None
    selectors: Snapshot | None
    definition: Definition

    @classmethod
    def of(cls, stream: Stream, inspects: bool) -> "_View":
        return cls(
            [[shard.identity for shard in source.shards] for source in stream.sources],
            [[shard.base_name for shard in source.shards] for source in stream.sources],
            stream.seeds,
            stream.share,
            stream.selectors.snapshot(across_ranks=True) if inspects else None,
            stream.definition if inspects else (),
        )

    @property
    def contents(self) -> str:
        return short_hash([[shard.content for shard in own] for own in self.shards])

    @property
    def origins(self) -> list[str]:
        return [shard.origin for own in self.shards for shard in own]


def _parts(views: list[_View], divided: Divided) -> list[list[int]]:
    """Group the ranks that see the same rows, refusing any that see them in different ways."""
    unless = "; if each rank has data of its own, pass divided=True"
    if len({view.seeds for view in views}) > 1:
        raise InputError(
            "ranks shuffle or mix the stream with different seeds, so they cannot agree on it",
            f"give shuffle and interleave_datasets the same seed on all ranks{unless}",
            ["divided"],
        )
    groups: dict[Any, list[int]] = {}
    for rank, view in enumerate(views):
        origins = short_hash(view.origins) if divided is None else None
        groups.setdefault((view.contents, origins, view.share), []).append(rank)
    parts = list(groups.values())

    distinct = [views[part[0]] for part in parts]
    if len(parts) > 1 and not (_are_shares(distinct) or (divided is None and _are_files(distinct))):
        first, other = parts[0][0], parts[1][0]
        if views[first].contents == views[other].contents:
            raise InputError(
                f"ranks {first} and {other} have similar shards from different places, so it "
                f"cannot be known whether they have the same rows",
                _WHOLE_OR_OWN,
                ["divided"],
            )
        raise InputError(
            f"ranks {first} and {other} disagree on the stream's shards",
            f"give every rank the same files, in the same order{unless}",
            ["divided"],
        )
    for part in parts:
        _refuse_different_steps({rank: views[rank].definition for rank in part})
        _refuse_selecting_by_rank([views[rank].selectors for rank in part], len(parts) == 1)
    return parts


def _are_shares(views: list[_View]) -> bool:
    """Report whether the views are different results of one ``split_dataset_by_node``."""
    shares = {view.share for view in views if view.share}
    sizes, contents = {size for _, size in shares}, {view.contents for view in views}
    return len(shares) == len(views) and len(sizes) == len(contents) == 1


def _are_files(views: list[_View]) -> bool:
    """Report whether all shards are files, none of which is in more than one view."""
    shards = [[shard for own in view.shards for shard in own] for view in views]
    if not all(shard.file for own in shards for shard in own):
        return False
    origins = [origin for view in views for origin in set(view.origins)]
    remote_copies = len({view.contents for view in views}) < len(views)
    return len(set(origins)) == len(origins) and not remote_copies


def _refuse_different_steps(definitions: dict[int, Definition]) -> None:
    """Refuse ranks that have the same shards but build different streams from them."""
    (first, ours), *others = definitions.items()
    for rank, theirs in others:
        if ours == theirs:
            continue
        what = "different steps"
        if [kind for kind, _ in ours] == [kind for kind, _ in theirs]:
            pairs = zip(ours, theirs, strict=True)
            names = (name for (_, a), (_, b) in pairs for name, _ in a.items() ^ b.items())
            what = f"different values of {min(names)}"
        raise InputError(
            f"ranks {first} and {rank} build the stream from the same shards with {what}, so it "
            f"may already be divided",
            _WHOLE_OR_OWN,
            ["divided"],
        )


def _refuse_selecting_by_rank(snapshots: list[Snapshot | None], only_part: bool) -> None:
    """Refuse functions that may give the ranks of one part different rows of the same shard."""
    first, *others = snapshots
    if first is None or not (others or only_part):
        return
    differences = (first.differences(other) for other in others if other)
    names = first.rank_lookups.union(first.iterators, *differences)
    if names:
        name = min(names, key=lambda name: (" " in name, name))  # a variable is the best clue
        raise InputError(
            f"a filter, map or generator of the stream depends on {name}, which "
            f"may differ between ranks, so it may already divide the stream",
            _WHOLE_OR_OWN,
            ["divided"],
        )

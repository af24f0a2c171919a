"""Finds out whether a stream comes whole, or is already divided among ranks or workers.

No sample of rows can show that, so no rows are looked at. Either the way in which the stream was
built shows it, or the user must say so with ``divided``.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lockstep._data.streams.identity import Identity, short_hash
from lockstep._data.streams.shards import Definition, Stream
from lockstep._data.streams.usercode import Snapshot
from lockstep._distributed import Channel
from lockstep._errors import InputError

Divided = bool | Literal["ranks", "workers"] | None


@dataclass(frozen=True)
class Division:
    """Which ranks can read which shards. All ranks have the same division.

    Attributes:
        partition_ranks: For each partition, the ranks that see it.
        shard_counts: For each component and partition, the number of shards.
        identity: A hash of the contents of all shards, in order.
        shard_names: For each partition and component, the names of the shards.
    """

    partition_ranks: list[list[int]]
    shard_counts: list[list[int]]
    identity: str
    shard_names: list[list[list[str]]]


def is_divided_by_rank(divided: Divided) -> bool:
    """Report whether the user says that each rank gets rows of its own."""
    if not (divided is None or isinstance(divided, bool) or divided in ("ranks", "workers")):
        hint = "pass False, 'ranks', 'workers' or True"
        raise InputError(f"divided is {divided!r}", hint, ["divided"])
    return divided in (True, "ranks")


def find_division(
    stream: Stream, channel: Channel, ranks: int, workers: int, divided: Divided
) -> Division:
    """Compare the streams of all ranks, which must call this together.

    Args:
        stream: This rank's stream.
        channel: Connects the ranks. Its size is 1 if the ranks cannot reach each other.
        ranks: The number of ranks.
        workers: The number of workers on each rank.
        divided: The loader's argument.

    Raises:
        InputError: It cannot be known whether the ranks have the same rows.
    """
    by_rank = is_divided_by_rank(divided)
    if by_rank and channel.size != ranks:
        raise InputError(
            f"divided={divided!r} needs to reach the other ranks",
            "pass process_group or device_mesh in place of num_replicas and rank",
            ["process_group", "device_mesh", "num_replicas", "rank"],
        )
    is_in_doubt = divided is None and ranks > 1
    if stream.is_pytorch and is_in_doubt:
        raise InputError(
            f"{type(stream.pytorch_dataset).__name__} is a PyTorch stream, so it cannot be known "
            "whether it divides itself",
            "pass divided=False if every rank and worker would get all rows, divided='ranks' if "
            "each rank gets rows of its own, divided='workers' if it divides itself by "
            "get_worker_info(), or divided=True if it does both",
            ["divided"],
        )
    views = channel.gather(lambda: _RankView.of(stream, is_in_doubt))
    if len({len(view.shards) for view in views}) > 1:
        raise InputError(
            "ranks mix different numbers of streams", "give all ranks the same mixture"
        )
    partitions = [[rank] for rank in range(ranks)] if by_rank else _partitions(views, divided)

    distinct = [views[partition[0]] for partition in partitions]
    components = zip(*(view.shards for view in distinct), strict=True)
    shard_counts = [[len(shards) for shards in component] for component in components]
    if stream.is_pytorch and workers and divided in (True, "workers"):
        shard_counts = [[workers if divided is True else workers * ranks] * len(distinct)]
    return Division(
        partitions if channel.size == ranks else [list(range(ranks))],
        shard_counts,
        short_hash([(view.contents, view.split) for view in distinct]),
        [view.shard_names for view in distinct],
    )


class _RankView(NamedTuple):
    """What one rank sees of the stream. The other attributes are those of ``Stream``.

    Attributes:
        shards: For each component, the identities of its shards.
        shard_names: For each component, the names of its shards.
        snapshot: The values that the user's functions can reach, if the division is in doubt.
        definition: The steps that the stream was built with, if the division is in doubt.
    """

    shards: list[list[Identity]]
    shard_names: list[list[str]]
    seeds: tuple[int, ...]
    split: tuple[int, int] | None
    snapshot: Snapshot | None
    definition: Definition

    @classmethod
    def of(cls, stream: Stream, is_in_doubt: bool) -> "_RankView":
        return cls(
            [[shard.identity for shard in component.shards] for component in stream.components],
            [[shard.name for shard in component.shards] for component in stream.components],
            stream.seeds,
            stream.split,
            stream.code_with_readers.snapshot(across_ranks=True) if is_in_doubt else None,
            stream.definition if is_in_doubt else (),
        )

    @property
    def contents(self) -> str:
        return short_hash([[shard.content for shard in shards] for shards in self.shards])

    @property
    def origins(self) -> list[str]:
        return [shard.origin for shards in self.shards for shard in shards]


def _partitions(views: list[_RankView], divided: Divided) -> list[list[int]]:
    """Group the ranks that see the same rows. Refuse streams whose rows may partly overlap."""
    or_divided = "; if each rank has data of its own, pass divided=True"
    if len({view.seeds for view in views}) > 1:
        raise InputError(
            "ranks shuffle or mix the stream with different seeds, so they cannot agree on it",
            f"give shuffle and interleave_datasets the same seed on all ranks{or_divided}",
            ["divided"],
        )
    groups: dict[Any, list[int]] = {}
    for rank, view in enumerate(views):
        origins = short_hash(view.origins) if divided is None else None
        groups.setdefault((view.contents, origins, view.split), []).append(rank)
    partitions = list(groups.values())

    distinct = [views[partition[0]] for partition in partitions]
    if len(partitions) > 1 and not (
        _are_splits_of_one_stream(distinct) or (divided is None and _have_separate_files(distinct))
    ):
        first, other = partitions[0][0], partitions[1][0]
        if views[first].contents == views[other].contents:
            raise _may_be_divided(
                f"ranks {first} and {other} have similar shards from different places, so it "
                "cannot be known whether they have the same rows"
            )
        raise InputError(
            f"ranks {first} and {other} disagree on the stream's shards",
            f"give every rank the same files, in the same order{or_divided}",
            ["divided"],
        )
    for partition in partitions:
        _refuse_different_steps({rank: views[rank].definition for rank in partition})
        if len(partition) > 1 or len(partitions) == 1:
            _refuse_dependence_on_rank([views[rank].snapshot for rank in partition])
    return partitions


def _are_splits_of_one_stream(views: list[_RankView]) -> bool:
    """Report whether the views are different results of one ``split_dataset_by_node``."""
    splits = {view.split for view in views if view.split}
    world_sizes, contents = {size for _, size in splits}, {view.contents for view in views}
    return len(splits) == len(views) and len(world_sizes) == len(contents) == 1


def _have_separate_files(views: list[_RankView]) -> bool:
    """Report whether all shards are files, and no file is in more than one view."""
    if not all(shard.file for view in views for shards in view.shards for shard in shards):
        return False
    origins = [origin for view in views for origin in set(view.origins)]
    may_be_copies = len({view.contents for view in views}) < len(views)
    return len(set(origins)) == len(origins) and not may_be_copies


def _refuse_different_steps(definitions: dict[int, Definition]) -> None:
    """Refuse ranks that have the same shards but build different streams from them."""
    (first, expected), *others = definitions.items()
    for rank, definition in others:
        if definition == expected:
            continue
        difference = "different steps"
        if [kind for kind, _ in definition] == [kind for kind, _ in expected]:
            pairs = zip(definition, expected, strict=True)
            names = (name for (_, a), (_, b) in pairs for name, _ in a.items() ^ b.items())
            difference = f"different values of {min(names)}"
        raise _may_be_divided(
            f"ranks {first} and {rank} build the stream from the same shards with {difference}, "
            "so it may already be divided"
        )


def _refuse_dependence_on_rank(snapshots: list[Snapshot | None]) -> None:
    """Refuse functions that may give the ranks of one partition different rows of a shard."""
    first, *others = snapshots
    if first is None:
        return
    differences = (first.differences(other) for other in others if other)
    if names := first.rank_lookups.union(first.iterators, *differences):
        # A variable's name helps the user more than a phrase such as "the code of f" does.
        name = min(names, key=lambda name: (" " in name, name))
        raise _may_be_divided(
            f"a filter, map or generator of the stream depends on {name}, which may differ "
            "between ranks, so it may already divide the stream"
        )


def _may_be_divided(problem: str) -> InputError:
    hint = (
        "pass divided=False if every rank would get all rows, or divided=True if each rank gets "
        "rows of its own"
    )
    return InputError(problem, hint, ["divided"])

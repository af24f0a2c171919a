"""Gets a stream's first rows for the loader's checks, in the processes that will go on reading.

Each process keeps the rows that it has peeked at for the first pass, so no row goes through the
user's functions twice. Those first calls also show whether the functions have state.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from lockstep._data.streams.blocks import RowCheck
from lockstep._data.streams.division import Division
from lockstep._data.streams.fixed_readers import FixedReaders
from lockstep._data.streams.reader import FirstRows
from lockstep._data.streams.workers import Workers
from lockstep._distributed import Channel
from lockstep._errors import InputError


@dataclass(frozen=True)
class Peek:
    """What the start of the stream has shown. All ranks have the same.

    Attributes:
        rows: The first few rows of each component.
        state_variables: The variables in which the user's functions keep state.
        fixed_readers: The processes that must read the shards which were peeked at.
    """

    rows: list[Any]
    state_variables: set[str]
    fixed_readers: FixedReaders


def peek(
    workers: Workers,
    channel: Channel,
    division: Division,
    check: RowCheck[Any],
    stateful: bool | None,
) -> Peek:
    """Peek at every component. All ranks must call this together.

    The components take turns, because their functions may share state. Each component gets the next
    reader, until state is found. All further components then get the reader that holds the state.
    """
    shard_counts: list[list[int]] = []
    fixed = FixedReaders(division.partition_ranks, [], shard_counts)

    def peek_on_this_rank(component: int) -> dict[int, FirstRows]:
        if not workers.stream.components[component].weight:
            return {}
        return {
            partition: workers.peek(check, component, count, fixed.worker(component, partition))
            for partition, count in enumerate(division.shard_counts[component])
            if fixed.rank(component, partition) % channel.size == channel.rank
        }

    rows: list[Any] = []
    state_variables: set[str] = set()
    reader = -1
    for component in range(len(workers.stream.components)):
        reader = max(reader, 0) if stateful or state_variables else reader + 1
        fixed.readers.append(reader)
        by_partition = [FirstRows([], 0, set()) for _ in division.partition_ranks]
        for of_rank in channel.gather(partial(peek_on_this_rank, component)):
            for partition, found in of_rank.items():
                by_partition[partition] = found
        shard_counts.append([found.shards for found in by_partition])
        rows += next((found.rows for found in by_partition if found.rows), [])
        state_variables.update(*(found.state_variables for found in by_partition))
    if not rows:
        raise InputError(
            "the stream is empty, or none of its rows has a token",
            "check its files, its filters and its tokenizer",
        )
    return Peek(rows, state_variables, fixed)

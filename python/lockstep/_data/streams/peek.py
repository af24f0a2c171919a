"""Gets a stream's first rows for the loader's checks, in the processes that will go on reading.

Each process keeps what it has peeked at for the first pass, so no row goes through the user's
functions twice. Those first calls also show whether the functions have state.
"""

from dataclasses import dataclass
from typing import Any

from lockstep._data.streams.division import Division
from lockstep._data.streams.pins import Pins
from lockstep._data.streams.reader import Check, Peeked
from lockstep._data.streams.workers import Workers
from lockstep._distributed import Channel


@dataclass(frozen=True)
class Peek:
    """What the start of the stream has shown. It is the same on all ranks.

    Attributes:
        rows: A few of each source.
        state: The variables in which the user's functions keep state.
        pins: Where the shards that were peeked at must be read.
    """

    rows: list[Any]
    state: set[str]
    pins: Pins


def peek(
    workers: Workers, channel: Channel, division: Division, check: Check[Any], stateful: bool | None
) -> Peek:
    """Peek at one source after another, since their functions may share state."""
    shards: list[list[int]] = []
    pins = Pins(division.hosts, [], shards)
    rows: list[Any] = []
    state: set[str] = set()
    reader = -1
    for number, source in enumerate(workers.stream.sources):
        reader = max(reader, 0) if stateful or state else reader + 1
        pins.readers.append(reader)

        def look(number: int = number, weight: float = source.weight) -> dict[int, Peeked]:
            return {
                part: workers.peek(check, number, count, pins.worker(number, part))
                for part, count in enumerate(division.counts[number])
                if weight and pins.rank(number, part) % channel.size == channel.rank
            }

        found = {part: seen for some in channel.gather(look) for part, seen in some.items()}
        parts = [found.get(part, Peeked([], 0, set())) for part in range(len(division.hosts))]
        shards.append([seen.shards for seen in parts])
        rows += next((seen.rows for seen in parts if seen.rows), [])
        state = state.union(*(seen.state for seen in parts))
    if not rows:
        raise ValueError(
            "the stream is empty, or none of its rows has a token\n"
            "hint: check its files, its filters and its tokenizer"
        )
    return Peek(rows, state, pins)

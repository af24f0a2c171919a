"""What the mixer asks of the process that reads a shard, and what that process answers."""

import zlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lockstep._data.rows.row import Row
from lockstep._data.streams.samples import SampleInfos
from lockstep._data.streams.shards import BlockStart

# One read takes no more than this from a shard, in case the shard's rows suddenly grow.
MAX_READ_BYTES = 2**26


class Reread(NamedTuple):
    """Asks for rows that had been read before the state was saved.

    Attributes:
        block_start: The start of the block that holds the first row.
        start: The number of the first row among the rows that the shard yields.
        stop: The number of the row after the last.
        checksum: What ``checksum_of`` gave for those rows.
    """

    block_start: BlockStart
    start: int
    stop: int
    checksum: int


# A request is one of:
# - a number, to read until so many draws have been taken from the shard in all;
# - a ``Reread``;
# - "replay", to run the user's functions on the rest of the shard, only to rebuild their state;
# - None, to close the shard.
Request = float | Reread | Literal["replay"] | None


@dataclass
class ReadResult:
    """Some consecutive rows of a shard.

    Attributes:
        infos: What all ranks learn of each sample in the rows.
        samples: The samples. The other ranks get a result without them.
        block_starts: The start of each block that the read has entered.
        draws: How many draws have been taken from the shard, including this read.
        ended: Whether the shard has no more rows.
    """

    infos: SampleInfos
    samples: list[Row]
    block_starts: list[BlockStart]
    draws: float
    ended: bool


def checksum_of(infos: SampleInfos) -> int:
    """Return a checksum of the tokens of some samples."""
    return zlib.crc32(infos["checksum"].tobytes())

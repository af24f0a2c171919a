"""Compares what the senders' weights hold with what the receivers' weights hold."""

import zlib
from collections.abc import Sequence
from typing import Any

from lockstep._weightsync.messages import as_bytes
from lockstep._weightsync.pieces import Pieces
from lockstep._weightsync.program import Part, Program, Wave


def take(program: Program, wave: Wave, source: Pieces, target: Pieces) -> list[Any]:
    """Read the weights themselves, after the last step, so that no stage goes unchecked.

    It lists buckets, each with whether it was read here, and the name and CRC-32s of each part.
    """
    return [
        (bucket, read, [(part.name, _crcs(pieces, part)) for part in program.buckets[bucket]])
        for read, buckets, pieces in ((True, wave.read, source), (False, wave.written, target))
        for bucket in buckets
    ]


def compare(reports: Sequence[list[Any]]) -> None:
    listed: list[Any] = [
        (rank, *bucket) for rank, report in enumerate(reports) for bucket in report
    ]
    origins = {bucket: (rank, parts) for rank, bucket, read, parts in listed if read}
    for rank, bucket, read, parts in listed:
        sender, sent = origins[bucket]
        for part, original in zip(parts, sent, strict=True):
            if not read and part != original:
                raise RuntimeError(
                    f"after the sync, {part[0]} on rank {rank} differs from what rank {sender} "
                    "sends\nhint: check that nothing changes the weights during run(), and that "
                    "no two receiving slices share memory"
                )


def _crcs(pieces: Pieces, part: Part) -> list[int]:
    """Return the different checksums of a part's places on this rank, of which one is right."""
    copies = (view.to(part.dtype).contiguous().cpu() for view in pieces.views(part.name, part.box))
    return sorted({zlib.crc32(as_bytes(copy).numpy().data) for copy in copies})

"""Verifies a sync by comparing checksums of the senders' and the receivers' weights."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from lockstep._weightsync.messages import as_bytes
from lockstep._weightsync.program import Part, Program, Wave
from lockstep._weightsync.views import LocalWeights


class BucketChecksums(NamedTuple):
    """The checksums of one bucket on one rank. ``parts`` has each part's name and CRC-32s."""

    bucket: int
    is_sender: bool
    parts: list[tuple[str, list[int]]]


def compute(
    program: Program, wave: Wave, source: LocalWeights, target: LocalWeights
) -> list[BucketChecksums]:
    """Return the checksums of the buckets that this rank has read or written in a wave.

    They are computed from the weights, and not from the messages, so they also cover packing.
    """
    sides = (True, wave.read, source), (False, wave.written, target)
    return [
        BucketChecksums(b, is_sender, [(p.name, _crcs(weights, p)) for p in program.buckets[b]])
        for is_sender, buckets, weights in sides
        for b in buckets
    ]


def compare(checksums_by_rank: Sequence[list[Any]]) -> None:
    """Raise if any receiver's checksums differ from its sender's."""
    listed = [
        (rank, BucketChecksums(*each)) for rank, own in enumerate(checksums_by_rank) for each in own
    ]
    senders = {each.bucket: (rank, each) for rank, each in listed if each.is_sender}
    for rank, received in listed:
        sender, sent = senders[received.bucket]
        for part, original in zip(received.parts, sent.parts, strict=True):
            if not received.is_sender and part != original:
                raise RuntimeError(
                    f"after the sync, {part[0]} on rank {rank} differs from what rank {sender} "
                    "sends\nhint: check that nothing changes the weights during run(), and that "
                    "no two receiving slices share memory"
                )


def _crcs(weights: LocalWeights, part: Part) -> list[int]:
    """Return the distinct checksums of this rank's copies of a part. There should be only one."""
    copies = (t.to(part.dtype).contiguous().cpu() for t in weights.tensors(part.name, part.box))
    return sorted({zlib.crc32(as_bytes(copy).numpy().data) for copy in copies})

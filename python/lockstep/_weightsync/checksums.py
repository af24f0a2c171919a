"""Compares what the senders' weights hold with what the receivers' weights hold."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from lockstep._weightsync.executor import as_bytes
from lockstep._weightsync.pieces import Pieces
from lockstep._weightsync.program import Part, Program


class Checksums(NamedTuple):
    """For each bucket, the CRC-32 of each part in each of its places on one rank."""

    read: dict[int, list[set[int]]]
    written: dict[int, list[set[int]]]
    names: dict[int, list[str]]  # of the parts that were read


def take(program: Program, source: Pieces, target: Pieces) -> Checksums:
    """Read the weights themselves, after the last step, so that no stage goes unchecked."""
    steps, parts = program.steps.values(), program.buckets
    read = program.copies + [s.send.bucket for s in steps if s.send and not s.send.relay]
    written = program.copies + [s.receive.bucket for s in steps if s.receive]
    return Checksums(
        {bucket: [_crcs(source, part) for part in parts[bucket]] for bucket in read},
        {bucket: [_crcs(target, part) for part in parts[bucket]] for bucket in written},
        {bucket: [part.name for part in parts[bucket]] for bucket in read},
    )


def compare(reports: Sequence[Checksums]) -> None:
    readers = {bucket: rank for rank, report in enumerate(reports) for bucket in report.read}
    for rank, report in enumerate(reports):
        for bucket, crcs in report.written.items():
            origin = reports[readers[bucket]]
            for name, sent, got in zip(
                origin.names[bucket], origin.read[bucket], crcs, strict=True
            ):
                if got != sent:
                    raise RuntimeError(
                        f"after the sync, {name} on rank {rank} differs from what rank "
                        f"{readers[bucket]} sends\nhint: check that nothing changes the weights "
                        "during run(), and that no two receiving slices share memory"
                    )


def _crcs(pieces: Pieces, part: Part) -> set[int]:
    copies = (view.to(part.dtype).contiguous().cpu() for view in pieces.views(part.name, part.box))
    return {zlib.crc32(as_bytes(copy).numpy().data) for copy in copies}

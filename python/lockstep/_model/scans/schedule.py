"""Groups pieces into few kernel calls, in an order in which each piece follows its parent."""

import enum
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep._model.scans.gather import Gather, on_device
from lockstep._model.scans.pieces import NO_PARENT, Piece, by_depth
from lockstep._model.segments import join_ranges

# A kernel call costs about as much as scanning this many more tokens. The numbers are estimates
# for the gated delta rule, at the width of a test's model on a CPU and of Qwen3.5-9B on a GPU.
_CALL_TOKENS_ON_CPU = 128
_CALL_TOKENS_ON_GPU = 2048


def call_cost(device: torch.device) -> int:
    """Return what a kernel call costs on a device, in tokens."""
    return _CALL_TOKENS_ON_CPU if device.type == "cpu" else _CALL_TOKENS_ON_GPU


class Batching(enum.Enum):
    """How a kernel takes several pieces at once."""

    END_TO_END = enum.auto()  # In one row, with ``cu_seqlens``.
    PADDED = enum.auto()  # As the rows of a batch, which are padded with zeros at their ends.


@dataclass(frozen=True)
class Call:
    """One kernel call.

    Attributes:
        rows: The batch size of the call's inputs.
        length: The tokens in each of those rows.
        offsets: The ``cu_seqlens`` of pieces that lie end to end, or None for padded pieces.
        initial: Picks the state before each piece from the states that the previous level ends in.
            At the first level, it picks from states that are given for all pieces.
    """

    rows: int
    length: int
    offsets: Tensor | None
    initial: Gather


class Schedule:
    """The kernel calls that scan some pieces.

    Args:
        pieces: The pieces, with their parents.
        tokens: The length of the packed row.
        batching: How the kernel takes pieces, or else the size of the chunks that the pieces are to
            be cut into. Each chunk is then a padded row, and a level has one call.
        device: The device of the tensors.

    Attributes:
        pieces: The number of pieces.
        levels: The calls for the pieces without parents, then those for their children, and so on.
        sizes: The tokens of each call, with padding.
        from_row: Lays the row's tokens out for all calls, one call after another.
        to_row: Undoes ``from_row``, and gives zeros to the tokens that are in no piece.
        final: Picks the state after each piece from the states that all calls end in.
    """

    def __init__(
        self, pieces: list[Piece], tokens: int, batching: Batching | int, device: torch.device
    ) -> None:
        # A part is a piece, or a chunk of one. ``last`` has the last part of each piece.
        parts, last = pieces, list(range(len(pieces)))
        if isinstance(batching, int):
            parts, last = _chunks(pieces, batching)
        piece_of = np.repeat(np.arange(len(pieces)), np.diff([-1, *last]))
        self.pieces = len(pieces)
        self.levels: list[list[Call]] = []
        order: list[int] = []
        widths: list[int] = []
        place_in_level = np.empty(len(parts), np.int64)
        for level in by_depth([part.parent for part in parts]):
            groups = [level]
            if batching is Batching.PADDED:
                groups = _of_similar_size(level, parts, call_cost(device))
            calls, first = [], len(order)
            for group in groups:
                sizes = [parts[number].size for number in group]
                parents = [parts[number].parent for number in group]
                initial = Gather(place_in_level[parents] if first else piece_of[group], device)
                if batching is Batching.END_TO_END:
                    offsets = on_device(np.cumsum([0, *sizes]), device)
                    calls.append(Call(1, sum(sizes), offsets, initial))
                    widths += sizes
                else:
                    length = batching if isinstance(batching, int) else max(sizes)
                    calls.append(Call(len(group), length, None, initial))
                    widths += [length] * len(group)
                order += group
            place_in_level[order[first:]] = np.arange(len(level))
            self.levels.append(calls)

        self.sizes = [call.rows * call.length for calls in self.levels for call in calls]
        starts = np.cumsum([0, *widths]).tolist()
        in_row = join_ranges((parts[number].offset, parts[number].size) for number in order)
        in_calls = join_ranges(zip(starts, (parts[number].size for number in order), strict=False))
        self.from_row = Gather.moving(in_row, in_calls, starts[-1], device)
        self.to_row = Gather.moving(in_calls, in_row, tokens, device)
        self.final = Gather(np.argsort(order)[last], device)


def _chunks(pieces: list[Piece], size: int) -> tuple[list[Piece], list[int]]:
    """Cut pieces into chunks, and return those with the number of each piece's last chunk."""
    last = (np.cumsum([-(-piece.size // size) for piece in pieces]) - 1).tolist()
    chunks: list[Piece] = []
    for piece in pieces:
        parent = NO_PARENT if piece.parent == NO_PARENT else last[piece.parent]
        for start in range(0, piece.size, size):
            chunks.append(Piece(piece.offset + start, min(size, piece.size - start), parent))
            parent = len(chunks) - 1
    return chunks, last


def _of_similar_size(numbers: list[int], pieces: list[Piece], most_padding: int) -> list[list[int]]:
    """Divide pieces into groups that each need only so much padding to equal their longest."""
    groups: list[list[int]] = []
    longest = padding = 0
    for number in sorted(numbers, key=lambda number: -pieces[number].size):
        padding += longest - pieces[number].size
        if not groups or padding > most_padding:
            groups.append([])
            longest, padding = pieces[number].size, 0
        groups[-1].append(number)
    return groups

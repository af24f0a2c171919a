"""Keeps account of which tokens of an epoch have been served, whatever plan served them.

A *span* is consecutive tokens of a row that are still to be served, and a plan is made from the
lengths of spans. An epoch starts with one span a row. A plan that splits cuts every
span into pieces of a fixed size, so one bit a piece records the token ranges consumed.
Taking the consumed pieces away leaves the spans for the next plan.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lockstep._data.arrays import MAX_LENGTH, Ints, checksum

WHOLE = MAX_LENGTH  # the piece size at which every span is one piece


@dataclass(frozen=True)
class Consumed:
    """Which pieces of some spans were served: a bit each, in order, lowest bit first."""

    piece_size: int
    bits: bytes


@dataclass(frozen=True, eq=False)
class Spans:
    """The tokens that are still to be served."""

    lengths: Ints
    # Where each span lies. None stands for the dataset's own rows, whole and in order.
    rows: Ints | None = None
    starts: Ints | None = None

    @cached_property
    def checksum(self) -> str:
        return checksum(*(a for a in (self.lengths, self.rows, self.starts) if a is not None))

    def locate(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Return the rows of the given spans, and the tokens at which they start."""
        if self.rows is None or self.starts is None:
            return numbers, np.zeros_like(numbers)
        return self.rows[numbers], self.starts[numbers]

    def first_pieces(self, piece_size: int) -> Ints:
        """Return the number of each span's first piece, and last the number of pieces."""
        first = np.zeros(len(self.lengths) + 1, np.int64)
        np.cumsum(np.maximum(-(-self.lengths // piece_size), 1), out=first[1:])
        return first

    def without(self, consumed: Consumed) -> "Spans":
        """Return what is left, with neighbouring pieces joined again."""
        size = consumed.piece_size
        first = self.first_pieces(size)
        if len(consumed.bits) != -(-first[-1] // 8):
            raise ValueError("the state is damaged: it does not have one bit for each sample")
        bits = np.frombuffer(consumed.bits, np.uint8)
        left = np.unpackbits(~bits, count=first[-1], bitorder="little").view(bool)

        # A new span is a run of pieces that are left, within one old span.
        joined = np.zeros(len(left) + 1, bool)
        joined[1:-1] = left[:-1] & left[1:]
        joined[first] = False
        heads, tails = np.flatnonzero(left & ~joined[:-1]), np.flatnonzero(left & ~joined[1:])
        old = np.searchsorted(first, heads, side="right") - 1
        begins = (heads - first[old]) * size
        lengths = np.minimum((tails + 1 - first[old]) * size, self.lengths[old]) - begins

        rows, starts = self.locate(old)
        columns = (lengths, rows, starts + begins)
        return Spans(*(column[lengths > 0].astype(np.int32) for column in columns))

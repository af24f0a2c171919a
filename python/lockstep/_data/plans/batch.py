"""A planned batch, as a list of the rows that it holds."""

from dataclasses import dataclass
from typing import NoReturn

from lockstep._data.plans.placement import Placement
from lockstep._data.settings import Layout


@dataclass(frozen=True)
class Piece:
    """Tokens ``start:stop`` of a truncated or split row.

    A piece is not an index, so that a dataset cannot mistake it for the whole row. Wrap the
    dataset in ``lockstep.PackedDataset`` to serve it.

    Attributes:
        row: The number of the row in the dataset.
        start: The index of the piece's first token.
        stop: The index after the piece's last token.
    """

    row: int
    start: int
    stop: int

    def __index__(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self} is part of a row, not an index\n"
            "hint: wrap the dataset in lockstep.PackedDataset, or use lockstep.PackedLoader"
        )

    __lt__ = __gt__ = __index__  # A Hugging Face dataset checks an index's range first.


class PackedBatch(list[int | Piece]):
    """One batch: a list of row numbers, with a ``Piece`` for each row that was truncated or split.

    Attributes:
        filler: Whether the batch exists only so that this rank takes part in the step. The rows of
            filler are also served in another batch, so filler must add nothing to the loss.
        lengths: The length that each whole row was planned with.
        align: The multiple that each sample's length was rounded up to.
        layout: Whether the samples were planned to be "packed" or "padded".
    """

    filler: bool
    lengths: list[int]
    align: int
    layout: Layout
    _placement: Placement | None = None

    def __int__(self) -> NoReturn:
        raise TypeError(
            "a PackedSampler yields whole batches, not indices\n"
            "hint: pass it to DataLoader as batch_sampler, not as sampler"
        )


def row_numbers(batch: list[int | Piece]) -> list[int]:
    return [entry.row if isinstance(entry, Piece) else entry for entry in batch]

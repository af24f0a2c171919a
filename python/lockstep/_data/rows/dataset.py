"""Serves the rows that a batch names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lockstep._data.plans.batch import PackedBatch, Piece, row_numbers
from lockstep._data.rows.format import Format
from lockstep._data.rows.read import numbered, read_rows
from lockstep._data.rows.row import Row, Rows, piece_of
from lockstep._model.loss import IGNORE_INDEX


class PackedDataset(Dataset[dict[str, Any]]):
    """Wraps a dataset so that it serves a ``PackedSampler``'s batches correctly.

    A row is a sequence of token ids, or a mapping with ``input_ids``. It comes out as a dict
    with ``input_ids`` and ``labels`` as arrays, and its other columns. Padding is removed by
    ``attention_mask``, loss masks are applied to the labels, a ``Piece`` is cut from every
    column that has one value a token, and all labels of filler are -100.

    Args:
        dataset: A map-style dataset of such rows.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._format = Format()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int | Piece) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, batch: list[int | Piece]) -> list[dict[str, Any]]:
        numbers = row_numbers(batch)
        rows, format = self._read(numbers), self._format

        if isinstance(batch, PackedBatch):
            format = format.changed(align=batch.align, layout=batch.layout)
            for number, row, planned in zip(numbers, rows, batch.lengths, strict=True):
                if len(row["input_ids"]) != planned:
                    raise ValueError(
                        f"row {number} has {len(row['input_ids']):,} tokens, "
                        f"but was planned with {planned:,}\n"
                        "hint: lengths must count each row's tokens without padding, in the "
                        "dataset's order, and a row must keep its length"
                    )
                if batch.filler and "labels" in row and format.labels.by_token:
                    row["labels"] = np.full(planned, IGNORE_INDEX)
        for i, entry in enumerate(batch):
            if isinstance(entry, Piece):
                rows[i] = piece_of(rows[i], entry.start, entry.stop, f"row {entry.row}", format)
        return Rows(rows, format, batch._placement if isinstance(batch, PackedBatch) else None)

    def _read(self, numbers: list[int]) -> list[Row]:
        return read_rows(fetch(self.dataset, numbers), numbered(numbers), self._format)


class SamplesInMemory(PackedDataset):
    """Serves samples that have been read and checked already, from a list or a dict by number."""

    def __init__(self, samples: Sequence[Row] | dict[int, Row], format: Format) -> None:
        self.dataset, self._format = samples, format

    def _read(self, numbers: list[int]) -> list[Row]:
        return [self.dataset[number].copy() for number in numbers]


def fetch(dataset: Any, numbers: list[int]) -> list[Any]:
    """Return stored rows as a DataLoader would get them: in one call, if the dataset allows it."""
    if get_several := getattr(dataset, "__getitems__", None):
        return list(get_several(numbers))
    return [dataset[number] for number in numbers]

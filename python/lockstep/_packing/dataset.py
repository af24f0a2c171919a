"""Serves the rows that a batch names."""

from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lockstep._packing.epoch import PackedBatch, Piece
from lockstep._packing.rows import IGNORE_INDEX, Rows, keep_tokens, read_row


class PackedDataset(Dataset[dict[str, Any]]):
    """Wraps a data set so that it serves a ``PackedSampler``'s batches correctly.

    A row is a sequence of token ids, or a mapping with ``input_ids``. It comes out as a dict
    with ``input_ids`` and ``labels`` as arrays, and its other columns. Padding is removed by
    ``attention_mask``, a ``Piece`` is cut from every column that has one value a token, and
    all labels of filler are -100.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int | Piece) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, batch: list[int | Piece]) -> list[dict[str, Any]]:
        numbers = [entry.row if isinstance(entry, Piece) else entry for entry in batch]
        if fetch := getattr(self.dataset, "__getitems__", None):
            fetched = fetch(numbers)
        else:
            fetched = [self.dataset[number] for number in numbers]
        rows = [read_row(row, f"row {n}") for n, row in zip(numbers, fetched, strict=True)]

        if isinstance(batch, PackedBatch):
            for number, row, planned in zip(numbers, rows, batch.lengths, strict=True):
                if len(row["input_ids"]) != planned:
                    raise ValueError(
                        f"row {number} has {len(row['input_ids']):,} tokens, "
                        f"but was planned with {planned:,}\n"
                        "hint: lengths must count each row's tokens without padding, in the "
                        "data set's order, and a row must keep its length"
                    )
                if batch.filler:
                    row["labels"] = np.full(planned, IGNORE_INDEX)
        served = Rows(
            keep_tokens(row, slice(entry.start, entry.stop)) if isinstance(entry, Piece) else row
            for entry, row in zip(batch, rows, strict=True)
        )
        served.align = batch.align if isinstance(batch, PackedBatch) else 1
        return served

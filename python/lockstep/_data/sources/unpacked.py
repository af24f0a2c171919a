"""Takes apart rows that already hold several samples, so that each is planned by itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep._data.plans.spans import WHOLE, Consumed, Spans
from lockstep._data.rows.format import Format
from lockstep._data.rows.prepacked import sample_of
from lockstep._data.rows.read import numbered, read_rows
from lockstep._data.rows.row import Row
from lockstep._data.sources.survey import Survey


class Unpacked:
    """A dataset with a row for each sample of another.

    Attributes:
        rows: The stored row that each sample comes from.
        survey: The lengths and columns of the samples.
    """

    def __init__(self, dataset: Any, stored: Survey, format: Format) -> None:
        self._dataset, self._stored, self._format = dataset, Spans(stored.lengths), format
        starts = [stored.starts.get(row, [0]) for row in range(len(dataset))]
        counts = np.array([len(own) for own in starts])
        self.rows = np.repeat(np.arange(len(dataset)), counts)
        self._starts = np.concatenate(starts)
        lasts = np.cumsum(counts) - 1
        stops = np.roll(self._starts, -1)
        stops[lasts] = stored.lengths
        examples = {name: int(lasts[row]) for name, row in stored.examples.items()}
        self.survey = Survey((stops - self._starts).astype(np.int32), examples=examples)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Row:
        row, start = int(self.rows[number]), int(self._starts[number])
        (whole,) = read_rows([self._dataset[row]], numbered([row]), self._format)
        stop = start + self.survey.lengths[number]
        return sample_of(whole, start, stop, f"row {row}", self._format)

    def is_of_stored_rows(self, state: Mapping[str, Any]) -> bool:
        return state.get("lengths_checksum") == self._stored.checksum

    def by_sample(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Turn a state that counts stored rows into one that counts their samples."""
        left = self._stored
        for consumed in map(Consumed, state["piece_sizes"], state["consumed"]):
            left = left.without(consumed)
        rows, starts = left.locate(np.arange(len(left.lengths)))

        # With all rows laid end to end, a sample is consumed if its first token is not left.
        offsets = np.cumsum(self._stored.lengths, dtype=np.int64) - self._stored.lengths
        edges = np.stack([starts, starts + left.lengths], axis=1) + offsets[rows, None]
        firsts = offsets[self.rows] + self._starts
        served = np.searchsorted(edges.flatten(), firsts, side="right") % 2 == 0
        return {
            **state,
            "rows": len(self),
            "lengths_checksum": Spans(self.survey.lengths).checksum,
            "step": int(served.any()),
            "piece_sizes": [WHOLE],
            "consumed": [np.packbits(served, bitorder="little").tobytes()],
        }

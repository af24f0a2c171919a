"""Checks a stream's rows as they are read, and notes what planning needs to know of them."""

import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lockstep._data.arrays import Ints
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import Spans
from lockstep._data.rows.columns import check_columns
from lockstep._data.rows.format import Format
from lockstep._data.rows.prepacked import samples_in
from lockstep._data.rows.read import read_rows
from lockstep._data.rows.row import Row, has, piece_of
from lockstep._data.settings import Settings

# What all ranks learn of a sample.
NOTE = np.dtype(
    [
        ("row", "i8"),  # its row's number among the rows that the shard yields
        ("draws", "f8"),  # how many rows had been taken from the shard when its group ended
        ("length", "i4"),
        ("bytes", "i8"),  # the memory that it takes
        ("checksum", "u4"),  # of its tokens
        ("inputs", "u4"),  # a checksum of the names of the model's other inputs that it has
        ("order", "i4"),  # `Prefixes.order`, counted from the start of its group
        ("shared", "i4"),  # `Prefixes.shared`
    ]
)
Notes = NDArray[np.void]


def check_alone(format: Format, stored: Any, place: str) -> Any:
    """Make the checks that need no other rows. Return the row, or None if it has no tokens."""
    format = format.for_rows([stored])
    rows = read_rows([stored], lambda _: place, format)
    samples_in(rows, lambda _: place, format)
    return stored if len(rows[0]["input_ids"]) else None


@dataclass(frozen=True)
class Checks:
    """Finds whatever would otherwise fail later, and only on the rank that is sent the sample."""

    format: Format
    settings: Settings

    def samples(self, stored: Sequence[Any], place: str) -> tuple[list[Row], Ints]:
        """Return the samples of some stored rows, and for each sample the index of its row."""

        def where(_: int) -> str:
            return place

        samples, rows = samples_in(read_rows(stored, where, self.format), where, self.format)
        for sample in samples if len(samples) > len(stored) else ():
            # A pickled view of a tensor would take the whole row's tensor along.
            sample.update({k: v.clone() for k, v in sample.items() if isinstance(v, Tensor)})
        check_columns(samples, where, self.format)
        self._check_lengths(samples, place)
        return samples, rows

    def _check_lengths(self, samples: list[Row], place: str) -> None:
        lengths, settings = _lengths(samples), self.settings
        if lengths.max(initial=0) <= settings.limit:
            return
        # Each sample is judged as a group of its own, since its group may not be complete yet.
        groups = np.arange(len(samples), dtype=np.int32) if settings.has_groups else None
        settings = replace(settings, divide_groups=settings.has_groups)
        kept = Problem(Spans(lengths), groups, settings, name_row=lambda _: place).kept_lengths
        for number in np.flatnonzero((kept > 0) & (kept < lengths)).tolist():
            piece_of(samples[number], 0, int(kept[number]), place, self.format)

    def notes(self, samples: list[Row], rows: Ints, draws: list[float], sizes: list[int]) -> Notes:
        """Return the notes on the samples of some consecutive rows, which are whole groups.

        Args:
            rows: For each sample, its row's number among the rows that the shard yields.
            draws: For each row, how many rows had been taken from the shard when it was yielded.
            sizes: The bytes that each sample takes.
        """
        size = self.settings.group_size or 1
        groups = ((rows - rows[:1]) // size).astype(np.int32)
        notes = np.zeros(len(samples), NOTE)
        notes["row"], notes["length"], notes["bytes"] = rows, _lengths(samples), sizes
        notes["draws"] = np.array(draws[size - 1 :: size])[groups]
        notes["checksum"] = [zlib.crc32(sample["input_ids"].data) for sample in samples]
        if inputs := sorted(filter(self.format.takes, set().union(*samples))):
            names = (" ".join(name for name in inputs if has(s, name)) for s in samples)
            notes["inputs"] = [zlib.crc32(own.encode()) for own in names]
        if self.settings.share_prefixes and samples:
            found = Prefixes.find(groups, lambda some: [samples[n] for n in some], self.format)
            notes["order"] = found.order - np.searchsorted(groups, groups)
            notes["shared"] = found.shared
        return notes


def _lengths(samples: list[Row]) -> Ints:
    return np.array([len(sample["input_ids"]) for sample in samples], np.int32)


def bytes_in(sample: Row) -> int:
    total = 0
    for value in sample.values():
        total += getattr(value, "nbytes", 0) or len(pickle.dumps(value))
    return total

"""Checks a stream's rows as they are read, and works out what planning needs to know of them."""

import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lockstep._data.arrays import Ints
from lockstep._data.plans.common_prefix import tokens_of_prefix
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
SAMPLE_INFO = np.dtype(
    [
        ("row", "i8"),  # the number of the sample's row among the rows that the shard yields
        ("draws", "f8"),  # the draws taken from the shard up to the end of the sample's group
        ("length", "i4"),  # in tokens
        ("bytes", "i8"),  # the memory that the sample takes
        ("checksum", "u4"),  # a checksum of the sample's tokens
        ("inputs", "u4"),  # a checksum of the names of the sample's other model inputs
        ("order", "i4"),  # `Prefixes.order`, counted from the start of the sample's group
        ("shared", "i4"),  # `Prefixes.shared`, or without groups `Problem.common`
    ]
)
SampleInfos = NDArray[np.void]


def check_first_row(format: Format, stored: Any, place: str) -> Any:
    """Check one of a stream's first rows. Return the row, or None if the row has no tokens."""
    format = format.for_rows([stored])
    rows = read_rows([stored], lambda _: place, format)
    samples_in(rows, lambda _: place, format)
    return stored if len(rows[0]["input_ids"]) else None


@dataclass(frozen=True)
class Checks:
    """Checks rows where they are read, so that a bad row is an error on all ranks.

    A check that came later would fail only on the rank that trains on the sample.

    Attributes:
        common_prefix: The tokens with which most of the stream's first rows begin, if any.
    """

    format: Format
    settings: Settings
    common_prefix: Ints | None = None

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

    def infos(
        self, samples: list[Row], rows: Ints, draws: list[float], sizes: list[int]
    ) -> SampleInfos:
        """Return the infos of the samples of some consecutive rows, which are whole groups.

        Args:
            samples: The samples.
            rows: For each sample, the number of its row among the rows that the shard yields.
            draws: For each row, the draws that had been taken from the shard up to that row.
            sizes: The bytes that each sample takes.
        """
        size = self.settings.group_size or 1
        groups = ((rows - rows[:1]) // size).astype(np.int32)
        infos = np.zeros(len(samples), SAMPLE_INFO)
        infos["row"], infos["length"], infos["bytes"] = rows, _lengths(samples), sizes
        infos["draws"] = np.array(draws[size - 1 :: size])[groups]
        infos["checksum"] = [zlib.crc32(sample["input_ids"].data) for sample in samples]
        if inputs := sorted(filter(self.format.takes, set().union(*samples))):
            names = (" ".join(name for name in inputs if has(s, name)) for s in samples)
            infos["inputs"] = [zlib.crc32(own.encode()) for own in names]
        if self.common_prefix is not None:
            infos["shared"] = tokens_of_prefix(self.common_prefix, samples, self.format)
        elif self.settings.share_prefixes and self.settings.has_groups and samples:
            found = Prefixes.find(groups, lambda some: [samples[n] for n in some], self.format)
            infos["order"] = found.order - np.searchsorted(groups, groups)
            infos["shared"] = found.shared
        return infos


def _lengths(samples: list[Row]) -> Ints:
    return np.array([len(sample["input_ids"]) for sample in samples], np.int32)


def bytes_in(sample: Row) -> int:
    """Return about how much memory a sample takes."""
    total = 0
    for value in sample.values():
        total += getattr(value, "nbytes", 0) or len(pickle.dumps(value))
    return total

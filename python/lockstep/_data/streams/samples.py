"""Checks a stream's rows as they are read, and notes what planning needs to know of them."""

import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lockstep._data.plans.plan import Settings
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.rows.columns import left_out, refuse_to_lose
from lockstep._data.rows.format import Format
from lockstep._data.rows.mistakes import Vocabulary
from lockstep._data.rows.read import UNDERSTOOD, Row, cut, has, read_row, samples_of

Notes = NDArray[np.void]


class Note(NamedTuple):
    """What all ranks learn of a sample.

    Attributes:
        row: Its number among those that the shard yields. Every row has at least one sample.
        draws: The shard's, up to the end of the row's group.
        inputs: Stands for the set of the model's other inputs that it has.
        order: That of ``Prefixes`` within the group, as is ``shared``.
    """

    row: int
    draws: float
    length: int
    bytes: int
    checksum: int
    inputs: int
    order: int
    shared: int


NOTE = np.dtype(
    {"names": Note._fields, "formats": ["i8", "f8", "i4", "i8", "u4", "u4", "i4", "i4"]}
)


def check_alone(format: Format, vocabulary: Vocabulary | None, stored: Any, place: str) -> Any:
    """Make the checks that need no other rows. Return the row, or None if it has no tokens."""
    row = read_row(stored, place, format.for_rows([stored]))
    samples_of(row, place, format.for_rows([stored]))
    if vocabulary:
        vocabulary.check(row, place)
    return stored if len(row["input_ids"]) else None


@dataclass(frozen=True)
class Checks:
    """Finds whatever would fail later, on only the rank that is sent the sample.

    Attributes:
        columns: Those that the collator keeps, or None if it is the user's own.
    """

    format: Format
    vocabulary: Vocabulary | None
    settings: Settings
    columns: Sequence[str] | None
    group_size: int | None

    @cached_property
    def _limit(self) -> int:
        return self.settings.limit

    def samples(self, stored: Any, place: str) -> list[Row]:
        row = read_row(stored, place, self.format)
        if self.vocabulary:
            self.vocabulary.check(row, place)
        samples = samples_of(row, place, self.format) or [row]
        for sample in samples:
            if len(samples) > 1:  # a pickled view would take along the whole row's tensor
                sample.update({k: v.clone() for k, v in sample.items() if isinstance(v, Tensor)})
            self._check_columns(sample, place)
            self._check_length(sample, place)
        return samples

    def _check_columns(self, sample: Row, place: str) -> None:
        if self.columns is None:
            return
        for name in self.columns:
            if sample.get(name) is None:
                raise ValueError(f"{place} has no column {name!r}\nhint: give it to every row")
        if sample.keys() - UNDERSTOOD - self.format.unused:
            try:
                refuse_to_lose(left_out([sample], self.format, self.columns), self.format)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None

    def _check_length(self, sample: Row, place: str) -> None:
        tokens, limit = len(sample["input_ids"]), self._limit
        if tokens <= limit or self.settings.too_long == "drop":
            return
        if self.settings.too_long == "error" or self.group_size:
            name = "max_tokens" if limit == self.settings.capacity else "max_length"
            choices = "'drop'" if self.group_size else "'truncate', 'drop' or 'split'"
            raise ValueError(
                f"{place}: {tokens:,} tokens exceed the {limit:,} that {name} allows\n"
                f"hint: raise {name}, or choose too_long={choices}"
            )
        cut(sample, 0, limit, place, self.format)

    def note(self, group: list[tuple[int, Row]], draws: float) -> list[Note]:
        """Return the notes on a group's numbered samples."""
        order: Sequence[int] = range(len(group))
        shared: Sequence[int] = [0] * len(group)
        if self.settings.share_prefixes:
            keys = np.zeros(len(group), np.int32)
            tree = Prefixes.find(keys, lambda rows: [group[n][1] for n in rows], self.format)
            order, shared = tree.order.tolist(), tree.shared.tolist()

        notes = []
        for (row, sample), *prefix in zip(group, order, shared, strict=True):
            ids, names = sample["input_ids"], sample.keys() & (self.format.inputs or ())
            inputs = " ".join(sorted(n for n in names if has(sample, n))) if names else ""
            checksums = zlib.crc32(np.ascontiguousarray(ids).data), zlib.crc32(inputs.encode())
            notes.append(Note(row, draws, len(ids), _bytes_in(sample), *checksums, *prefix))
        return notes


def _bytes_in(sample: Row) -> int:
    return sum([getattr(v, "nbytes", 0) or len(pickle.dumps(v)) for v in sample.values()])

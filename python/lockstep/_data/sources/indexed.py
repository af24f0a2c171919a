"""The source of a map-style dataset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lockstep._data import state
from lockstep._data.arrays import group_numbers
from lockstep._data.plans.common_prefix import find_common_prefix
from lockstep._data.position import Position
from lockstep._data.rows.dataset import PackedDataset
from lockstep._data.rows.format import Format
from lockstep._data.rows.read import numbered, read_rows
from lockstep._data.settings import Settings
from lockstep._data.sources.survey import compare_with_prefix, read_column, survey, token_checksum
from lockstep._data.sources.unpacked import Unpacked
from lockstep._data.sources.whole import WholeSource, spread, window_of
from lockstep._data.window import Window

_ROWS_FOR_PREFIX = 128


class IndexedSource(WholeSource):
    """A dataset whose rows are read by number when their batch is made.

    Args:
        lengths: The length of each row, or the name of a column, or None to find the lengths.
        groups: The group of each row, or the name of a column.
    """

    def __init__(
        self,
        dataset: Any,
        format: Format,
        settings: Settings,
        lengths: ArrayLike | str | None = None,
        groups: ArrayLike | str | None = None,
    ) -> None:
        _check(dataset)
        numbers = spread(len(dataset))
        stored = [dataset[number] for number in numbers]
        format = format.for_rows(stored)
        some = dict(zip(numbers, read_rows(stored, numbered(numbers), format), strict=True))
        if isinstance(lengths, str):
            lengths = read_column(dataset, lengths)
        if isinstance(groups, str):
            groups = read_column(dataset, groups)

        found = survey(dataset, some, format, lengths)
        self._token_checksum = token_checksum(dataset, some)
        keys = group_numbers(groups, settings.group_size, len(dataset))
        self._unpacked = Unpacked(dataset, found, format) if found.starts else None
        stored_rows = None
        if self._unpacked is not None:
            dataset, found, stored_rows = self._unpacked, self._unpacked.survey, self._unpacked.rows
        rows = PackedDataset(dataset)
        rows._format = format
        window = window_of(found.lengths, keys, settings, rows, stored_rows)
        window = replace(window, problem=replace(window.problem, images=found.images))
        # Lengths are given to spare reading rows, which a dataset may compute at some expense.
        if settings.shares_by_batch and (lengths is None or self._token_checksum):
            window = _with_common_prefix(replace(window, examples=found.examples))
        examples = [rows[number] for number in sorted(set(found.examples.values()))]
        super().__init__(replace(window, examples=found.examples), [*some.values(), *examples])

    def facts(self, start: Position) -> dict[str, Any]:
        return super().facts(start) | {"the checksum of tokens": self._token_checksum}

    def save(self, position: Position) -> dict[str, Any]:
        return super().save(position) | {"token_checksum": self._token_checksum}

    def load(self, saved: Mapping[str, Any], settings: Settings) -> Position:
        state.check_form(saved)
        if self._unpacked is not None and self._unpacked.is_of_stored_rows(saved):
            saved = self._unpacked.by_sample(saved)
        state.check_rows(self._window.problem, saved)
        theirs = saved.get("token_checksum")
        if theirs and self._token_checksum and theirs != self._token_checksum:
            raise state.another_data_set("the rows have the same lengths, but other tokens")
        return super().load(saved, settings)


def _with_common_prefix(window: Window) -> Window:
    """Compare every row with the prefix that most of a few rows have, if there is one."""
    count = len(window.problem)
    # The rows are drawn at random, since evenly spaced ones could all be from one part of a cycle.
    numbers = np.random.RandomState(0).randint(count, size=_ROWS_FOR_PREFIX)
    numbers = np.arange(count) if count <= _ROWS_FOR_PREFIX else np.unique(numbers)
    some = window.rows.__getitems__(numbers.tolist())
    prefix = find_common_prefix(some, window.format, window.settings)
    if prefix is None:
        return window
    common = compare_with_prefix(window.rows, window.problem.spans.lengths, window.examples, prefix)
    return replace(window, problem=replace(window.problem, common=common))


def _check(dataset: Any) -> None:
    if not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{type(dataset).__name__} has no length, and is not an IterableDataset\n"
            "hint: pass a list, or an IterableDataset whose __iter__ starts the stream afresh"
        )
    if isinstance(dataset, str | bytes) or hasattr(dataset, "iloc"):
        raise TypeError(
            f"the dataset is a {type(dataset).__name__}, which has no numbered rows\n"
            "hint: make a datasets.Dataset of it, with load_dataset or Dataset.from_pandas"
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        example = "input_ids" if "input_ids" in dataset else "train"
        raise TypeError(
            f"{type(dataset).__name__} holds {list(dataset)[:5]}, not numbered rows\n"
            f"hint: pass one split or column, such as dataset[{example!r}]"
        )
    if len(dataset) == 0:
        raise ValueError("the dataset is empty")

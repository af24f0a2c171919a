"""Sources whose rows are all known in advance, and are planned as one window an epoch."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lockstep._data import state
from lockstep._data.arrays import Ints, as_lengths, group_numbers, to_numpy
from lockstep._data.plans.prefixes import Prefixes, inputs_by_token
from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import Spans
from lockstep._data.position import Position
from lockstep._data.rows.dataset import PackedDataset, SamplesInMemory
from lockstep._data.rows.format import Format
from lockstep._data.rows.images import image_extent, may_have_images
from lockstep._data.rows.prepacked import samples_in
from lockstep._data.rows.read import numbered, read_rows
from lockstep._data.rows.row import Row, examples_in
from lockstep._data.settings import Settings
from lockstep._data.sources import Source
from lockstep._data.sources.survey import read_column
from lockstep._data.window import Window
from lockstep._errors import InputError, RowNumber

_SPREAD_ROWS = 32  # A saved state holds a checksum of so many rows, so this must not change.


class WholeSource(Source):
    """Serves the same rows in every epoch, shuffled anew."""

    has_length = True

    def __init__(self, window: Window, some_rows: Sequence[Row] = ()) -> None:
        self._window = window
        self.dataset = self.rows = window.rows
        self.some_rows = list(some_rows)

    def preview(self, settings: Settings) -> Window:
        self._window = self._window.with_settings(settings)  # which keeps what has been computed
        return self._window

    def start_of(self, epoch: int, settings: Settings) -> Position:
        # Each position has a window of its own, so that an epoch's plan goes with the epoch.
        return Position(epoch, replace(self.preview(settings), number=epoch))

    def windows(self, start: Position, settings: Settings) -> Iterator[Position]:
        yield start

    def save(self, position: Position) -> dict[str, Any]:
        return state.save(position)

    def load(self, saved: Mapping[str, Any], settings: Settings) -> Position:
        return state.restore(self.preview(settings), saved)

    def facts(self, start: Position) -> dict[str, Any]:
        assert start.window
        return {
            **start.window.problem.facts(),
            "the epoch": start.epoch,
            "the steps left in the epoch": start.window.steps - start.step,
            "the checksum of the plan": start.window.plan.checksum,
        }

    def estimate_steps(self, reached: Position, settings: Settings) -> tuple[int, int | None]:
        assert reached.window
        return reached.step, reached.window.steps


class StepSource(WholeSource):
    """The rows of one step. Later steps will bring other rows to the same model."""

    has_length = False

    def __init__(
        self,
        rows: Sequence[Any],
        format: Format,
        settings: Settings,
        groups: ArrayLike | str | None,
    ) -> None:
        if isinstance(rows, Mapping):
            raise TypeError(
                "rows is a mapping of columns, but must have an entry for each sample\n"
                "hint: pass [dict(zip(batch, values)) for values in zip(*batch.values())]"
            )
        if not len(rows):
            raise InputError("rows is empty", "skip a step without samples, on all ranks")
        if isinstance(groups, str):
            groups = read_column(rows, groups)
        window = window_of_rows(list(rows), format, settings, groups)
        super().__init__(window, some_rows_of(window))

    def checksums(self) -> dict[str, Any]:
        """Return what ranks must agree on. Unlike a dataset's, all the tokens are at hand."""
        samples = self.rows.dataset
        labels = (to_numpy(sample["labels"]) for sample in samples if "labels" in sample)
        return {
            "the number of rows": len(samples),
            "the checksum of tokens": _crc(sample["input_ids"] for sample in samples),
            "the checksum of labels": _crc(labels),
            **self._window.problem.facts(),
        }


def _crc(arrays: Iterable[NDArray[Any]]) -> int:
    """Return a checksum that is several times as quick as a cryptographic one."""
    crc = 0
    for array in arrays:
        crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return crc


def window_of_lengths(lengths: ArrayLike, groups: ArrayLike | None, settings: Settings) -> Window:
    """Return a window whose rows are left to the caller."""
    checked = as_lengths(lengths)
    return window_of(checked, group_numbers(groups, settings.group_size, len(checked)), settings)


def window_of_rows(
    stored: list[Any], format: Format, settings: Settings, groups: ArrayLike | None
) -> Window:
    """Read rows that are in memory, and return their window."""
    format, place = format.for_rows(stored), numbered(range(len(stored)))
    samples, stored_rows = samples_in(read_rows(stored, place, format), place, format)
    window = window_of(
        as_lengths([len(sample["input_ids"]) for sample in samples]),
        group_numbers(groups, settings.group_size, len(stored)),
        settings,
        SamplesInMemory(samples, format),
        stored_rows,
    )
    window = replace(window, examples=examples_in(enumerate(samples)))
    if not may_have_images(window.examples, format):
        return window
    images = np.array([image_extent(sample, format) for sample in samples], np.int32)
    return replace(window, problem=replace(window.problem, images=images))


def window_of(
    lengths: Ints,
    groups: Ints | None,
    settings: Settings,
    samples: PackedDataset | None = None,
    stored_rows: Ints | None = None,
) -> Window:
    """Return the window of some samples, comparing their tokens if prefixes are to be shared.

    Args:
        groups: The group of each row as the user stored it.
        stored_rows: The stored row of each sample, if a row may hold several samples.
    """
    problem = Problem(Spans(lengths), groups, settings)
    if stored_rows is not None:
        groups = None if groups is None else groups[stored_rows]
        problem = replace(problem, groups=groups, name_row=partial(_stored_row, stored_rows))
    if settings.is_one_step and not lengths.all():
        empty = problem.name_row(int(lengths.argmin()))
        raise InputError([empty, " has no tokens"], "leave out empty samples")
    if samples is None:
        return Window(problem)
    if settings.share_prefixes and settings.is_one_step:
        prefixes = Prefixes.of(inputs_by_token(samples.dataset, samples._format))
        problem = replace(problem, prefixes=prefixes)
    elif settings.share_prefixes and groups is not None:
        prefixes = Prefixes.find(groups, samples.__getitems__, samples._format)
        problem = replace(problem, prefixes=prefixes)
    return Window(problem, samples)


def _stored_row(stored_rows: Ints, sample: int) -> RowNumber:
    return RowNumber(int(stored_rows[sample]))


def spread(rows: int) -> list[int]:
    """Return the numbers of a few rows from all over a dataset."""
    return list(range(0, rows, max(rows // _SPREAD_ROWS, 1)))


def some_rows_of(window: Window) -> list[Row]:
    """Return a few rows from all over a window, among which every column occurs."""
    numbers = {*spread(len(window.problem)), *window.examples.values()}
    return window.rows.__getitems__(sorted(numbers))

"""Opens a user's dataset for a loader."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from lockstep._data import state
from lockstep._data.arguments import group_numbers
from lockstep._data.plans.plan import Job
from lockstep._data.rows.dataset import PackedDataset
from lockstep._data.rows.format import Format, format_for
from lockstep._data.rows.read import LOSS_MASKS, read_row
from lockstep._data.sources.survey import read_column, spread, survey, token_checksum
from lockstep._data.sources.unpacked import Unpacked
from lockstep._model.info import ModelInfo

_LABELS = {"labels", *LOSS_MASKS}


class Source:
    """A dataset with one sample a row, and what planning needs to know of it.

    Attributes:
        examples: For each column, a row that has it.
        has_labels: Whether rows choose the tokens to train on.
        some_rows: A few rows from all over, among which every column occurs.
        unpacked: What takes the stored rows apart, if any hold several samples.
    """

    def __init__(
        self,
        dataset: Any,
        models: list[ModelInfo],
        lengths: ArrayLike | str | None,
        groups: ArrayLike | str | None,
        group_size: int | None,
        ignored: frozenset[str],
    ) -> None:
        _check(dataset)
        stored = {number: dataset[number] for number in spread(len(dataset))}
        format = format_for(models, list(stored.values()), ignored)
        some = {number: read_row(row, f"row {number}", format) for number, row in stored.items()}
        self.has_labels = any(isinstance(r, Mapping) and _LABELS & set(r) for r in stored.values())
        if isinstance(lengths, str):
            lengths = read_column(dataset, lengths)
        if isinstance(groups, str):
            groups = read_column(dataset, groups)

        found = survey(dataset, some, format, lengths)
        self.token_checksum = token_checksum(dataset, some)
        self.groups = group_numbers(groups, group_size, len(dataset))
        self.unpacked = Unpacked(dataset, found, format) if found.starts else None
        if self.unpacked is not None:
            dataset, found = self.unpacked, self.unpacked.survey
            self.groups = None if self.groups is None else self.groups[self.unpacked.rows]
        self.lengths, self.examples = found.lengths, found.examples
        self.dataset = PackedDataset(dataset)
        self.dataset._format = format
        examples = (self.dataset[number] for number in sorted(set(found.examples.values())))
        self.some_rows = [*some.values(), *examples]

    @property
    def format(self) -> Format:
        return self.dataset._format

    def reformat(self, **changes: Any) -> None:
        self.dataset._format = replace(self.format, **changes)

    def adopt(self, saved: Mapping[str, Any], job: Job) -> Mapping[str, Any]:
        """Return a state in terms of these samples, unless it is of another dataset."""
        state.check_form(saved)
        if self.unpacked is not None and self.unpacked.is_of_stored_rows(saved):
            saved = self.unpacked.by_sample(saved)
        state.check_rows(job, saved)
        theirs = saved.get("token_checksum")
        if theirs and self.token_checksum and theirs != self.token_checksum:
            raise state.another_data_set("the rows have the same lengths, but other tokens")
        return saved

    @contextlib.contextmanager
    def naming_rows(self) -> Iterator[None]:
        """Have the planner's errors, which count samples, name the stored rows."""
        try:
            yield
        except ValueError as error:
            if self.unpacked is None:
                raise
            rows = self.unpacked.rows
            message = re.sub(r"^row (\d+)", lambda m: f"row {rows[int(m[1])]}", str(error))
            raise ValueError(message) from None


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

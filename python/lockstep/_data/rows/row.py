"""A row that has been read, and what can be done with its columns."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lockstep._data.arrays import is_sequence, to_numpy
from lockstep._data.plans.placement import Placement
from lockstep._data.rows.format import Format
from lockstep._errors import InputError

Row = dict[str, Any]

# Says where a row is, such as "row 7", given its index among the rows that are read together.
Place = Callable[[int], str]


class Rows(list[Row]):
    """The rows of a batch, which tell the collator how they were planned to be laid out."""

    def __init__(
        self, rows: Iterable[Row], format: Format, placement: Placement | None = None
    ) -> None:
        super().__init__(rows)
        self.format, self.placement = format, placement


def has(row: Row, name: str) -> bool:
    """Report whether a row has a column. A table fills in None or [] for the rows that do not."""
    value = row.get(name)
    return value is not None and not (is_sequence(value) and len(value) == 0)


def examples_in(rows: Iterable[tuple[int, Row]]) -> dict[str, int]:
    """Return, for each column of some numbered rows, the number of a row that has the column."""
    examples: dict[str, int] = {}
    for number, row in rows:
        for name in row:
            if name not in examples and has(row, name):
                examples[name] = number
    return examples


def is_per_token(row: Row, name: str, format: Format) -> bool:
    """Report whether a column has one value a token, and is not merely as long by chance."""
    value = row[name]
    if name == "seq_lengths" or (name == "labels" and not format.labels.by_token):
        return False
    if not (is_sequence(value) and len(value) == len(row["input_ids"])):
        return False
    return not format.takes(name) or (np.ndim(value) == 1 and not name.startswith("decoder_"))


def attachments(row: Row, format: Format) -> list[str]:
    """Return the model's inputs that belong to a row as a whole, such as its images."""
    inputs = (name for name in row if format.takes(name) and has(row, name))
    return [name for name in inputs if not is_per_token(row, name, format)]


def keep_tokens(row: Row, which: Any, format: Format) -> Row:
    """Index every column that has one value a token."""

    def kept(value: Any) -> Any:  # A tensor stays a tensor, since NumPy has no bfloat16.
        return (value if hasattr(value, "detach") else to_numpy(value))[which]

    return {k: kept(v) if is_per_token(row, k, format) else v for k, v in row.items()}


def piece_of(row: Row, start: int, stop: int, place: str, format: Format) -> Row:
    """Return some consecutive tokens of a row as a sample of their own."""
    whole = [name for name in attachments(row, format) if not name.startswith("decoder_")]
    if whole:
        raise InputError(
            f"{place} cannot be cut, since its {whole[0]} goes with all of its tokens",
            "raise max_tokens, or choose too_long='drop'",
            ["max_tokens", "too_long"],
        )
    piece = keep_tokens(row, slice(start, stop), format)
    if row.get("seq_lengths") is not None:
        piece["seq_lengths"] = np.diff(np.clip([0, *np.cumsum(row["seq_lengths"])], start, stop))
    if row.get("position_ids") is not None and start:
        positions = piece["position_ids"].copy()
        in_first_sample = np.logical_and.accumulate(np.diff(positions, prepend=-1) > 0)
        positions[in_first_sample] -= positions[0]
        piece["position_ids"] = positions
    return piece


def truncator(format: Format) -> Callable[[Row, int], Row]:
    """Return a function that keeps so many of a row's first tokens."""
    return lambda row, tokens: piece_of(row, 0, tokens, "a row", format)

"""Reads one row of a data set."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from lockstep._packing.arrays import Ints, to_numpy

IGNORE_INDEX = -100

# The columns that TRL marks the trained tokens with, where a data set has no labels.
LOSS_MASKS = ("completion_mask", "assistant_masks")


class Rows(list[dict[str, Any]]):
    """The rows of a batch, which tell the collator the alignment that they were planned with."""

    align: int


def read_row(row: Any, place: str) -> dict[str, Any]:
    """Return a row as a dict without padding, whose ``input_ids`` and ``labels`` are arrays."""
    columns = dict(row) if isinstance(row, Mapping) else {"input_ids": row}
    if "input_ids" not in columns:
        raise ValueError(
            f"{place} has no input_ids, only {', '.join(map(str, columns))}\n"
            "hint: tokenize the data set first; to have TRL do it, subclass both PackedTrainer "
            "and SFTTrainer"
        )
    if "seq_lengths" in columns:
        raise ValueError(
            f"{place} has seq_lengths, so it is already several samples packed together\n"
            "hint: pass the data set unpacked; in TRL, set packing=False"
        )

    tokens = _per_token(columns, "input_ids", place)
    if "labels" in columns:
        labels = _per_token(columns, "labels", place)
    else:
        labels = tokens
        for mask in columns.keys() & LOSS_MASKS:
            labels = np.where(_per_token(columns, mask, place), labels, IGNORE_INDEX)
    columns.update(input_ids=tokens, labels=labels)

    if "attention_mask" in columns:
        attended = _per_token(columns, "attention_mask", place)
        if not attended.all():
            return keep_tokens(columns, attended != 0)
    return columns


def keep_tokens(row: dict[str, Any], which: Any) -> dict[str, Any]:
    """Index every column that has one value a token."""
    length = len(row["input_ids"])

    def per_token(value: Any) -> bool:
        sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        return sequence and len(value) == length

    def kept(value: Any) -> Any:  # a tensor stays one, since NumPy has no bfloat16
        return (value if hasattr(value, "detach") else to_numpy(value))[which]

    return {k: kept(v) if per_token(v) else v for k, v in row.items()}


def _per_token(columns: dict[str, Any], name: str, place: str) -> Ints:
    value = columns[name]
    try:
        array = to_numpy(value)
    except ValueError:  # ragged
        array = np.array(None)
    is_mask = name not in ("input_ids", "labels")
    if array.ndim != 1 or (array.size and array.dtype.kind not in ("biuf" if is_mask else "iu")):
        raise ValueError(
            f"{place}: {name} is {value!r:.60}, not a flat sequence of integers\n"
            "hint: a row is one tokenized sample, with one value a token and no batch dimension"
        )
    tokens: Sized = columns["input_ids"]
    if len(array) != len(tokens):
        raise ValueError(
            f"{place} has {len(tokens):,} input_ids but {len(array):,} values in {name}\n"
            f"hint: {name} needs one value a token, unshifted"
        )
    return array.astype(np.int64, copy=False)

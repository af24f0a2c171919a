"""Checks the planner's arguments, and words its messages with their Python names."""

import operator
import re
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lockstep._packing.arrays import Ints, as_groups

RENAMED = {"ranks": "num_replicas", "accum": "gradient_accumulation_steps"}
_CHOICE = r"\b(?:error|truncate|drop|split|quadratic|linear)\b"


def as_integer(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer") from None
    if number < 0:
        raise ValueError(f"{name} is {number}, but must not be negative")
    return number


def group_numbers(groups: ArrayLike | None, group_size: int | None, rows: int) -> Ints | None:
    """Give each row a group number, which still holds when only some rows are replanned."""
    if group_size is None:
        return None if groups is None else as_groups(groups, rows)
    if groups is not None:
        raise ValueError("pass only one of groups and group_size")
    if as_integer("group_size", group_size) < 1 or rows % group_size:
        raise ValueError(
            f"{rows:,} rows do not divide into groups of {group_size}\n"
            "hint: correct group_size, or name each row's group with groups"
        )
    return np.arange(rows, dtype=np.int32) // int(group_size)


def in_python_terms(message: str, rows: Ints | None = None) -> str:
    """Reword a message of the binary's with argument names and the data set's row numbers."""

    def row(match: re.Match[str]) -> str:
        number = int(match[1].replace(",", ""))
        return f"row {number if rows is None else rows[number]}"

    def quoted(match: re.Match[str]) -> str:
        return f"--{match[1]}=" + re.sub(_CHOICE, r"'\g<0>'", match[2])

    def argument(match: re.Match[str]) -> str:
        return RENAMED.get(match[1], match[1].replace("-", "_"))

    message = re.sub(r"(?:lengths|groups)\.npy: |\nhint: see '.* --help'", "", message)
    message = re.sub(r"\brow (\d+(?:,\d{3})*)", row, message)
    message = re.sub(rf"--([a-z-]+) ({_CHOICE}(?:(?:, | or ){_CHOICE})*)", quoted, message)
    return re.sub(r"--([a-z-]+)", argument, message)

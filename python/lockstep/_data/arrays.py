"""Turns what users pass as lengths and groups into the arrays that the planner reads."""

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]

MAX_LENGTH = 2**31 - 1


def to_numpy(values: Any) -> NDArray[Any]:
    """Like ``np.asarray``, but also for a tensor on any device. NumPy has no bfloat16."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    return np.asarray(values)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def as_lengths(values: Any) -> Ints:
    """Return a checked int32 copy of ``values``."""
    hint = "hint: pass one token count for each row, such as [len(ids) for ids in input_ids]"
    try:
        lengths = to_numpy(values)
    except ValueError:
        raise ValueError(f"lengths holds sequences, not numbers\n{hint}") from None
    if lengths.ndim != 1:
        found = f"has shape {lengths.shape}" if lengths.ndim else f"is a {type(values).__name__}"
        raise ValueError(f"lengths {found}, but must be a flat sequence\n{hint}")
    if lengths.size == 0:
        raise ValueError(f"lengths is empty\n{hint}")
    if lengths.dtype == object and all(isinstance(n, int | np.integer) for n in lengths):
        lengths = lengths.astype(np.int64)
    if lengths.dtype.kind not in "iu":
        raise ValueError(f"lengths holds {lengths.dtype} values, not integers\n{hint}")
    for row in (int(lengths.argmin()), int(lengths.argmax())):
        if not 0 <= int(lengths[row]) <= MAX_LENGTH:
            raise ValueError(
                f"row {row}: length {lengths[row]} is not between 0 and {MAX_LENGTH:,}\n{hint}"
            )
    return lengths.astype(np.int32, order="C")


def as_groups(values: Any, rows: int) -> Ints:
    """Number the distinct keys in ``values``, which are integers or strings."""
    hint = "hint: pass one integer or string for each row, equal within a group"
    keys = to_numpy(values)
    if keys.shape != (rows,):
        raise ValueError(f"groups has shape {keys.shape}, but there are {rows:,} rows\n{hint}")
    if keys.dtype.kind not in "iuSUT" and not all(isinstance(key, str) for key in keys):
        raise ValueError(f"groups holds missing keys, or keys of type {keys.dtype}\n{hint}")
    return np.unique(keys, return_inverse=True)[1].astype(np.int32)


def group_numbers(groups: Any, group_size: int | None, rows: int) -> Ints | None:
    """Give each row the number of its group, which still holds when only some rows are planned."""
    if group_size is None:
        return None if groups is None else as_groups(groups, rows)
    if rows % group_size:
        raise ValueError(
            f"{rows:,} rows do not divide into groups of {group_size}\n"
            "hint: correct group_size, or name each row's group with groups"
        )
    return np.arange(rows, dtype=np.int32) // group_size


def checksum(*arrays: NDArray[Any]) -> str:
    """Return 16 hex digits that stand for the contents of contiguous arrays."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.size.to_bytes(8, "little"))
        digest.update(array.data)
    return digest.hexdigest()[:16]

"""Reads lengths and columns from a whole data set: through Arrow where it can, else by row."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._packing.arrays import Ints, checksum, to_numpy
from lockstep._packing.rows import read_row

_PROBES = 32


def read_lengths(dataset: Any) -> Ints:
    """Return each row's token count, without padding."""
    if not _is_arrow(dataset):
        return np.fromiter(map(len, _tokens(dataset, range(len(dataset)))), np.int64, len(dataset))

    columns = read_row(dataset[0], "row 0")  # fails on text, or on rows that are already packed
    if "attention_mask" in columns:
        name, count = "attention_mask", _attended
    else:
        name, count = "input_ids", _list_lengths
    lengths = _in_order(dataset, np.concatenate([count(c) for c in dataset.data[name].chunks]))
    if lengths.min() < 0:
        raise ValueError(f"row {lengths.argmin()}: {name} is null\nhint: filter out such rows")
    return lengths


def read_column(dataset: Any, name: str) -> NDArray[Any]:
    """Return a column that has one value a row."""
    if _is_arrow(dataset):
        names = dataset.column_names
        if name in names:
            return _in_order(dataset, dataset.data[name].to_numpy())
    else:
        first = dataset[0]
        names = list(first) if isinstance(first, Mapping) else []
        if name in names:
            return np.array([to_numpy(dataset[i][name]).tolist() for i in range(len(dataset))])
    raise ValueError(f"the data set has no column {name!r}, only {names}")


def token_checksum(dataset: Any) -> str | None:
    """Tell data sets of equal lengths apart by the tokens of a few rows.

    Returns None for one that computes its rows, since it may draw them at random.
    """
    if not (_is_arrow(dataset) or isinstance(dataset, list | tuple) or hasattr(dataset, "ndim")):
        return None
    probes = range(0, len(dataset), max(len(dataset) // _PROBES, 1))
    return checksum(*map(np.ascontiguousarray, _tokens(dataset, probes)))


def _tokens(dataset: Any, numbers: range) -> Iterator[Ints]:
    return (read_row(dataset[i], f"row {i}")["input_ids"] for i in numbers)


def _is_arrow(dataset: Any) -> bool:
    """Report whether this is a Hugging Face Dataset that serves its rows as they are stored."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)  # without importing it
    return kind is not None and isinstance(dataset, kind) and dataset.format["type"] != "custom"


def _in_order(dataset: Any, stored: NDArray[Any]) -> NDArray[Any]:
    """Apply select, filter and shuffle, which leave the table alone and keep a list of indices.

    The public way to follow them, the "arrow" format, slices the table row by row in Python.
    """
    return stored if dataset._indices is None else stored[dataset._indices.column(0).to_numpy()]


def _list_lengths(chunk: Any) -> Ints:
    """Return the length of each list in an Arrow array, or -1 for null, from offsets alone."""
    import pyarrow.compute as pc

    return np.asarray(pc.list_value_length(chunk).fill_null(-1))


def _attended(chunk: Any) -> Ints:
    """Count the set values in each of an Arrow array's masks, or -1 for null."""
    lengths = _list_lengths(chunk)
    values = chunk.flatten().to_numpy(zero_copy_only=False)
    if values.all():
        return lengths
    counts, filled = lengths.copy(), lengths > 0
    starts = np.cumsum(lengths[filled]) - lengths[filled]
    counts[filled] = np.add.reduceat(values != 0, starts, dtype=counts.dtype)
    return counts

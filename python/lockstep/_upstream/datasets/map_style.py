"""Private names of a map-style ``datasets.Dataset``."""

from typing import Any

from numpy.typing import NDArray

from lockstep._upstream import require


def fingerprint_of(dataset: Any) -> str:
    """Return the hash that datasets keeps of a dataset's origin and transforms."""
    require(dataset, "_fingerprint")
    return str(dataset._fingerprint)


def stored_rows(dataset: Any, indices: list[int]) -> dict[str, list[Any]]:
    """Return some rows by column, as they are stored.

    Indexing the dataset would decode images and run the user's transform.
    """
    from datasets.formatting import query_table  # datasets is an optional dependency

    require(dataset, "_data", "_indices")
    table = query_table(dataset._data, indices, dataset._indices)
    return dict(table.to_pydict())


def row_order(dataset: Any) -> NDArray[Any] | None:
    """Return the row of the Arrow table for each row of a dataset, or None if they are the same.

    ``select``, ``filter`` and ``shuffle`` leave the table alone and keep such a list. The public
    way to follow the list, the "arrow" format, slices the table row by row in Python.
    """
    require(dataset, "_indices")
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()

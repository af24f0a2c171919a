"""Private names of a map-style ``datasets.Dataset``."""

from typing import Any

import datasets

from lockstep._upstream import require


def fingerprint_of(dataset: Any) -> str:
    """Return the hash that datasets keeps of a dataset's origin and transforms."""
    require(dataset, "_fingerprint")
    return str(dataset._fingerprint)


def stored_rows(dataset: Any, indices: list[int]) -> dict[str, list[Any]]:
    """Return some rows by column, as they are stored.

    Indexing the dataset would decode images and run the user's transform.
    """
    require(dataset, "_data", "_indices")
    table = datasets.formatting.query_table(dataset._data, indices, dataset._indices)
    return dict(table.to_pydict())

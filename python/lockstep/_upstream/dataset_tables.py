"""The private name of a Hugging Face ``Dataset``'s row order. Tested with datasets 5."""

from typing import Any

from numpy.typing import NDArray

from lockstep._upstream import require


def row_order(dataset: Any) -> NDArray[Any] | None:
    """Return the row of the Arrow table for each row of a dataset, or None if they are the same.

    ``select``, ``filter`` and ``shuffle`` leave the table alone and keep such a list. The public
    way to follow the list, the "arrow" format, slices the table row by row in Python.
    """
    require(dataset, "_indices")
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()

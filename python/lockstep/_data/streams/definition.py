"""Describes the steps of a Hugging Face stream, so that ranks can compare their streams.

The description is not saved with the state, since a mixture's weights may change on resuming.
"""

import pickle
import re
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset

from lockstep._data.streams.identity import short_hash

# These attributes of a step are compared elsewhere, or cannot change which rows there are.
_IGNORED_ATTRIBUTES = {
    *("ex_iterable", "ex_iterables", "kwargs", "fn_kwargs", "generator", "formatting"),
    *("token_per_repo_id", "decoding_pool", "max_num_running_async_map_functions_in_parallel"),
}
# The same holds for these arguments of ``load_dataset``. Each node may have its own directory.
_IGNORED_OPTIONS = {"data_dir", "data_files", "features", "generator", "gen_kwargs"}
_COLUMN_SETS = {"remove_columns", "column_names", "columns"}


def builder_of(node: Any) -> Any:
    """Return the ``DatasetBuilder`` that a step reads its rows from, or None."""
    read = getattr(node, "generate_tables_fn", None) or getattr(node, "generate_examples_fn", None)
    return getattr(read, "__self__", None)


def options_of(node: Any) -> dict[str, Any]:
    """Return the arguments of ``load_dataset`` that a step reads its files with."""
    options = getattr(getattr(builder_of(node), "config", None), "__dict__", {})
    return {name: value for name, value in options.items() if name not in _IGNORED_OPTIONS}


def describe_step(node: Any) -> dict[str, str]:
    """Return a hash of each setting of a step, by a name that an error can show."""
    step = type(node).__name__.removesuffix("ExamplesIterable").lower() or "source"
    settings = {
        f"{step}'s {name}": (name, value)
        for name, value in vars(node).items()
        if not (name.startswith("_") or name in _IGNORED_ATTRIBUTES)
    }
    settings |= {f"load_dataset's {name}": (name, v) for name, v in options_of(node).items()}
    return {
        label: short_hash(_canonical(set(v) if name in _COLUMN_SETS and type(v) is list else v))
        for label, (name, v) in settings.items()
        if not callable(v)
    }


def _canonical(value: Any) -> Any:
    """Return plain data that is equal in any process for equal values."""
    match value:
        case np.ndarray() | np.generic():
            return _canonical(value.tolist())
        case pa.Array() | pa.ChunkedArray():
            return _canonical(value.to_pylist())
        case pyarrow.dataset.Expression():
            return pickle.dumps(value)  # its text leaves out the middle of a long list
        case Mapping():
            return _canonical(value.items())
        case Set():
            return sorted(map(_canonical, value), key=repr)
        case (column, str("in" | "not in") as test, list() | tuple() as members):  # in ``filters``
            return [column, test, sorted(map(_canonical, members), key=repr)]
        case list() | tuple():
            return [_canonical(item) for item in value]
        case str() | bytes() | int() | float():
            return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))

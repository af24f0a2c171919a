"""Describes how a Hugging Face stream was built, so that ranks can compare their streams.

The description is not saved with the state, because a mixture's weights may change on resuming.
"""

import pickle
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import datasets
import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import pyarrow as pa
import pyarrow.dataset

from lockstep._data.streams.huggingface.identities import origin_of, sample_indices
from lockstep._data.streams.identity import short_hash
from lockstep._data.streams.shards import Definition
from lockstep._data.streams.usercode import UserCode
from lockstep._upstream.datasets.map_style import fingerprint_of
from lockstep._upstream.datasets.steps import Read, Step, describe

# The order of the columns in these settings does not matter.
_COLUMN_SETS = {"remove_columns", "column_names", "columns"}


def user_code(steps: Iterable[Step], with_readers: bool = False) -> UserCode:
    """Return the user's functions in some steps.

    Args:
        steps: The steps.
        with_readers: Whether to add the functions that files are read with. Those are the methods
            of the user's own builders, and options such as the ``skiprows`` of CSV files.
    """
    steps = list(steps)
    functions = [function for step in steps for function in step.functions]
    for step in steps:
        if with_readers and isinstance(step, Read):
            readers = [*step.options.values(), step.own_reader]
            functions += [(reader, {}) for reader in readers if callable(reader)]
    return UserCode(functions, _summarize_dataset)


def _summarize_dataset(value: Any) -> Any:
    """Return what decides the rows of a dataset that a function refers to, or None for any other
    kind of value."""
    if isinstance(value, datasets.Dataset):
        return fingerprint_of(value)
    if isinstance(value, pa.Table | pd.DataFrame):
        return len(value), str(value.take(sample_indices(len(value))) if len(value) else "")
    if not isinstance(value, datasets.IterableDataset):
        return None
    description = describe(value)
    steps = list(description.last_step.walk())
    shards = [step.shard_arguments for step in steps if isinstance(step, Read)]
    return repr(description.split), shards, repr(describe_steps(steps)), user_code(steps).functions


def describe_steps(steps: Iterable[Step]) -> Definition:
    """Return the kind of each step, and a hash of each of its settings."""
    return [(f"{step.name} of {len(step.inputs)}", _hash_settings(step)) for step in steps]


def _hash_settings(step: Step) -> dict[str, str]:
    """Return a hash of each setting of a step, by a label that an error can show."""
    owners = {step.name: step.settings}
    if isinstance(step, Read):
        owners["load_dataset"] = step.options
    hashes = {}
    for owner, settings in owners.items():
        for name, value in settings.items():
            if not callable(value):  # functions are compared as user code
                is_set = name in _COLUMN_SETS and type(value) is list
                hashes[f"{owner}'s {name}"] = short_hash(
                    _canonical(set(value) if is_set else value)
                )
    if isinstance(step, Read) and step.builder_arguments is not None:
        hashes["the builder's gen_kwargs"] = origin_of(step.builder_arguments)
    return hashes


def _canonical(value: Any) -> Any:
    """Return plain data that is the same in every process for equal values."""
    match value:
        case np.ndarray() | np.generic():
            return _canonical(value.tolist())
        case pa.Array() | pa.ChunkedArray():
            return _canonical(value.to_pylist())
        case pyarrow.dataset.Expression():
            return pickle.dumps(value)  # an expression's text leaves out the middle of a long list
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

"""Turns Arrow tables into rows whose tokens are NumPy arrays.

Making a Python list of each row's tokens would take most of the time that reading takes. So if no
function of the user's sees the rows, their columns are chosen and their order is found separately,
and the tokens are never handed to datasets.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lockstep._upstream.datasets import steps
from lockstep._upstream.datasets.execution import Chain
from lockstep._upstream.datasets.steps import Step


def only_rearranges(step: Step) -> bool:
    """Report whether ``final_columns`` and ``shuffled_order`` can stand in for a blockwise step."""
    if isinstance(step, steps.Map):
        # Without a cast before the map, datasets would read the earlier shuffles row by row.
        return step.column_changes is not None and isinstance(step.inputs[0], steps.Cast)
    if isinstance(step, steps.Shuffle):
        return steps.SHUFFLES_KEEP_THEIR_SEEDS
    return not (isinstance(step, steps.Cast) and step.has_format)


def final_columns(table: pa.Table, all_steps: Sequence[Step], features: Any) -> pa.Table | None:
    """Remove and rename a table's columns as the steps would.

    Returns:
        The table, or None if datasets has to run the steps, because a column is missing or must
        be cast.
    """
    for step in all_steps:
        names = table.column_names
        if isinstance(step, steps.Cast) and step.features and not _has(table, step.features):
            return None
        if isinstance(step, steps.SelectColumns):
            if not set(step.columns) <= set(names):
                return None
            table = table.select(step.columns)
        if isinstance(step, steps.Map) and (changes := step.column_changes):
            if not changes.keys() <= set(names) or set(changes.values()) & set(names):
                return None
            kept = [name for name in names if changes.get(name, name) is not None]
            table = table.select(kept).rename_columns([changes.get(name, name) for name in kept])
    return table.select(list(features)) if _has(table, features) else None


def _has(table: pa.Table, features: Any) -> bool:
    """Report whether a table has just the columns and the types of some features."""
    stored = {field.name: field.type for field in table.schema}
    return stored == {field.name: field.type for field in features.type}


def shuffled_order(
    count: int, all_steps: Sequence[Step], salt: Sequence[int], as_tables: bool
) -> list[int]:
    """Return the order in which the steps would yield the rows of a block.

    The shuffles are run on the rows' indices. A shuffle's order depends on whether it reads single
    rows or tables, and on the size of those tables, so each shuffle reads as it would in datasets.

    Args:
        count: The number of rows in the block.
        all_steps: The steps, of which only the shuffles change the order.
        salt: Seeds the shuffles, together with their own seeds.
        as_tables: Whether the first step reads tables.
    """
    chain = Chain.of_tables([pa.table({"index": np.arange(count)})])
    chain = chain if as_tables else _row_by_row(chain)
    rebatch: list[Step] = []  # only the last one before a shuffle has any effect
    for step in all_steps:
        if isinstance(step, steps.Rebatch):
            rebatch = [step]
        elif isinstance(step, steps.Map):
            chain = _row_by_row(chain)
        elif isinstance(step, steps.Shuffle):
            chain, rebatch = chain.then([*rebatch, step], salt), []
    return _indices(chain)


def _indices(chain: Chain) -> list[int]:
    if chain.has_tables:
        return [index for table in chain.tables() for index in table["index"].to_numpy().tolist()]
    return [row["index"] for row in chain.rows()]


def _row_by_row(chain: Chain) -> Chain:
    return Chain.of_rows(lambda: ({"index": index} for index in _indices(chain)))


def to_rows(table: pa.Table, array_columns: Collection[str]) -> list[dict[str, Any]]:
    """Return a table's rows. In ``array_columns``, lists of integers become views of one array."""
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in array_columns:
            values = [value for chunk in column.chunks for value in _as_arrays(chunk)]
        else:
            values = column.to_pylist()
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def _as_arrays(column: pa.Array) -> list[Any]:
    """Return a column's values. A column with nulls stays as lists, for the checks to refuse."""
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if not (is_list and pa.types.is_integer(column.type.value_type)) or column.null_count:
        return list(column.to_pylist())
    flat, offsets = column.flatten(), column.offsets.to_numpy()
    if flat.null_count:
        return list(column.to_pylist())
    values = flat.to_numpy().astype(np.int64)
    return [values[a:b] for a, b in itertools.pairwise((offsets - offsets[0]).tolist())]

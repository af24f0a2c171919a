"""Runs parts of a stream with datasets' own code.

A node keeps its position in itself, and is shared with every other stream that the user has derived
from the same stream. So only copies of nodes are run. ``steps.describe`` has already checked that
each private attribute which is assigned here exists.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import datasets.iterable_dataset as hf
import numpy as np
import pyarrow as pa

from lockstep._upstream.datasets.steps import (
    Description,
    InterleaveShards,
    Map,
    Read,
    Shuffle,
    Step,
    input_attributes,
)


def read_shard(step: Read, shard: int) -> Iterator[Any]:
    """Yield one shard's Arrow tables if the step has tables, and otherwise its rows.

    datasets' own ``shard_data_sources`` takes time in proportion to the number of all shards.
    """
    node = copy.copy(step.node)
    node.kwargs = node.kwargs | {name: [v[shard]] for name, v in step.shard_arguments.items()}
    node._state_dict = None
    return (item for _, item in (node.iter_arrow() if step.has_tables else node))


def stream_up_to(step: Step) -> Any:
    """Return a new ``IterableDataset`` of a step's rows, without features or a format."""
    return hf.IterableDataset(_copy_tree(step.node))


def copy_stream(description: Description, keep_split: bool) -> Any:
    """Return a copy of a whole stream in its first epoch, with or without its split by node."""
    dataset = description.dataset
    return hf.IterableDataset(
        _copy_tree(description.last_step.node),
        info=dataset.info,
        formatting=dataset._formatting,
        distributed=dataset._distributed if keep_split else None,
        token_per_repo_id=dataset._token_per_repo_id,
    )


def _copy_tree(node: Any) -> Any:
    copied = copy.copy(node)
    for name, value in input_attributes(node):
        is_list = isinstance(value, list | tuple)
        setattr(copied, name, list(map(_copy_tree, value)) if is_list else _copy_tree(value))
    return copied


class Chain:
    """Some rows, and the steps that are to be applied to them when they are iterated."""

    def __init__(self, node: Any) -> None:
        self._node = node

    @classmethod
    def of_tables(cls, tables: Sequence[Any]) -> "Chain":
        return cls(hf.ArrowExamplesIterable(lambda: enumerate(tables), {}))

    @classmethod
    def of_rows(cls, rows: Callable[[], Iterable[Any]]) -> "Chain":
        return cls(hf.ExamplesIterable(lambda: enumerate(rows()), {}))

    @property
    def has_tables(self) -> bool:
        """Whether the last step can yield Arrow tables."""
        return bool(self._node.iter_arrow)

    def then(self, steps: Iterable[Step], salt: Sequence[int]) -> "Chain":
        """Return the chain with more steps. Each shuffle is seeded by its own seed and the salt."""
        last = self._node
        for step in steps:
            if isinstance(step, InterleaveShards):  # all the rows come from one shard
                continue
            node = copy.copy(step.node)
            node.ex_iterable, node._state_dict = last, None
            if isinstance(step, Map):
                node._owned_loops_and_tasks = []  # an async function's event loops
            if isinstance(step, Shuffle):
                node.generator = np.random.default_rng([*step.seeds, *salt])
            last = node
        return Chain(last)

    def rows(self) -> Iterator[Any]:
        """Yield the rows of the last step."""
        return (row for _, row in self._node)

    def tables(self) -> Iterator[pa.Table]:
        """Yield the tables of the last step."""
        return (table for _, table in self._node.iter_arrow())

    def final_rows(self, description: Description) -> Iterator[Any]:
        """Yield the rows with the features and in the format of the user's stream."""
        yield from self._as_stream(description)

    def final_tables(self, description: Description, rows: int) -> Iterator[pa.Table]:
        """Yield tables of so many rows, with the features of the user's stream."""
        node = self._as_stream(description)._prepare_ex_iterable_for_iteration(batch_size=rows)
        return (table for _, table in node.iter_arrow())

    def _as_stream(self, description: Description) -> Any:
        # The constructor is not called, because it would map shared memory for every block.
        stream: Any = object.__new__(type(description.dataset))
        own = {"_ex_iterable": self._node, "_distributed": None, "_epoch": 0}
        vars(stream).update(vars(description.dataset), **own)
        return stream

"""Turns the user's dataset into a ``Stream``."""

import sys
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from lockstep._data.streams.identity import Identity
from lockstep._data.streams.row_store import RowStore
from lockstep._data.streams.shards import Component, Functions, Shard, Stream

# A block of a PyTorch stream costs nothing to set up, and a small block keeps the read-ahead short.
_PYTORCH_BLOCK_ROWS = 64


def open_stream(dataset: Any, ranks: int, alone: bool) -> Stream:
    """Describe a Hugging Face or PyTorch ``IterableDataset``.

    Args:
        dataset: The user's stream.
        ranks: If ``split_dataset_by_node`` divided the stream among so many ranks, that is undone.
        alone: Whether there are other ranks which this rank cannot reach.
    """
    if _is_huggingface(dataset):
        from lockstep._data.streams.huggingface import take_apart

        return take_apart(dataset, ranks, alone)
    name = type(dataset).__name__
    store, identity = _PyTorchStore(dataset), Identity(name, name)
    shard = Shard(name, store, Functions(), _PYTORCH_BLOCK_ROWS, identity)
    return Stream([Component([shard])], pytorch_dataset=dataset)


def _is_huggingface(dataset: Any) -> bool:
    """Report whether datasets' own code yields a stream's rows, without importing datasets."""
    if (datasets := sys.modules.get("datasets")) is None:
        return False
    kind = getattr(datasets, "IterableDataset", None)  # the user's own module may have this name
    return (
        kind is not None and isinstance(dataset, kind) and type(dataset).__iter__ is kind.__iter__
    )


class _PyTorchStore(RowStore):
    """Reads a PyTorch stream, using ``set_epoch`` and ``state_dict`` if the stream has them."""

    def __init__(self, dataset: Any) -> None:
        can_seek = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        super().__init__(type(dataset).__name__, can_seek)
        self._dataset = dataset
        self._first_state = deepcopy(dataset.state_dict()) if can_seek else None

    def _open(self, state: Any, epoch: int) -> tuple[Any, Iterator[Any]]:
        dataset, has_epochs = self._dataset, hasattr(self._dataset, "set_epoch")
        if has_epochs:
            dataset.set_epoch(epoch)
        if self._can_seek:
            dataset.load_state_dict(deepcopy(self._first_state) if state is None else state)
            if has_epochs and state is None:  # the first state may hold another epoch
                dataset.set_epoch(epoch)
        return dataset, iter(dataset)

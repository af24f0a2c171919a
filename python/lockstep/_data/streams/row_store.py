"""Reads blocks from a shard that yields its rows one by one."""

import array
import contextlib
import itertools
import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from lockstep._data.streams.shards import Block, BlockStart

# A state with more characters than this probably holds rows, and not just a position.
_MAX_STATE_LENGTH = 2**16

_SCALARS = int, float, str, np.generic
_OTHER_BUFFERS = list, deque, bytearray, array.array


class ReadError(Exception):
    """A store failed within a block. The error's ``__cause__`` says how.

    Attributes:
        rows: How many rows of the block were read before the failure.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows


class RowStore(ABC):
    """A store that seeks with ``load_state_dict`` if it can, and otherwise replays its rows."""

    def __init__(self, name: str, can_seek: bool) -> None:
        self._name, self._can_seek = name, can_seek

    @abstractmethod
    def _open(self, state: Any, epoch: int) -> tuple[Any, Iterator[Any]]:
        """Start reading at a state, or at the beginning if the state is None.

        Returns:
            The object whose ``state_dict`` gives the position, and the rows.
        """

    def blocks(
        self, size: int, start: BlockStart, epoch: int
    ) -> Iterator[tuple[Block, str | None]]:
        state = start.state if self._can_seek else None
        dataset, rows = self._open(state and json.loads(state), epoch)
        if state is None and (count := start.stored_rows):
            replay(itertools.islice(rows, count), self._name, count, "row")
        while block := _take(rows, size):
            yield block, state
            state = state_as_json(dataset.state_dict()) if self._can_seek else None


def replay(items: Iterable[Any], name: str, total: int | None, unit: str) -> None:
    """Read and discard some items, with a progress bar."""
    deque(tqdm(items, f"lockstep: replaying {name}", total, unit=unit), maxlen=0)


def copy_row(value: Any) -> Any:
    """Copy a row's containers, because a stream may refill the same containers for its next row."""
    kind = type(value)
    if kind is list or kind is tuple:
        is_flat = not value or isinstance(value[0], _SCALARS)
        return value[:] if is_flat else kind(map(copy_row, value))
    if kind is dict or isinstance(value, Mapping):
        return {name: copy_row(column) for name, column in value.items()}
    if isinstance(value, np.ndarray):
        return np.array(value)
    if isinstance(value, Tensor):
        return value.clone()
    return copy(value) if isinstance(value, _OTHER_BUFFERS) else value


def state_as_json(state: Any) -> str | None:
    """Return a dataset's state as JSON, or None if it is too long or JSON would change it."""
    with contextlib.suppress(TypeError):
        if len(text := json.dumps(state)) <= _MAX_STATE_LENGTH and json.loads(text) == state:
            return text
    return None


def _take(rows: Iterable[Any], count: int) -> list[Any]:
    taken: list[Any] = []
    try:
        taken.extend(map(copy_row, itertools.islice(rows, count)))
    except Exception as error:
        raise ReadError(len(taken)) from error
    return taken

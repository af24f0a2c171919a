"""What a stream consists of, whichever library made it."""

import array
import contextlib
import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from lockstep._data.streams.identity import Identity
from lockstep._data.streams.usercode import UserCode

NO_ROW: Any = object()  # stands for draws that gave none

_LONGEST_STATE = 2**16  # in characters. A longer one holds rows rather than a position.
_PYTORCH_BLOCK = 64
_SCALARS = int, float, str, np.generic
_OTHER_BUFFERS = list, deque, bytearray, array.array

Block = Sequence[Any]
Definition = Sequence[tuple[str, dict[str, str]]]
Ending = Literal["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]


class Mark(NamedTuple):
    """The start of a block.

    Attributes:
        stored: The shard's stored rows before it.
        rows: The rows that the user's functions made of those.
        draws: The draws that they were.
        state: What ``state_dict`` gave there, in JSON, if the shard can seek by it.
    """

    stored: int = 0
    rows: int = 0
    draws: int = 0
    state: str | None = None


class Store(Protocol):
    def blocks(self, size: int, start: Mark, epoch: int) -> Iterator[tuple[Block, str | None]]:
        """Yield each block from ``start`` on, with the state before it."""


class Functions:
    """What the user does to stored rows. By default, nothing."""

    @property
    def shuffles(self) -> bool:
        """Whether ``salt`` makes a difference."""
        return False

    def apply(self, block: Block, salt: Sequence[int]) -> Iterator[tuple[Any, float]]:
        """Yield each row with the block's draws up to it. ``salt`` varies any shuffling."""
        return zip(block, itertools.count(1))


@dataclass(frozen=True)
class Shard:
    name: str
    store: Store
    functions: Functions
    block_size: int
    identity: Identity

    @property
    def base_name(self) -> str:
        """The name without the file's directory, which is all that version 1 of the state knew."""
        return re.sub(r"\(.*/", "(", self.name)


@dataclass(frozen=True)
class Source:
    """Some shards that a mixture draws from.

    Attributes:
        weight: Its share of the draws. With 0 it is not read, but keeps its place in the state.
        repeats: How often they are read, or None for no end.
        shuffled_shards: How many of them the user's shuffle takes from at once, if there is one.
        code: The user's functions that its rows go through.
    """

    shards: list[Shard]
    weight: float = 1
    repeats: int | None = 1
    shuffled_shards: int = 0
    code: UserCode = field(default_factory=UserCode)


@dataclass(frozen=True)
class Stream:
    """A mixture of sources.

    Attributes:
        seeds: Those of the user's shuffles and mixtures, on which the rows of a shard depend.
        pytorch: The dataset, if it is opaque. It may then divide itself among workers.
        share: The rank and the world size of a ``split_dataset_by_node`` that was not undone.
        code: All of the user's functions.
        selectors: Those functions, and any that a source reads its files with.
        definition: For each step, its kind and a hash of each of its settings.
    """

    sources: list[Source]
    ending: Ending = "first_exhausted"
    repeats: int | None = 1
    seeds: tuple[int, ...] = ()
    pytorch: Any = None
    share: tuple[int, int] | None = None
    code: UserCode = field(default_factory=UserCode)
    selectors: UserCode = field(default_factory=UserCode)
    definition: Definition = ()

    @classmethod
    def of_pytorch(cls, dataset: Any) -> "Stream":
        name = type(dataset).__name__
        shard = Shard(name, _PyTorch(dataset), Functions(), _PYTORCH_BLOCK, Identity(name, name))
        return cls([Source([shard])], pytorch=dataset)


class ReadError(Exception):
    """A store failed after so many good rows of a block. The cause says how."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class Iterated:
    """A store that yields rows one by one. It seeks by ``load_state_dict``, or else by replay."""

    def __init__(self, name: str, can_seek: bool) -> None:
        self._name, self._can_seek = name, can_seek

    def _open(self, state: Any, epoch: int) -> tuple[Any, Iterator[Any]]:
        """Return what has the state, and its rows from ``state`` on, or from the start."""
        raise NotImplementedError

    def blocks(self, size: int, start: Mark, epoch: int) -> Iterator[tuple[Block, str | None]]:
        state = start.state if self._can_seek else None
        dataset, rows = self._open(state and json.loads(state), epoch)
        if state is None and start.stored:
            replay(itertools.islice(rows, start.stored), self._name, start.stored, "row")
        while block := _take(rows, size):
            yield block, state
            state = state_as_json(dataset.state_dict()) if self._can_seek else None


class _PyTorch(Iterated):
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
            if has_epochs and state is None:  # the first state may hold another
                dataset.set_epoch(epoch)
        return dataset, iter(dataset)


def replay(items: Iterable[Any], name: str, total: int | None, unit: str) -> None:
    """Read past some items, with a progress bar."""
    deque(tqdm(items, f"lockstep: replaying {name}", total, unit=unit), maxlen=0)


def copy_row(value: Any) -> Any:
    """Copy a row's containers, since a stream may refill the same ones for its next row."""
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


def _take(rows: Iterable[Any], count: int) -> list[Any]:
    taken: list[Any] = []
    try:
        taken.extend(map(copy_row, itertools.islice(rows, count)))
    except Exception as error:
        raise ReadError(len(taken)) from error
    return taken


def state_as_json(state: Any) -> str | None:
    with contextlib.suppress(TypeError):
        if len(text := json.dumps(state)) <= _LONGEST_STATE and json.loads(text) == state:
            return text
    return None

"""What a stream consists of, whichever library made it."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from tqdm.auto import tqdm

NO_ROW: Any = object()  # stands for draws that gave none

_LONGEST_STATE = 2**16  # in characters. A longer one holds rows rather than a position.
_PYTORCH_BLOCK = 64

Block = Sequence[Any]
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
    def blocks(
        self, size: int, start: Mark, epoch: int, peeking: bool = False
    ) -> Iterator[tuple[Block, str | None]]:
        """Yield each block from ``start`` on, with the state before it."""


class Functions:
    """What the user does to stored rows. By default, nothing."""

    def apply(self, block: Block, salt: Sequence[int]) -> Iterator[tuple[Any, float]]:
        """Yield each row with the block's draws up to it. ``salt`` varies any shuffling."""
        return zip(block, itertools.count(1))


@dataclass(frozen=True)
class Shard:
    name: str
    store: Store
    functions: Functions
    block_size: int
    file: str = ""


@dataclass(frozen=True)
class Source:
    """Some shards that a mixture draws from.

    Attributes:
        repeats: How often they are read, or None for no end.
        shuffled_shards: How many of them the user's shuffle takes from at once, if there is one.
    """

    shards: list[Shard]
    weight: float = 1
    repeats: int | None = 1
    shuffled_shards: int = 0


@dataclass(frozen=True)
class Stream:
    """A mixture of sources.

    Attributes:
        seeds: Those of the user's shuffles and mixtures, on which the rows of a shard depend.
        pytorch: The dataset, if it is opaque. It may then divide itself among workers.
    """

    sources: list[Source]
    ending: Ending = "first_exhausted"
    repeats: int | None = 1
    seeds: tuple[int, ...] = ()
    pytorch: Any = None

    @classmethod
    def of_pytorch(cls, dataset: Any) -> "Stream":
        shard = Shard(type(dataset).__name__, _PyTorch(dataset), Functions(), _PYTORCH_BLOCK)
        return cls([Source([shard])], pytorch=dataset)


class ReadError(Exception):
    """A store failed after so many good rows of a block. The cause says how."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class Iterated:
    """A store that yields rows one by one. It seeks by ``load_state_dict``, or else by replay."""

    def __init__(self, name: str, can_seek: bool) -> None:
        self._name, self._can_seek = name, can_seek

    def _open(self, state: Any, epoch: int, peeking: bool) -> tuple[Any, Iterator[Any]]:
        """Return what has the state, and its rows from ``state`` on, or from the start."""
        raise NotImplementedError

    def blocks(
        self, size: int, start: Mark, epoch: int, peeking: bool = False
    ) -> Iterator[tuple[Block, str | None]]:
        state = start.state if self._can_seek else None
        dataset, rows = self._open(state and json.loads(state), epoch, peeking)
        if state is None and start.stored:
            replayed = itertools.islice(rows, start.stored)
            for _ in tqdm(replayed, f"lockstep: replaying {self._name}", start.stored, unit="row"):
                pass
        while block := _take(rows, size):
            yield block, state
            state = _as_position(dataset.state_dict()) if self._can_seek else None


class _PyTorch(Iterated):
    def __init__(self, dataset: Any) -> None:
        can_seek = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        super().__init__(type(dataset).__name__, can_seek)
        self._dataset = dataset
        self._first_state = deepcopy(dataset.state_dict()) if can_seek else None
        self._peeked: dict[int, Iterator[Any]] = {}  # by process, since workers see other rows

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_peeked": {}}

    def _open(self, state: Any, epoch: int, peeking: bool) -> tuple[Any, Iterator[Any]]:
        dataset, has_epochs = self._dataset, hasattr(self._dataset, "set_epoch")
        rows = self._peeked.pop(os.getpid(), None)
        if rows is None or peeking or (epoch and has_epochs):
            if has_epochs:
                dataset.set_epoch(epoch)
            if self._can_seek:
                dataset.load_state_dict(deepcopy(self._first_state) if state is None else state)
                if has_epochs and state is None:  # the first state may hold another
                    dataset.set_epoch(epoch)
            rows = iter(dataset)
        if peeking and not self._can_seek:  # it may give each row only once, as a queue does
            rows, self._peeked[os.getpid()] = itertools.tee(rows)
        return dataset, rows


def _take(rows: Iterable[Any], count: int) -> list[Any]:
    taken: list[Any] = []
    try:
        taken.extend(itertools.islice(rows, count))
    except Exception as error:
        raise ReadError(len(taken)) from error
    return taken


def _as_position(state: Any) -> str | None:
    with contextlib.suppress(TypeError):
        if len(text := json.dumps(state)) <= _LONGEST_STATE and json.loads(text) == state:
            return text
    return None

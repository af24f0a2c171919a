"""What a stream consists of, whichever library made it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from lockstep._data.streams.identity import Identity
from lockstep._data.streams.usercode import UserCode

# Takes the place of a row, to report draws that the user's functions made no row of.
NO_ROW: Any = object()

Block = Sequence[Any]
# For each step that a stream was built with, the step's kind and a hash of each of its settings.
Definition = Sequence[tuple[str, dict[str, str]]]
StoppingStrategy = Literal["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]


class BlockStart(NamedTuple):
    """The position in a shard at which a block starts.

    Attributes:
        stored_rows: How many stored rows the shard has before the block.
        rows: How many rows the user's functions made of those stored rows.
        draws: How many draws those stored rows gave.
        state: The JSON of the dataset's ``state_dict`` at this position, if the shard can seek.
    """

    stored_rows: int = 0
    rows: int = 0
    draws: int = 0
    state: str | None = None


class Store(Protocol):
    """The stored rows of a shard."""

    def blocks(
        self, size: int, start: BlockStart, epoch: int
    ) -> Iterator[tuple[Block, str | None]]:
        """Yield each block from ``start`` on, with the ``BlockStart.state`` of that block."""


class Functions:
    """What the user does to the stored rows of a shard. This base class does nothing to them."""

    @property
    def shuffles(self) -> bool:
        """Whether the order of the rows depends on the salt."""
        return False

    def apply(self, block: Block, salt: Sequence[int]) -> Iterator[tuple[Any, float]]:
        """Yield each row that is made of a block, with the block's draws up to that row.

        Args:
            block: The stored rows.
            salt: Numbers that are added to the seed of any shuffle.
        """
        return zip(block, itertools.count(1))


@dataclass(frozen=True)
class Shard:
    """Stored rows that can be read without any other rows, and the functions that run on them.

    Attributes:
        name: What errors call the shard.
        block_size: The number of stored rows in a block.
    """

    name: str
    store: Store
    functions: Functions
    block_size: int
    identity: Identity


@dataclass(frozen=True)
class Component:
    """The shards of one of the streams that a mixture draws from.

    Attributes:
        weight: The component's share of the draws. A component with a weight of 0 is not read, but
            keeps its position in the saved state.
        repeats: How often the shards are read, or None for no end.
        shuffled_shards: How many shards the user's shuffle reads from at once, or 0 without one.
        code: The user's functions that the component's rows go through.
    """

    shards: list[Shard]
    weight: float = 1
    repeats: int | None = 1
    shuffled_shards: int = 0
    code: UserCode = field(default_factory=UserCode)


@dataclass(frozen=True)
class Stream:
    """A mixture of one or more components.

    Attributes:
        stopping_strategy: When the mixture ends, as in ``interleave_datasets``.
        repeats: How often the whole mixture is read in an epoch, or None for no end.
        seeds: The seeds of the user's shuffles and mixtures that decide the rows of a shard.
        pytorch_dataset: The user's dataset, if it is a PyTorch stream. Such a stream cannot be
            taken apart, and may divide itself among workers.
        split: The rank and the world size of a ``split_dataset_by_node`` that was not undone.
        code: All of the user's functions.
        code_with_readers: The user's functions, and any functions that files are read with.
        definition: The steps that the stream was built with.
    """

    components: list[Component]
    stopping_strategy: StoppingStrategy = "first_exhausted"
    repeats: int | None = 1
    seeds: tuple[int, ...] = ()
    pytorch_dataset: Any = None
    split: tuple[int, int] | None = None
    code: UserCode = field(default_factory=UserCode)
    code_with_readers: UserCode = field(default_factory=UserCode)
    definition: Definition = ()

    @property
    def is_pytorch(self) -> bool:
        return self.pytorch_dataset is not None

    def shard(self, key: "ShardId") -> Shard:
        """Return a shard. A PyTorch stream is one shard, which gives other rows in each worker."""
        return self.components[key.component].shards[0 if self.is_pytorch else key.number]


class ShardId(NamedTuple):
    """One reading of one shard.

    Attributes:
        repetition: How often the epoch has read the component before.
        number: The shard's index in its component and partition. For a PyTorch stream, the id of
            the worker that reads it.
    """

    component: int
    repetition: int
    partition: int
    number: int

"""The data types that all parts of offloading share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch

from lockstep._offload.checkpoint.fp8 import BlockScales
from lockstep._offload.checkpoint.stored import StoredTensor


class Chunk(Protocol):
    """What the arena holds in one slot: a frozen weight, or a part of a training state."""

    @property
    def name(self) -> str:
        """The chunk's name in traces and plans."""

    @property
    def slot_size(self) -> int:
        """How many bytes of the arena the chunk occupies."""

    @property
    def bytes_to_load(self) -> int:
        """How many bytes a load of the chunk would fetch now."""


AnyChunk = TypeVar("AnyChunk", bound=Chunk)


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter that stays in the checkpoint until an operator reads it.

    Attributes:
        name: The parameter's name in the model. Tied parameters share one ``Weight``.
        stored: Where the weight's bytes lie in the checkpoint.
        dtype: The dtype that the weight has in the arena.
        slot_size: How many bytes of the arena the weight occupies, with room for alignment.
        scales: The scales that dequantize the weight, if it is stored in block FP8.
    """

    name: str
    stored: StoredTensor
    dtype: torch.dtype
    slot_size: int
    scales: BlockScales | None = None

    @property
    def bytes_to_load(self) -> int:
        """The size of the weight in the checkpoint."""
        return self.stored.nbytes

    def dequantize(self, loaded: torch.Tensor) -> torch.Tensor:
        """Turn the tensor that was loaded into the values that the model computes with."""
        return loaded if self.scales is None else self.scales.dequantize(loaded)


class ExpertLayer(NamedTuple):
    """The weights of one module of experts.

    Attributes:
        stacks: The module's stacks, such as ``gate_up_proj`` and ``down_proj``.
        experts: For each expert, its slice of each stack. A slice's first dimension has size 1.
    """

    stacks: tuple[Weight, ...]
    experts: list[tuple[Weight, ...]]


class ModelWeights(NamedTuple):
    """A model's weights, grouped by how much of each an operator reads.

    Attributes:
        dense: The weights that operators read whole.
        tables: The embedding tables, of which a lookup reads only some rows.
        expert_layers: The layers of experts, of which a batch reads only the chosen experts.
        derived: Other layouts of some dense weights, which are not in the checkpoint.
    """

    dense: list[Weight]
    tables: list[Weight]
    expert_layers: list[ExpertLayer]
    derived: Sequence[Weight] = ()


Step = tuple[Weight, ...]
"""The weights that one operator reads."""

Trace = tuple[tuple[AnyChunk, ...], ...]
"""The steps of one call of the model, or of one optimizer step, in order."""


def round_up(size: int, unit: int) -> int:
    """Return the least multiple of a unit that holds a size."""
    return -(-size // unit) * unit


def size_of(chunks: Iterable[Chunk]) -> int:
    """Return how many bytes of the arena the chunks occupy together."""
    return sum(chunk.slot_size for chunk in chunks)


@dataclass(slots=True)
class SlotRequest(Generic[AnyChunk]):
    """A request to have a chunk in a certain slot.

    Attributes:
        chunk: The chunk to load.
        offset: Where the slot starts in the arena, in bytes.
        transient: Whether the chunk is expected to be evicted again. A transient weight may be
            mapped from the page cache instead of being copied.
    """

    chunk: AnyChunk
    offset: int
    transient: bool


@dataclass
class OffloadStats:
    """Running totals for an offloaded model, which has them as ``model.offload_stats``.

    Attributes:
        bytes_read: How many bytes have been fetched from the checkpoint or the training state.
        bytes_written: How many bytes of the training state have been written back.
        seconds_stalled: How long the model has waited for those bytes.
        unplanned_steps: How many operators had to load a weight on demand, because no plan
            included them. The first call consists of such operators.
        plans: How many plans have been made.
    """

    bytes_read: int = 0
    bytes_written: int = 0
    seconds_stalled: float = 0.0
    unplanned_steps: int = 0
    plans: int = 0

"""The data types that all parts of offloading share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lockstep._offload.checkpoint.fp8 import BlockScales
from lockstep._offload.checkpoint.stored import StoredTensor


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
    """

    dense: list[Weight]
    tables: list[Weight]
    expert_layers: list[ExpertLayer]


Step = tuple[Weight, ...]
"""The weights that one operator reads."""

Trace = tuple[Step, ...]
"""The steps of one call of the model, in order."""


def size_of(weights: Iterable[Weight]) -> int:
    """Return how many bytes of the arena the weights occupy together."""
    return sum(weight.slot_size for weight in weights)


class SlotRequest(NamedTuple):
    """A request to have a weight in a certain slot.

    Attributes:
        weight: The weight to load.
        offset: Where the slot starts in the arena, in bytes.
        transient: Whether the weight is expected to be evicted again. A transient weight may be
            mapped from the page cache instead of being copied.
    """

    weight: Weight
    offset: int
    transient: bool


@dataclass
class OffloadStats:
    """Running totals for an offloaded model, which has them as ``model.offload_stats``.

    Attributes:
        bytes_read: How many bytes have been fetched from the checkpoint.
        seconds_stalled: How long the model has waited for those bytes.
        unplanned_steps: How many operators had to load a weight on demand, because no plan
            included them. The first call consists of such operators.
        plans: How many plans have been made.
    """

    bytes_read: int = 0
    seconds_stalled: float = 0.0
    unplanned_steps: int = 0
    plans: int = 0

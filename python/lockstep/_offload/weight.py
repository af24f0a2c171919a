"""The types that the parts of offloading share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lockstep._offload.fp8 import Scales
from lockstep._offload.stored import Stored


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter that stays in the checkpoint. ``dtype`` is what it has in the arena."""

    name: str
    stored: Stored
    dtype: torch.dtype
    slot_size: int
    scales: Scales | None = None

    def decode(self, held: torch.Tensor) -> torch.Tensor:
        """Return the values that the model computes with."""
        return held if self.scales is None else self.scales.apply(held)


class Layer(NamedTuple):
    """A module's stacks, and for each of its experts a part of each, with a first size of 1."""

    stacks: tuple[Weight, ...]
    experts: list[tuple[Weight, ...]]


class Contents(NamedTuple):
    """A model's weights: those that are read whole, lookup tables, and stacks."""

    whole: list[Weight]
    tables: list[Weight]
    layers: list[Layer]


Step = tuple[Weight, ...]
Trace = tuple[Step, ...]


def size_of(weights: Iterable[Weight]) -> int:
    return sum(weight.slot_size for weight in weights)


class Placement(NamedTuple):
    """A weight and the offset of its slot. It is ``transient`` if it will not stay there."""

    weight: Weight
    offset: int
    transient: bool


@dataclass
class OffloadStats:
    """What an offloaded model has done so far."""

    bytes_read: int = 0
    """Bytes fetched from the checkpoint."""
    seconds_stalled: float = 0.0
    """Time that the model has waited for them."""
    unplanned_steps: int = 0
    """Operators that were not in the plan, and had to load a weight on demand."""
    plans: int = 0
    """Plans made."""

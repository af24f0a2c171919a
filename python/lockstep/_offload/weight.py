"""The types that the parts of offloading share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from lockstep._offload.stored import Stored


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter that stays in the checkpoint. ``dtype`` is the model's, not the file's."""

    name: str
    stored: Stored
    dtype: torch.dtype
    slot_size: int


Step = tuple[Weight, ...]
Trace = tuple[Step, ...]


class Placement(NamedTuple):
    """A weight and the offset of its slot. It is ``transient`` if it will not stay there."""

    weight: Weight
    offset: int
    transient: bool


@dataclass
class OffloadStats:
    """What an offloaded model has done so far."""

    bytes_read: int = 0
    """Bytes fetched from the checkpoint, or from host memory for a GPU."""
    seconds_stalled: float = 0.0
    """Time that the model has waited for them."""
    unplanned_steps: int = 0
    """Operators that were not in the plan, and had to load a weight on demand."""
    plans: int = 0
    """Plans made."""

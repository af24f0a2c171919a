"""What an offloaded tensor asks of the object that serves its model's weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from lockstep._offload.placement.calls import CallCounter
from lockstep._offload.placement.plan import Plan
from lockstep._offload.weight import OffloadStats, Step, Weight

Result = TypeVar("Result")


class WeightSource(ABC):
    """Serves weights to operators, from a checkpoint or from a training state.

    A source that can load a part of a weight by itself overrides the methods for experts and rows.
    """

    device: torch.device
    stats: OffloadStats
    calls: CallCounter

    @property
    @abstractmethod
    def plan(self) -> Plan[Any] | None:
        """The plan that the model follows now, if it has one."""

    @property
    @abstractmethod
    def memory_bytes(self) -> int:
        """The most memory that this object takes on its device."""

    @abstractmethod
    def run(self, step: Step, compute: Callable[[list[torch.Tensor]], Result]) -> Result:
        """Load a step's weights, and return the result of calling ``compute`` with them.

        The tensors point into the arena, so ``compute`` must not keep them or any view of them.
        """

    def read_copy(self, weight: Weight) -> torch.Tensor:
        """Read a weight into new memory, outside the arena and the budget."""
        return self.run((weight,), lambda loaded: loaded[0].clone())

    def keeps_everything(self) -> bool:
        """Report whether all weights fit in the budget, so that none is ever loaded again."""
        return False

    def loads_whole(self, weight: Weight) -> bool:
        """Report whether a weight fits in the arena, and is not loaded one expert at a time."""
        return True

    def reads_by_experts(self, weight: Weight) -> bool:
        """Report whether a weight is a stack that is loaded one expert at a time."""
        return False

    def reads_by_rows(self, table: Weight) -> bool:
        """Report whether a lookup in an embedding table should read only the rows that it needs."""
        return False

    def run_experts(
        self, stack: Weight, chosen: Sequence[int], compute: Callable[[int, torch.Tensor], object]
    ) -> None:
        """Call ``compute`` with the number of each chosen expert and its slice of a stack."""
        raise NotImplementedError

    def look_up(self, table: Weight, indices: torch.Tensor) -> torch.Tensor:
        """Return ``table[indices]`` without loading the table."""
        raise NotImplementedError

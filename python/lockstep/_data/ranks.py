"""The data-parallel ranks among which a window's batches are divided."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lockstep import _distributed


@dataclass(frozen=True)
class Ranks:
    """This rank among the data-parallel ranks.

    Attributes:
        group: The ranks that call the entry point together. It is None if there is no process
            group, or if the user gave ``num_replicas`` or ``rank``.
    """

    size: int
    rank: int
    group: "dist.ProcessGroup | None"

    @classmethod
    def find(
        cls,
        num_replicas: int | None,
        rank: int | None,
        process_group: "dist.ProcessGroup | None",
        device_mesh: DeviceMesh | None,
    ) -> "Ranks":
        return cls(*_distributed.find_ranks(num_replicas, rank, process_group, device_mesh))

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the process group out of a copy, since a group cannot be pickled."""
        return Ranks, (self.size, self.rank, None)

    @property
    def reachable(self) -> "dist.ProcessGroup | None":
        """The group in which ranks can talk during a pass, or None if this rank is on its own."""
        return _distributed.reachable(self.group, self.size)

    def exchange_group(self) -> dist.ProcessGroup:
        """Return the group in which ranks exchange the keys of samples that span several ranks."""
        group = self.reachable
        if group is None or dist.get_rank(group) != self.rank:
            raise ValueError(
                "context_parallel needs to reach the other ranks\n"
                "hint: pass process_group or device_mesh in place of num_replicas and rank"
            )
        return _distributed.exchange_group(group)

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Raise on all ranks that can be reached, unless all have the same facts."""
        if (group := self.reachable) is None:
            return
        with _distributed.agreement(group) as shared:
            shared.update(facts)
        if self.group is None:  # The user has numbered the ranks.
            ranks = _distributed.gather(self.rank, group)
            if len(set(ranks)) < len(ranks):
                raise ValueError(
                    f"some processes were given the same rank: {ranks}\nhint: leave out rank and "
                    "num_replicas, or pass the global rank, not the local one"
                )

"""Lets ranks compare and combine values by the collectives of a process group."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from lockstep._distributed.communicator import Communicator, Outcome


class GroupCommunicator(Communicator):
    """The ranks of a process group, or this process alone if the group is None."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._group = group

    def _collect(self, report: Outcome) -> list[Outcome]:
        return gather(report, self._group)


@contextlib.contextmanager
def agreement(group: "dist.ProcessGroup | None") -> Iterator[dict[str, Any]]:
    """Run a block on every rank, and check that all ranks put the same facts in the yielded dict.

    The error names the first fact that differs, so add a cause before the facts that follow from
    it. If the block raises on any rank, all ranks raise.
    """
    communicator = GroupCommunicator(group)
    facts: dict[str, Any] = {}
    try:
        yield facts
    except Exception as error:
        communicator.report_failure(error)
        raise
    facts_by_rank = communicator.gather(lambda: facts)
    for name, value in facts_by_rank[0].items():
        for rank, their_facts in enumerate(facts_by_rank):
            if their_facts.get(name) != value:
                raise ValueError(
                    f"ranks disagree on {name}: rank 0 has {value!r}, "
                    f"and rank {rank} has {their_facts.get(name)!r}\n"
                    "hint: every rank needs the whole dataset in the same order, "
                    "and the same arguments, epoch, state and release of Lockstep"
                )


def gather(value: Any, group: "dist.ProcessGroup | None") -> list[Any]:
    """Return every rank's value, in rank order."""
    if group is None:
        return [value]
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def total(count: int, group: dist.ProcessGroup) -> torch.Tensor:
    """Sum over ranks. Under NCCL the sum stays on the GPU, so the host need not wait for it."""
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    result = torch.full((), count, device="cpu" if "cpu" in devices else devices[0])
    dist.all_reduce(result, group=group)
    return result

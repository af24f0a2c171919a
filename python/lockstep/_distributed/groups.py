"""Makes process groups beside the user's own, and tells whether ranks can use NCCL."""

import socket
from collections.abc import Sequence
from functools import cache

import torch
import torch.distributed as dist

from lockstep._distributed.ranks import world
from lockstep._upstream.torch.distributed import timeout_of


@cache
def exchange_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return a group of the same ranks, for the exchanges within a model's passes.

    DDP and FSDP start their own collectives as gradients become ready, which need not be at the
    same point between two exchanges on every rank. Only the group's members call this.
    """
    ranks, backend = dist.get_process_group_ranks(group), dist.get_backend_config(group)
    is_part, everyone = len(ranks) < dist.get_world_size(), world()
    if is_part and everyone and everyone.bound_device_id and "nccl" in backend:
        # new_group would split the world's communicator, and wait for ranks that never come.
        made = dist.split_group(group, [list(range(len(ranks)))], timeout_of(group))
    else:
        made = dist.new_group(ranks, timeout_of(group), backend, use_local_synchronization=is_part)
    assert isinstance(made, dist.ProcessGroup)
    return made


def gpu_name() -> str:
    """Return a name for the current GPU that is the same on all ranks that share the GPU."""
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{socket.gethostname()} {properties.uuid}"


def have_own_gpus(gpus: Sequence[str | None]) -> bool:
    """Report whether every rank has a GPU that no other rank uses, which NCCL requires."""
    return all(gpus) and len(set(gpus)) == len(gpus)

"""Finds the data-parallel ranks."""

import os

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def world() -> "dist.ProcessGroup | None":
    """Return the default process group, or None if torch.distributed is not initialized."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def is_first() -> bool:
    """Report whether this is the first rank, which prints the warnings that all ranks share."""
    return world() is None or dist.get_rank() == 0


def find_ranks(
    num_replicas: int | None,
    rank: int | None,
    process_group: "dist.ProcessGroup | None",
    device_mesh: DeviceMesh | None,
) -> "tuple[int, int, dist.ProcessGroup | None]":
    """Return the number of data-parallel ranks, this rank's number, and their process group.

    The group is None if the caller gave the numbers, or if torch.distributed is not initialized.
    """
    explicit = num_replicas is not None or rank is not None
    if explicit + (process_group is not None) + (device_mesh is not None) > 1:
        raise ValueError("pass only one of: num_replicas and rank, process_group, device_mesh")
    if device_mesh is not None:
        if device_mesh.ndim != 1:
            raise ValueError(
                f"device_mesh has {device_mesh.ndim} dimensions {device_mesh.mesh_dim_names or ''}"
                "\nhint: pass the data-parallel one alone, such as mesh['dp']"
            )
        process_group = device_mesh.get_group()

    group = process_group if process_group is not None else world()
    if group is not None and not explicit:
        if dist.get_rank(group) < 0:
            raise ValueError("this process is not in process_group")
        return dist.get_world_size(group), dist.get_rank(group), group

    if num_replicas is None:
        if group is None and os.environ.get("WORLD_SIZE", "1") != "1":
            raise RuntimeError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but torch.distributed is not "
                "initialized, so every rank would train on all the data\n"
                "hint: call init_process_group() or Accelerator() first, "
                "or pass num_replicas and rank"
            )
        num_replicas = 1 if group is None else dist.get_world_size(group)
    if num_replicas < 1:
        raise ValueError(f"num_replicas is {num_replicas}, but must be at least 1")
    if rank is None:
        if group is None and num_replicas > 1:
            raise ValueError("torch.distributed is not initialized, so num_replicas needs a rank")
        rank = 0 if num_replicas == 1 else dist.get_rank(group)
    if not 0 <= rank < num_replicas:
        raise ValueError(f"rank is {rank}, but must be from 0 to {num_replicas - 1}")
    return num_replicas, rank, None


def reachable(group: "dist.ProcessGroup | None", ranks: int) -> "dist.ProcessGroup | None":
    """Return the group of the data-parallel ranks, if there are several and one is known."""
    group = group or world()
    return group if group and dist.get_world_size(group) == ranks > 1 else None

"""Finds the data-parallel ranks, and talks to them."""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.device_mesh import DeviceMesh


def world() -> "dist.ProcessGroup | None":
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def is_first() -> bool:
    """Report whether this is the rank that says what all ranks would."""
    return world() is None or dist.get_rank() == 0


def find_ranks(
    num_replicas: int | None,
    rank: int | None,
    process_group: "dist.ProcessGroup | None",
    device_mesh: DeviceMesh | None,
) -> "tuple[int, int, dist.ProcessGroup | None]":
    """Return the number of ranks, this rank, and the group that told them, if any did."""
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


def store_of(group: dist.ProcessGroup) -> Store:
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    backend: Any = group._get_backend(group._device_types[0])
    timeout: timedelta = backend.options._timeout  # which has no public name
    return timeout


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


@contextlib.contextmanager
def agreement(group: "dist.ProcessGroup | None") -> Iterator[dict[str, Any]]:
    """Raise on every rank unless all put the same facts in the dict, causes before effects.

    A rank that fails inside the block still takes part, so that the others do not wait for it.
    """
    facts: dict[str, Any] = {}
    try:
        yield facts
    except Exception as error:
        gather(f"{type(error).__name__}: {error}", group)
        raise
    reports = gather(facts, group)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise RuntimeError(f"rank {rank} failed with {report}")
    for name, value in reports[0].items():
        for rank, report in enumerate(reports):
            if report.get(name) != value:
                raise ValueError(
                    f"ranks disagree on {name}: rank 0 has {value!r}, "
                    f"and rank {rank} has {report.get(name)!r}\n"
                    "hint: every rank needs the whole dataset in the same order, "
                    "and the same arguments, epoch, state and release of Lockstep"
                )


def gather(value: Any, group: "dist.ProcessGroup | None") -> list[Any]:
    """Return every rank's value."""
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


def gpu_name() -> str:
    """Name the current GPU, in the same way on all ranks that share it."""
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{socket.gethostname()} {properties.uuid}"


def have_own_gpus(gpus: Sequence[str | None]) -> bool:
    """NCCL refuses a group in which two ranks use one GPU, or one has none."""
    return all(gpus) and len(set(gpus)) == len(gpus)

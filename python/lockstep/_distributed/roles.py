"""Finds the ranks of this rank's role in a job that ``lockstep run -f`` started."""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lockstep._distributed.collectives import gather
from lockstep._distributed.groups import gpu_name, have_own_gpus
from lockstep._distributed.ranks import world


class _Member(NamedTuple):
    role: str
    gpu: str | None  # The name is the same on ranks that share a GPU.


def role_mesh(device_type: str) -> DeviceMesh:
    """Return a one-dimensional mesh of the ranks that share this rank's ``ROLE_NAME``.

    All ranks of all roles must call this together, after ``init_process_group``. If each rank of a
    role has a GPU to itself, the role's mesh uses NCCL. Otherwise it uses gloo, whatever the
    world's backend is.

    Args:
        device_type: "cuda" or "cpu". Different roles may pass different types. With "cuda", the
            GPU that was reserved for this rank becomes its current device.

    Returns:
        A mesh whose dimension has the role's name, and whose ranks are in the order of
        ``ROLE_RANK``.

    Raises:
        RuntimeError: If torch.distributed is not initialized.
    """
    if world() is None:
        raise RuntimeError(
            "torch.distributed is not initialized\nhint: call init_process_group() first"
        )
    own = _Member(
        os.environ.get("ROLE_NAME", "default"), _select_gpu() if device_type == "cuda" else None
    )
    members = gather(own, world())
    groups = {}
    for role in sorted({member.role for member in members}):
        ranks = [rank for rank, member in enumerate(members) if member.role == role]
        backend = backend_for([members[rank].gpu for rank in ranks])
        groups[role] = dist.new_group(ranks, backend=backend)
    group = groups[own.role]
    assert isinstance(group, dist.ProcessGroup)  # This rank is a member.
    return DeviceMesh.from_group(group, device_type, mesh_dim_names=(own.role,))


def backend_for(gpus: list[str | None]) -> str | None:
    """Return the backend for ranks that have these GPUs, or None to use the world's backend."""
    if have_own_gpus(gpus):
        return "cpu:gloo,cuda:nccl"
    return "gloo" if any(gpus) or dist.get_backend() == "nccl" else None


def _select_gpu() -> str:
    """Make the GPU that this rank has reserved its current one, and return the GPU's name."""
    if "LOCKSTEP_DEVICE" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCKSTEP_DEVICE"]))
    return gpu_name()

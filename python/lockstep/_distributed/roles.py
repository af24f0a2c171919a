"""Finds the ranks of this rank's role in a job that ``lockstep run -f`` started."""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lockstep._distributed.collectives import gather
from lockstep._distributed.groups import gpu_name, have_own_gpus
from lockstep._distributed.ranks import world


class _Seat(NamedTuple):
    role: str
    gpu: str | None  # a name that is the same for ranks that share one


def role_mesh(device_type: str) -> DeviceMesh:
    """Return a one-dimensional mesh of the ranks that share this rank's ``ROLE_NAME``.

    Its dimension has the role's name, and its order is that of ``ROLE_RANK``. All ranks of all
    roles must call this together, after ``init_process_group``. A role whose ranks each have a GPU
    to themselves gets NCCL, and any other gloo, whatever the world's backend is.

    Args:
        device_type: "cuda" or "cpu". Roles may differ in it.
    """
    if world() is None:
        raise RuntimeError(
            "torch.distributed is not initialized\nhint: call init_process_group() first"
        )
    own = _Seat(os.environ.get("ROLE_NAME", "default"), _gpu() if device_type == "cuda" else None)
    seats = gather(own, world())
    groups = {}
    for role in sorted({seat.role for seat in seats}):
        ranks = [rank for rank, seat in enumerate(seats) if seat.role == role]
        backend = backend_for([seats[rank].gpu for rank in ranks])
        groups[role] = dist.new_group(ranks, backend=backend)
    group = groups[own.role]
    assert isinstance(group, dist.ProcessGroup)  # since this rank is in it
    return DeviceMesh.from_group(group, device_type, mesh_dim_names=(own.role,))


def backend_for(gpus: list[str | None]) -> str | None:
    """None is the world's backend."""
    if have_own_gpus(gpus):
        return "cpu:gloo,cuda:nccl"
    return "gloo" if any(gpus) or dist.get_backend() == "nccl" else None


def _gpu() -> str:
    """Make the GPU that this rank has reserved its current one, and name it."""
    if "LOCKSTEP_DEVICE" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCKSTEP_DEVICE"]))
    return gpu_name()

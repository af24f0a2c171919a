"""Finds the ranks of this rank's role in a job that ``lockstep run -f`` started."""

import os

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lockstep._ranks import gather, world


def role_mesh(device_type: str) -> DeviceMesh:
    """Return a one-dimensional mesh of the ranks that share this rank's ``ROLE_NAME``.

    Its dimension has the role's name, and its order is that of ``ROLE_RANK``. All ranks of all
    roles must call this together, after ``init_process_group``.

    Args:
        device_type: "cuda" or "cpu". Roles may differ in it.
    """
    if world() is None:
        raise RuntimeError(
            "torch.distributed is not initialized\nhint: call init_process_group() first"
        )
    own = os.environ.get("ROLE_NAME", "default")
    roles = gather(own, world())
    members = [[r for r, role in enumerate(roles) if role == name] for name in sorted(set(roles))]
    group, _ = dist.new_subgroups_by_enumeration(members)
    assert isinstance(group, dist.ProcessGroup)  # since every rank is in one
    return DeviceMesh.from_group(group, device_type, mesh_dim_names=(own,))

"""Private names of torch.distributed.

Tested with torch 2.6 to 2.16. The functions for NCCL need GPUs, and only python/gpu_tests has them.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# torch.distributed offers these two as well, but its type annotations do not.
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch.distributed.tensor import DTensor

# FSDP2 gives this placement to a weight that tensor parallelism has already split.
from torch.distributed.tensor.placement_types import _StridedShard

from lockstep._upstream import require

StridedShard = _StridedShard


def store_of(group: dist.ProcessGroup) -> Store:
    """Return the key-value store through which a group's ranks met.

    Lockstep opens connections of its own through the store. torch 2.6 has no public way to get it.
    """
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """Return the timeout that the user gave a group, for which torch has no public name."""
    backend: Any = group._get_backend(group._device_types[0])
    timeout: timedelta = backend.options._timeout
    return timeout


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """Return the very tensor that a DTensor holds. ``to_local`` may return a new view of it."""
    return tensor._local_tensor


def gloo_backend(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Connect ranks by gloo, through a backend that is not registered as a process group.

    ``new_group`` would need ranks outside the group to take part, and would tie the connection's
    life to that of the default group.
    """
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def nccl_backend(
    store: Store, rank: int, size: int, timeout: timedelta, device: torch.device
) -> Any:
    """Connect ranks by NCCL, through a backend whose failures do not end the process."""
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    require(options, "_timeout")
    options._timeout = timeout
    # The newer backend is bound to a device. The older one uses the device of its tensors.
    bound_device = [device] if kind.__name__ == "ProcessGroupNCCL2" else []
    # The constructor reads this variable. After an error, the value 2 aborts only the
    # communicator, whereas the default aborts the process.
    with _environment_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"):
        return kind(store, rank, size, options, *bound_device)


def start_as_one_batch(backend: Any, start: Callable[[], object]) -> Any:
    """Start sends and receives as one NCCL group call, and return the work for all of them.

    The public ``batch_isend_irecv`` does the same, but only for a registered process group.
    """
    backend._start_coalescing()
    start()
    return backend._end_coalescing()


@contextlib.contextmanager
def _environment_variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before

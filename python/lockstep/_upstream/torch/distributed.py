"""Private names of torch.distributed.

Tested with torch 2.6 to 2.16.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """Return the key-value store through which a group's ranks met.

    Lockstep opens connections of its own through the store. torch 2.6 has no public way to get it.
    """
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """Return the timeout that the user gave a group, for which torch has no public name."""
    backend: Any = group._get_backend(group._device_types[0])
    timeout: timedelta = backend.options._timeout
    return timeout

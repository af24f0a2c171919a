"""Finds how much of the host's memory this process can still get, and limits its heap."""

import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of cgroups: the controller's directory, the files with the limit and the usage,
# and the line of memory.stat with the cached files that the kernel drops before it kills anything.
_VERSION_2 = "", "memory.max", "memory.current", "inactive_file"
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
# A block of at most this many bytes adds little to a heap's fragmentation.
_SMALL_BLOCK = 2**18
# glibc's numbers for two options of mallopt, and their values under a limit. The tensors of a usual
# batch stay on the heap, where they cause no page faults.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_FREE_ON_THE_HEAP, _LARGEST_ON_THE_HEAP = 2**25, 2**22


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that are available, within the limit of every cgroup above this process."""
    return min([int(psutil.virtual_memory().available), *_room_in_cgroups(root)])


def unmaps_freed_tensors() -> bool:
    """Report whether the user has told glibc to return all but small blocks to the system."""
    threshold = os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
    return threshold.isdigit() and int(threshold) <= _SMALL_BLOCK


def keep_large_tensors_off_the_heap() -> None:
    """Have glibc return large blocks to the system as soon as they are freed, from now on.

    By default it keeps blocks of up to 32 MiB. With the tensors of a long sample, the gaps between
    those blocks then take more memory than the tensors do.
    """
    if platform.libc_ver()[0] == "glibc" and not unmaps_freed_tensors():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_THE_HEAP)
        mallopt(_M_TRIM_THRESHOLD, _MOST_FREE_ON_THE_HEAP)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, cache = _VERSION_1 if controllers else _VERSION_2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            directory = root / "sys/fs/cgroup" / mount / group
            try:
                most, used = (int((directory / name).read_text()) for name in (limit, usage))
                lines = (directory / "memory.stat").read_text().splitlines()
            except (OSError, ValueError):  # The group is not visible, or its limit is "max".
                continue
            yield most - used + int(dict(map(str.split, lines)).get(cache, 0))

"""Finds how much of the host's memory this process can still get."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of cgroups: the controller's directory, the files with the limit and the usage,
# and the line of memory.stat with the cached files that the kernel drops before it kills anything.
_VERSION_2 = "", "memory.max", "memory.current", "inactive_file"
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
# A block of at most this many bytes adds little to a heap's fragmentation.
_SMALL_BLOCK = 2**18


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that are available, within the limit of every cgroup above this process."""
    return min([int(psutil.virtual_memory().available), *_room_in_cgroups(root)])


def unmaps_freed_tensors() -> bool:
    """Report whether the user has told glibc to return all but small blocks to the system."""
    threshold = os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
    return threshold.isdigit() and int(threshold) <= _SMALL_BLOCK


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

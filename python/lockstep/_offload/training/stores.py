"""Keeps the chunks of a training state while they are not in the arena."""

import fcntl
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch

from lockstep._offload.checkpoint.writer import naming_full_disk
from lockstep._offload.memory.devices import anonymous_pages

# Transfers between a disk and a GPU go through a pinned buffer of this size.
_STAGING_BYTES = 2**25


def host_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Return bytes of the host's memory that start at a page boundary, as direct I/O requires.

    Args:
        device: The device that will copy the bytes. For a GPU they are pinned by registering them
            with CUDA, because ``pin_memory`` would round the size up to a power of two.
    """
    tensor = torch.frombuffer(anonymous_pages(size), dtype=torch.uint8)
    if device.type == "cuda":
        cuda = torch.cuda.cudart()
        with torch.cuda.device(device):
            torch.cuda.check_error(cuda.cudaHostRegister(tensor.data_ptr(), size, 0))
        weakref.finalize(tensor, cuda.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return tensor


class DiskStore:
    """A file that bypasses the page cache.

    The file has no name. The system frees it when the process ends, however that happens, so no
    later run can find a half-written state. Ranks and jobs can share a directory.
    """

    def __init__(self, directory: Path, device: torch.device) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._size = directory, 0
        file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close).atexit = False
        self._file = file.fileno()
        with suppress(OSError):  # Some file systems have no direct I/O.
            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT)
        self._staging = host_bytes(_STAGING_BYTES, device) if device.type == "cuda" else None

    def reserve(self, size: int, purpose: str) -> int:
        """Claim space on the disk, and return its address."""
        with self._naming_full_disk(size, purpose):
            os.posix_fallocate(self._file, self._size, size)
        self._size += size
        return self._size - size

    def read(self, address: int, into: torch.Tensor) -> None:
        """Fill a tensor of bytes. The address and the size are multiples of a page."""
        for at, part, buffer in self._parts(address, into):
            view = buffer.numpy().data
            while view:
                count = os.preadv(self._file, [view], at + len(buffer) - len(view))
                if not count:
                    raise OSError(f"the training state in {self._directory} ends early")
                view = view[count:]
            if buffer is not part:
                part.copy_(buffer)

    def write(self, address: int, source: torch.Tensor) -> None:
        """Store a tensor of bytes. The address and the size are multiples of a page."""
        for at, part, buffer in self._parts(address, source):
            view = (part if buffer is part else buffer.copy_(part)).numpy().data
            # A file system that copies on write can run out of space that was reserved.
            with self._naming_full_disk(len(part), "the training state"):
                while view:
                    view = view[os.pwrite(self._file, view, at + len(buffer) - len(view)) :]

    def _parts(
        self, address: int, tensor: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Yield each part of a tensor with its address, and the host's memory that it passes."""
        if self._staging is None:
            yield address, tensor, tensor
            return
        for number, part in enumerate(tensor.split(_STAGING_BYTES)):
            yield address + number * _STAGING_BYTES, part, self._staging[: len(part)]

    def _naming_full_disk(self, size: int, purpose: str) -> AbstractContextManager[None]:
        hint = "free space there, or give a directory on a larger disk"
        return naming_full_disk(self._directory, size, purpose, hint)


class HostStore:
    """The host's memory, which is pinned if the arena is on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._size = device, 0
        self._regions: dict[int, torch.Tensor] = {}  # The keys are the regions' addresses.

    def reserve(self, size: int, purpose: str) -> int:
        """Claim memory, and return its address."""
        installed = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        if self._size + size > installed:
            raise MemoryError(
                f"with {purpose}, the training state takes {self._size + size:,} bytes, "
                f"but the host has {installed:,}\n"
                "hint: pass directory to keep the state on a disk"
            )
        self._regions[self._size] = host_bytes(size, self._device)
        self._size += size
        return self._size - size

    def read(self, address: int, into: torch.Tensor) -> None:
        """Fill a tensor of bytes."""
        into.copy_(self._at(address, len(into)))

    def write(self, address: int, source: torch.Tensor) -> None:
        """Store a tensor of bytes."""
        self._at(address, len(source)).copy_(source)

    def _at(self, address: int, size: int) -> torch.Tensor:
        start = max(start for start in list(self._regions) if start <= address)
        return self._regions[start][address - start :][:size]


Store = DiskStore | HostStore

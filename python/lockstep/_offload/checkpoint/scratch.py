"""A temporary file for weights that Lockstep has derived from those in the checkpoint."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lockstep._offload.checkpoint.file import File

# Unlike /tmp, which is often in memory, this directory is on a disk.
_SECOND_CHOICE = Path("/var/tmp")
_MAX_SHARE_OF_FREE_SPACE = 1 / 2


class ScratchFile(File):
    """A file without a name, which Linux deletes when the process ends, however it ends.

    No other program opens the file, so it is read and mapped without leases or checks.
    """

    def __init__(self, directory: Path) -> None:
        self._writer = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._writer.close)
        super().__init__(Path(f"/proc/self/fd/{self._writer.fileno()}"))
        self.path = directory

    @classmethod
    def beside(cls, checkpoint: Path, size: int) -> "ScratchFile | None":
        """Return an empty file that may grow to a size, or None if no disk has room for it."""
        for directory in (checkpoint.resolve().parent, _SECOND_CHOICE):
            with suppress(OSError):
                if size <= shutil.disk_usage(directory).free * _MAX_SHARE_OF_FREE_SPACE:
                    return cls(directory)
        return None

    def write(self, start: int, data: memoryview) -> None:
        """Write bytes at an offset."""
        done = 0
        while done < len(data):
            done += os.pwrite(self._writer.fileno(), data[done:], start + done)

    def require_unchanged(self) -> None:
        """Do nothing, because a write never changes bytes that a weight is read from."""

    @contextmanager
    def lease(self) -> Iterator[bool]:
        """Yield True, because nobody truncates the file."""
        yield True

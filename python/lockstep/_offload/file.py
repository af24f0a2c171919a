"""Reads one file of a checkpoint, and notices when it changes."""

import ctypes
import errno
import fcntl
import io
import mmap
import os
import signal
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PAGE = mmap.PAGESIZE

_MADV_POPULATE_READ = 22  # since Linux 5.14

# Python's mmap has no mincore, keeps a descriptor for each mapping, and holds the GIL in madvise.
_libc = ctypes.CDLL(None)
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = [*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [*_RANGE]
_libc.madvise.argtypes = [*_RANGE, ctypes.c_int]
_libc.mincore.argtypes = [*_RANGE, ctypes.c_char_p]


class Mapping:
    """Pages of a file, which stay mapped for as long as anything refers to ``buffer``."""

    def __init__(self, address: int, size: int) -> None:
        self.buffer = (ctypes.c_char * size).from_address(address)
        self._range = address, size
        weakref.finalize(self.buffer, _libc.munmap, address, size).atexit = False

    def cached(self) -> bool:
        """Whether the page cache has most of the pages."""
        pages = ctypes.create_string_buffer(-(-len(self.buffer) // PAGE))
        return _libc.mincore(*self._range, pages) == 0 and pages.raw.count(0) * 4 < len(pages)

    def populate(self) -> bool:
        """Bring in every page, and return whether that worked."""
        return bool(_libc.madvise(*self._range, _MADV_POPULATE_READ) == 0)


class File:
    """An open file. It stays readable if its name is deleted or given to another file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffered = self._open()
        self._stamp = self._current_stamp()
        self._direct: int | None = None
        if sys.platform == "linux":
            # Every read says how much it needs; readahead would fetch weights that are resident.
            os.posix_fadvise(self._buffered, 0, 0, os.POSIX_FADV_RANDOM)
            with suppress(OSError):
                direct = self._open()
                fcntl.fcntl(direct, fcntl.F_SETFL, os.O_DIRECT)
                self._direct = direct
        with self.lease() as granted:
            self._mappable = granted

    def check(self) -> None:
        """Raise if the file has been written to since it was opened."""
        if self._current_stamp() != self._stamp:
            raise OSError(
                f"{self.path} was cut or changed while a model was reading its weights from it\n"
                "hint: offload the model again, and save new weights to another file"
            )

    def read(self, start: int, into: memoryview) -> None:
        """Fill ``into`` through the page cache."""
        self._read(self._buffered, start, into, len(into))

    def read_direct(self, start: int, into: memoryview, needed: int) -> None:
        """Fill the first ``needed`` bytes of ``into`` past the page cache, where that is possible.

        ``start`` and both ends of ``into`` must be at page boundaries.
        """
        if self._direct is not None:
            try:
                return self._read(self._direct, start, into, needed)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct = None
        return self.read(start, into[:needed])

    def announce(self, start: int, size: int) -> None:
        """Have the system start on a read, so that many small ones wait for the disk only once."""
        if sys.platform == "linux":
            os.posix_fadvise(self._buffered, start, size, os.POSIX_FADV_WILLNEED)

    def map(self, start: int, size: int) -> Mapping | None:
        """Map from a page boundary, if possible. Touch the pages only under a ``lease``."""
        if not self._mappable:
            return None
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, self._buffered, start)
        return None if address == -1 else Mapping(address, size)

    @contextmanager
    def lease(self) -> Iterator[bool]:
        """Make writers wait, and yield whether the system granted that.

        Without it, cutting the file would kill a process that is reading a mapping, by SIGBUS.
        Linux grants leases to a file's owner while nobody has it open for writing.
        """
        if sys.platform != "linux":
            yield False
            return
        try:
            granted = False
            with suppress(OSError):
                # A waiting writer is announced by a signal: choose one that is ignored by default.
                fcntl.fcntl(self._buffered, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(self._buffered, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                granted = True
            self.check()
            yield granted
        finally:
            with suppress(OSError):
                fcntl.fcntl(self._buffered, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _read(self, descriptor: int, start: int, into: memoryview, needed: int) -> None:
        done = 0
        while done < needed:
            try:
                count = os.preadv(descriptor, [into[done : done + 2**30]], start + done)
            except OSError as error:
                error.filename = str(self.path)
                raise
            self.check()  # afterwards, since a write sets the time before it changes the bytes
            if count == 0:
                raise OSError(f"{self.path} ends early, at byte {start + done:,}")
            done += count

    def _open(self) -> int:
        file = io.FileIO(self.path)  # which, unlike os.open's number, is closed if Ctrl-C comes now
        weakref.finalize(self, file.close).atexit = False
        return file.fileno()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._buffered)
        return status.st_size, status.st_mtime_ns


class Leases(ExitStack):
    """The leases for one operator, each taken once."""

    def __init__(self) -> None:
        super().__init__()
        self._granted: dict[File, bool] = {}

    def cover(self, file: File) -> bool:
        if file not in self._granted:
            self._granted[file] = self.enter_context(file.lease())
        return self._granted[file]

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
from functools import partial
from pathlib import Path

PAGE = mmap.PAGESIZE

_MADV_POPULATE_READ = 22  # Linux has had this since 5.14, and Python has no name for it.
_MAX_READ_BYTES = 2**30  # Some systems refuse a read of 2 GiB or more.

# The C library is called directly because Python's mmap has no mincore, keeps a file descriptor
# open for each mapping, and holds the GIL during madvise.
_libc = ctypes.CDLL(None)
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = [*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mincore.argtypes = [*_RANGE, ctypes.c_char_p]
_libc.munmap.argtypes = [*_RANGE, ctypes.py_object]  # It ignores a weak reference after the range.
_libc.madvise.argtypes = [*_RANGE, ctypes.c_int]


class MappedPages:
    """Pages of a file that stay mapped into memory for as long as anything refers to ``buffer``."""

    def __init__(self, address: int, size: int) -> None:
        self.buffer = (ctypes.c_char * size).from_address(address)
        self._range = address, size
        # weakref.finalize would run Python code, in which a Ctrl-C is ignored.
        unmap = partial(_libc.munmap, address, size)
        vars(self.buffer)["unmapper"] = weakref.ref(self.buffer, unmap)

    def cached_share(self) -> float:
        """Return which share of the pages is in the page cache."""
        flags = ctypes.create_string_buffer(-(-len(self.buffer) // PAGE))  # One for each page.
        if _libc.mincore(*self._range, flags) != 0:
            return 0
        return 1 - flags.raw.count(0) / len(flags)

    def seems_cached(self, start: int, stop: int) -> bool:
        """Report whether the page in the middle of a range is in the page cache.

        A weight's pages mostly enter and leave the cache together, and asking about every page
        of every expert would slow a short batch down by several percent.
        """
        flag, page = ctypes.create_string_buffer(1), (start + stop) // 2 // PAGE * PAGE
        return _libc.mincore(self._range[0] + page, PAGE, flag) == 0 and flag.raw != b"\0"

    def release(self, start: int, stop: int) -> None:
        """Take the pages of a range out of this process's memory until they are read again."""
        (address, size), start = self._range, max(0, start) // PAGE * PAGE
        _libc.madvise(address + start, min(stop, size) - start, mmap.MADV_DONTNEED)

    def populate(self) -> bool:
        """Fault in every page now, so that no operator has to. Return whether that worked."""
        return bool(_libc.madvise(*self._range, _MADV_POPULATE_READ) == 0)


class File:
    """An open file of a checkpoint.

    The file stays readable if its name is deleted or given to another file. If its contents change,
    every later read raises ``OSError``.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffered = self._open()
        self._size_and_time_at_open = self._size_and_time()
        self._direct: int | None = None
        if sys.platform == "linux":
            # Turn off the kernel's readahead, which would fetch weights that are already loaded.
            os.posix_fadvise(self._buffered, 0, 0, os.POSIX_FADV_RANDOM)
            with suppress(OSError):
                direct = self._open()
                fcntl.fcntl(direct, fcntl.F_SETFL, os.O_DIRECT)
                self._direct = direct
        with self.lease() as granted:
            self._mappable = granted

    def require_unchanged(self) -> None:
        """Raise if the file has been written to since it was opened."""
        if self._size_and_time() != self._size_and_time_at_open:
            raise OSError(
                f"{self.path} was cut or changed while a model was reading its weights from it\n"
                "hint: offload the model again, and save new weights to another file"
            )

    def read(self, start: int, into: memoryview) -> None:
        """Fill ``into`` with the bytes from ``start`` on, through the page cache."""
        self._read(self._buffered, start, into, len(into))

    def read_direct(self, start: int, into: memoryview, needed: int) -> None:
        """Fill the first ``needed`` bytes of ``into``, bypassing the page cache if possible.

        ``start`` and both ends of ``into`` must be at page boundaries.
        """
        if self._direct is not None:
            try:
                return self._read(self._direct, start, into, needed)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct = None  # This file system does not support O_DIRECT.
        return self.read(start, into[:needed])

    def prefetch(self, start: int, size: int) -> None:
        """Ask the kernel to start reading a range, so that many small reads can overlap."""
        if sys.platform == "linux":
            os.posix_fadvise(self._buffered, start, size, os.POSIX_FADV_WILLNEED)

    def map(self, start: int, size: int) -> MappedPages | None:
        """Map a range that starts at a page boundary, or return None if that is not possible.

        The caller must hold a ``lease`` whenever it reads the pages.
        """
        if not self._mappable:
            return None
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, self._buffered, start)
        return None if address == -1 else MappedPages(address, size)

    @contextmanager
    def lease(self) -> Iterator[bool]:
        """Take a Linux file lease, which makes writers wait. Yield whether it was granted.

        Without a lease, truncating the file would kill, with SIGBUS, a process that is reading
        mapped pages. Linux grants a lease to the file's owner if nobody has it open for writing.
        """
        if sys.platform != "linux":
            yield False
            return
        try:
            granted = False
            with suppress(OSError):
                # Linux signals the holder when a writer waits. SIGURG is ignored by default.
                fcntl.fcntl(self._buffered, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(self._buffered, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                granted = True
            self.require_unchanged()
            yield granted
        finally:
            with suppress(OSError):
                fcntl.fcntl(self._buffered, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _read(self, descriptor: int, start: int, into: memoryview, needed: int) -> None:
        done = 0
        while done < needed:
            try:
                count = os.preadv(descriptor, [into[done : done + _MAX_READ_BYTES]], start + done)
            except OSError as error:
                error.filename = str(self.path)
                raise
            # A writer updates the file's time before its bytes, so the check follows the read.
            self.require_unchanged()
            if count == 0:
                raise OSError(f"{self.path} ends early, at byte {start + done:,}")
            done += count

    def _open(self) -> int:
        # Unlike the bare descriptor of os.open, a FileIO is closed if Ctrl-C comes after this line.
        file = io.FileIO(self.path)
        weakref.finalize(self, file.close).atexit = False
        return file.fileno()

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._buffered)
        return status.st_size, status.st_mtime_ns


class Leases(ExitStack):
    """The file leases that one operator holds. They are all released when the context ends."""

    def __init__(self) -> None:
        super().__init__()
        self._granted: dict[File, bool] = {}

    def acquire(self, file: File) -> bool:
        """Lease a file, unless this operator has already asked. Return whether it was granted."""
        if file not in self._granted:
            self._granted[file] = self.enter_context(file.lease())
        return self._granted[file]

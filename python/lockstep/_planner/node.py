"""Shares files between the processes of one user on one node.

The first process to ask for a key builds its directory while the others wait on a file lock.
Every user of the directory holds a shared lock on it, and whoever finds one unlocked deletes
it. The kernel drops a dead process's locks, so nobody waits for a rank that died, and what a
killed job leaves is deleted by the next. No step is a collective operation.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from pathlib import Path


class SharedDirectory:
    """A directory that ``build`` fills once per node, and that lasts while anyone holds it.

    Raises an OSError if it cannot be had: the disk is full, the temporary directory is gone or has
    no locks, or another user took the name.
    """

    def __init__(self, key: str, build: Callable[[Path], None]) -> None:
        # Locks do not reach across nodes, but a temporary directory can.
        prefix = f"lockstep-{os.getuid()}-{socket.gethostname()}-plan-"
        root = Path(tempfile.gettempdir())
        _sweep(root, prefix)
        home = root / (prefix + key)
        # Unlike weakref.finalize, this runs when a multiprocessing child exits, and never in a
        # forked DataLoader worker that merely inherited the object.
        self.close = Finalize(self, _release, (_lease(home), root, prefix), exitpriority=0)
        try:
            with _turn(home):
                self.path = _build_once(home, build)
        except BaseException:
            self.close()
            raise


def _build_once(home: Path, build: Callable[[Path], None]) -> Path:
    ready = home / "ready"
    if not ready.exists():
        # A fresh draft, since a killed builder may have left part of its own.
        draft = Path(tempfile.mkdtemp(dir=home))
        build(draft)
        draft.rename(ready)
    return ready


@contextlib.contextmanager
def _turn(home: Path) -> Iterator[None]:
    with open(home / "turn", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread forked


def _lock(directory: Path, operation: int) -> int:
    """Lock a directory of this user's, and return the descriptor that holds the lock."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError(f"another user can write to {directory}")
        fcntl.flock(fd, operation)
        if not os.path.samestat(status, directory.lstat()):
            raise FileNotFoundError(f"{directory} was deleted before it was locked")
    except BaseException:
        os.close(fd)
        raise
    return fd


def _lease(home: Path) -> int:
    while True:
        with contextlib.suppress(FileExistsError):
            home.mkdir(mode=0o700)
        with contextlib.suppress(FileNotFoundError):  # lost a race with a sweep
            return _lock(home, fcntl.LOCK_SH)


def _release(lease: int, root: Path, prefix: str) -> None:
    fcntl.flock(lease, fcntl.LOCK_UN)  # also for the workers that inherited the descriptor
    os.close(lease)
    _sweep(root, prefix)


def _sweep(root: Path, prefix: str) -> None:
    """Delete the directories that nobody holds."""
    for directory in root.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):  # held, or deleted by another sweep
            fd = _lock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory, ignore_errors=True)
            os.close(fd)

"""A node's copy of the working directory. Ray deletes its own, with all that was written there."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

SHIPPED = 946_684_800  # the modification time of a file that no command has written


class Workspace:
    """Holds "work", where commands start, and "stamp", which is as old as what was shipped.

    Restarts find it again, and so do nodes that share a home directory.
    """

    def __init__(self, snapshot: Path) -> None:
        home = Path.home()
        runs = home / "lockstep-runs" if os.access(home, os.W_OK) else Path(tempfile.gettempdir())
        self._source = snapshot / "work"
        self._root = runs / snapshot.name.removeprefix("_ray_pkg_")
        self.work = self._root / "work"

    def create(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.copytree(self._source, self.work, copy_function=self._add, dirs_exist_ok=True)
        (self._root / "stamp").touch()
        os.utime(self._root / "stamp", (SHIPPED, SHIPPED))

    def _add(self, source: str, target: str) -> None:
        if not os.path.lexists(target):
            draft = f"{self._root}/draft-{os.urandom(8).hex()}"
            shutil.copy2(source, draft)
            os.utime(draft, (SHIPPED, SHIPPED))
            os.replace(draft, target)

    def prune(self) -> None:
        """Removes what was only shipped, and Python's caches. Other nodes may be doing the same."""
        for directory, _, names in os.walk(self.work, topdown=False):
            for path in (Path(directory, name) for name in names):
                with suppress(OSError):
                    shipped = (self._source / path.relative_to(self.work)).exists()
                    if path.parent.name == "__pycache__" or (
                        shipped and path.lstat().st_mtime == SHIPPED
                    ):
                        path.unlink()
            with suppress(OSError):
                os.rmdir(directory)
        with suppress(OSError):
            (self._root / "stamp").unlink()
            self._root.rmdir()

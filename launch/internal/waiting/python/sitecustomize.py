"""Runs first in a rank's Python, and starts the observer when torch.distributed is imported.

This module removes its own directory from the module search path. So the user's own sitecustomize
still runs, and the rank's child processes are not affected.
"""

from __future__ import annotations

import os
import sys

DIRECTORY = os.path.dirname(__file__)
# These are read now, because the script may change them.
RANK, WORLD_SIZE = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")


class ObserverStarter:
    """An import hook that starts the observer, and leaves the import itself to the other hooks."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch.distributed":
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            try:
                package = sys.modules["_lockstep"] = type(sys)("_lockstep")
                package.__path__ = [DIRECTORY]
                __import__("_lockstep.observer").observer.start(int(RANK), int(WORLD_SIZE))
            except Exception:  # A failure of the observer must never stop training.
                return


sys.meta_path.insert(0, ObserverStarter())
sys.path[:] = [path for path in sys.path if path != DIRECTORY]
paths = [path for path in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if path != DIRECTORY]
if paths:
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)

del sys.modules["sitecustomize"]
__import__("sitecustomize")  # If the user has no such module, Python ignores the ImportError.

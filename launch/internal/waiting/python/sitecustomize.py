"""Runs first in a rank's Python, and starts the observer if torch.distributed is ever imported.

It takes itself off the path, so that the user's own sitecustomize runs and children are as before.
"""

from __future__ import annotations

import os
import sys

HERE = os.path.dirname(__file__)
PLACE = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")  # before a script changes them


class Tripwire:
    """An import hook that finds nothing."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch.distributed":
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            try:
                package = sys.modules["_lockstep"] = type(sys)("_lockstep")
                package.__path__ = [HERE]
                __import__("_lockstep.observer").observer.start(*map(int, PLACE))
            except Exception:  # no failure of ours may stop training
                return


sys.meta_path.insert(0, Tripwire())
sys.path[:] = [path for path in sys.path if path != HERE]
paths = [path for path in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if path != HERE]
if paths:
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)

del sys.modules["sitecustomize"]
__import__("sitecustomize")  # if there is none, Python ignores the error

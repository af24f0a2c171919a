"""Finds what Ray has unpacked on this node: the binary, and a snapshot of the working directory."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
BINARY = PACKAGE / "lockstep"


def module_path() -> list[str]:
    return [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]


def find_snapshot() -> Path | None:
    """Returns the directory that holds "work" and "input", if the job has one."""
    if not (name := os.environ.get("LOCKSTEP_SNAPSHOT")):
        return None
    for path in map(Path, module_path()):
        if path.name == name:
            return path.resolve()
    raise RuntimeError(f"Ray did not unpack the working directory, {name}")


def user_environment() -> dict[str, str]:
    """Returns this process's, less the packages that Ray has put on the module path."""
    ours = PACKAGE, find_snapshot()
    environment = dict(os.environ)
    for name in "PYTHONPATH", "LOCKSTEP_SNAPSHOT":
        environment.pop(name, None)
    if paths := [path for path in module_path() if Path(path).resolve() not in ours]:
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    return environment

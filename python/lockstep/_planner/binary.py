"""Finds the Go binary."""

import os
import shutil
from pathlib import Path

BUNDLED = Path(__file__).parents[1] / "bin" / "lockstep"


def find_binary() -> Path:
    """Return the binary that LOCKSTEP_BINARY names, or else the bundled one."""
    chosen = os.environ.get("LOCKSTEP_BINARY")
    if found := shutil.which(chosen or str(BUNDLED)):
        return Path(found).absolute()
    if chosen:
        raise FileNotFoundError(
            f"LOCKSTEP_BINARY is {chosen!r}, which is not an executable file\n"
            "hint: unset it to use the bundled binary"
        )
    raise FileNotFoundError(
        f"the bundled binary {BUNDLED} is missing or not executable\n"
        "hint: reinstall lockstep-torch, or set LOCKSTEP_BINARY to a build of ./cmd/lockstep"
    )

"""Finds and runs the Go binary."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

BUNDLED = Path(__file__).parents[1] / "bin" / "lockstep"


class RefusedError(Exception):
    """The binary refused its input. The message, hint included, is in the command line's terms."""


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


def run(args: list[str], cwd: Path) -> list[str]:
    """Run the binary and return its warnings."""
    binary = find_binary()
    done = subprocess.run(
        [binary, *args],
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode == 0:
        lines = done.stderr.splitlines()
        return [line.removeprefix("warning: ") for line in lines if line.startswith("warning: ")]
    _, refused, message = f"\n{done.stderr}".partition("\nlockstep: ")
    if refused:
        raise RefusedError(message.strip())
    raise RuntimeError(f"{binary} {args[0]} ended with status {done.returncode}\n{done.stderr}")


def solve(args: list[str], name: str, problem: str, version: int) -> Any:
    """Give a planner a problem as the file ``name``, and return the JSON plan that it writes."""
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        folder = Path(scratch)
        (folder / name).write_text(problem)
        run([*args, "-o", "plan.json"], folder)
        plan = json.loads((folder / "plan.json").read_bytes())
    check_format(plan, f"lockstep.{args[0]}", version)
    return plan


def check_format(plan: Mapping[str, Any], name: str, version: int | str) -> None:
    found = plan.get("format"), plan.get("version")
    if found != (name, version):
        raise RuntimeError(
            f"{find_binary()} wrote a plan in format {found}, not {(name, version)}\n"
            "hint: unset LOCKSTEP_BINARY, or point it at the same release as this package"
        )

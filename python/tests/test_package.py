"""The wheel, the command and the demo, as a user meets them."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import launching
import lockstep

ROOT = Path(__file__).parents[2]


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def test_importing_the_package_does_not_import_torch():
    code = "import lockstep, lockstep.__main__, sys; print({'torch', 'numpy'} & set(sys.modules))"
    assert output(sys.executable, "-c", code) == "set()\n"


def test_only_the_trainer_needs_transformers():
    code = (
        "import sys; sys.modules.update(transformers=None, datasets=None, pyarrow=None)\n"
        "import lockstep\n"
        "names = [name for name in dir(lockstep) if name in lockstep._MODULES]\n"
        "print(*(getattr(lockstep, n).__name__ for n in names if n != 'PackedTrainer'))\n"
        "print(len(list(lockstep.PackedLoader([[1, 2], [3, 4]], 2))))"
    )
    *names, batches = output(sys.executable, "-c", code).split()
    assert (set(names), batches) == (lockstep._MODULES.keys() - {"PackedTrainer"}, "2")


def test_a_wrong_binary_is_named(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_BINARY", "/no/such/file")
    with pytest.raises(FileNotFoundError, match="LOCKSTEP_BINARY is '/no/such/file'"):
        lockstep.PackedSampler([1], 1)


def test_the_wheel_works_outside_the_checkout(tmp_path):
    output(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert re.fullmatch(r"lockstep_torch-.*-py3-none-(manylinux|macosx).*\.whl", wheel.name)

    # A new environment that borrows this one's torch, but not its editable install.
    home = tmp_path / "venv"
    output(sys.executable, "-m", "venv", "--without-pip", home)
    python = home / "bin" / "python"
    output(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    options = {"cwd": tmp_path, "env": {"PATH": f"{home / 'bin'}{os.pathsep}{os.defpath}"}}
    command = ["lockstep", "pack", "-", "--ranks=1", "--max-tokens=8", "--json"]
    assert json.loads(output(*command, input="3\n5\n8\n", **options))["steps"] == 2
    assert not (home / "bin" / "lockstep").read_bytes().startswith(b"#!")

    # Although the environment is not active, the ranks run in it.
    (tmp_path / "where.py").write_text("import sys; print(sys.prefix)")
    for start in [home / "bin" / "lockstep"], [python, "-m", "lockstep"]:
        printed = output(*start, "run", "where.py", cwd=tmp_path, env={"PATH": os.defpath})
        assert printed == f"[0] {home}\n"

    code = "import lockstep; print(lockstep.__file__, len(lockstep.PackedSampler([3, 5, 8], 8)))"
    assert output(python, "-c", code, **options) == f"{packages}/lockstep/__init__.py 2\n"


def test_the_demo_learns():
    arguments = ["--max-tokens=256", "--steps=30", "--padded-steps=2"]
    printed = launching.lockstep(
        "run", "--nproc-per-node=2", ROOT / "examples/train.py", *arguments
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[3] < losses[0] - 1
    assert re.search(r"useful tokens a second: packed [\d,]+, padded [\d,]+", printed)

"""The package and the ways to install it, as a user meets them."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import lockstep

ROOT = Path(__file__).parents[2]


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def test_importing_the_package_does_not_import_torch():
    code = "import lockstep, lockstep.__main__, sys; print({'torch', 'numpy'} & set(sys.modules))"
    assert output(sys.executable, "-c", code) == "set()\n"


def test_only_the_trainers_need_transformers():
    code = (
        "import sys; sys.modules.update(transformers=None, datasets=None, pyarrow=None)\n"
        "import lockstep\n"
        "names = [name for name in dir(lockstep) if name in lockstep._MODULES]\n"
        "print(*(getattr(lockstep, n).__name__ for n in names if not n.endswith('Trainer')))\n"
        "print(len(list(lockstep.PackedLoader([[1, 2], [3, 4]], 2, model=None))))"
    )
    *names, batches = output(sys.executable, "-c", code).split()
    trainers = {f"Packed{n}Trainer" for n in ("", "SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO")}
    assert (set(names), batches) == (lockstep._MODULES.keys() - trainers, "2")


def test_the_package_and_the_command_are_one_release():
    assert output(sys.executable, "-m", "lockstep", "version").split()[1] == lockstep.__version__


def test_the_oldest_releases_that_are_tested_are_those_that_are_admitted():
    project = (ROOT / "pyproject.toml").read_text()
    lines = re.findall(r"^(?:dependencies|trainer) = .*", project, re.M)
    admitted = {f"{name}=={low}.*" for name, low in re.findall(r'"(\w+)>=([\d.]+)"', str(lines))}
    assert admitted == set(
        (ROOT / "python/oldest.txt").read_text().split("\n\n")[0].splitlines()[1:]
    )


def test_a_wrong_binary_is_named(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_BINARY", "/no/such/file")
    with pytest.raises(FileNotFoundError, match="LOCKSTEP_BINARY is '/no/such/file'"):
        lockstep.PackedSampler([1], 1)


MAIN_JOB = """
import sys, lockstep
batches = list(lockstep.PackedLoader([[1] * 3, [2] * 5, [3] * 8], 8, model=None))
print(sys.prefix, lockstep.__file__, len(batches))
"""


def check_installed(requirement, directory):
    """Install into a new environment that borrows this one's torch, and run the main job there."""
    home = directory / "venv"
    output(sys.executable, "-m", "venv", "--without-pip", home)
    python, command = home / "bin" / "python", home / "bin" / "lockstep"
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = {"cwd": directory, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    output(python, "-m", "pip", "install", *flags, requirement, **options)
    assert not command.read_bytes().startswith(b"#!")

    # Although the environment is not active, the ranks run in it.
    options["env"] = {"PATH": os.defpath}
    (directory / "main.py").write_text(MAIN_JOB)
    printed = output(command, "run", "main.py", **options)
    assert printed == f"[0] {home} {packages}/lockstep/__init__.py 2\n"
    printed = output(python, "-m", "lockstep", "run", "-m", "site", **options)
    assert f"{packages}'" in printed
    return output(command, "version")


def test_the_wheel_works_outside_the_checkout(tmp_path):
    output(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    name = re.fullmatch(r"lockstep_torch-(.*)-py3-none-(manylinux|macosx).*\.whl", wheel.name)
    assert check_installed(wheel, tmp_path).split()[1] == name[1]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_pip_installs_from_a_git_url(tmp_path):
    check_installed(f"git+{ROOT.as_uri()}", tmp_path)


def test_go_installs_the_command(tmp_path):
    env = {**os.environ, "GOBIN": str(tmp_path), "CGO_ENABLED": "0"}
    output("go", "install", "-trimpath", "./cmd/lockstep", cwd=ROOT, env=env)
    command = [tmp_path / "lockstep", "pack", "-", "--ranks=1", "--max-tokens=8", "--json"]
    assert json.loads(output(*command, input="3\n5\n8\n", cwd=tmp_path, env={}))["steps"] == 2

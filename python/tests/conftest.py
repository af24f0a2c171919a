import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
torch.set_num_threads(1)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def torchrun():
    """Return a function that runs a script on real ranks over gloo, and returns its output."""

    def run(ranks, script, *args):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command = [*launcher, f"--nproc-per-node={ranks}", script, *args]
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=env, text=True, **pipes) as process:
            try:
                output, _ = process.communicate(timeout=400)
            finally:
                process.terminate()  # which torchrun passes on to its ranks
        assert process.returncode == 0, output
        return output

    return run


@pytest.fixture(scope="session")
def on_ranks(torchrun, tmp_path_factory):
    """Return a function that runs a test module on real ranks, and returns each one's results.

    The module, run as a script, saves its results with ``ranks.run``.
    """

    def run(ranks, script, *args):
        directory = tmp_path_factory.mktemp(Path(script).stem)
        torchrun(ranks, script, directory, *args)
        return [torch.load(directory / f"{rank}.pt", weights_only=False) for rank in range(ranks)]

    return run


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Return an empty directory that this process and its children use for temporary files."""
    directory = tmp_path / "tmp"
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.fixture
def wrap_binary(tmp_path, monkeypatch):
    """Return a function that puts a shell script, in which $real is the binary, in its place."""
    from lockstep._planner.binary import find_binary

    real = find_binary()

    def wrap(body):
        handle, path = tempfile.mkstemp(dir=tmp_path)
        with open(handle, "w") as script:
            script.write(f"#!/bin/sh\nreal='{real}'\n{body}\n")
        os.chmod(path, 0o755)
        monkeypatch.setenv("LOCKSTEP_BINARY", path)

    return wrap

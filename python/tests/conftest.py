import gc
import os
import signal
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from forked import fork, save_result

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
torch.set_num_threads(1)
# A job that a script starts in the background ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # or every Trainer would have the collector walk all that was imported


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    """Return a function that gives each real rank's result of ``scenarios(directory)``."""

    def run(ranks, scenarios):
        directory = tmp_path_factory.mktemp(scenarios.__name__)
        assert fork(ranks, save_result, scenarios, directory) == [None] * ranks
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

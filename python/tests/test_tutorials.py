"""Follows each tutorial from top to bottom in an empty directory, as a reader does.

A block whose fence is like ``python title="train.py"`` is saved as that file. An ``sh`` block is
run in a shell of its own, and each of its commands must succeed. A ``text`` block is sample output.
Any other block is an error, because it would be code that no test runs.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from lockstep._planner.binary import find_binary
from manual import ROOT, TUTORIALS, read_blocks

# A block takes seconds. This limit only ends one that hangs.
BLOCK_TIMEOUT_SECONDS = 600


@pytest.fixture
def follow(tmp_path):
    """Return a function that follows a tutorial's text, and returns what its commands printed."""
    programs, directory = tmp_path / "bin", tmp_path / "reader"
    programs.mkdir()
    directory.mkdir()
    (programs / "lockstep").symlink_to(find_binary())
    path = [str(programs), str(Path(sys.executable).parent), os.environ["PATH"]]
    env = {**os.environ, "PATH": os.pathsep.join(path), "PYTHON_EXEC": sys.executable}

    def follow(markdown):
        blocks = read_blocks(markdown)
        fences = re.findall(r"^\s*(?:```|~~~)", markdown, re.M)
        assert len(fences) == 2 * len(blocks), "a block is indented or is not closed"
        assert any(block.info == "sh" for block in blocks), "the tutorial has no sh block to run"
        printed = ""
        for block in blocks:
            if file := re.fullmatch(r'\w+ title="(.+)"', block.info):
                (directory / file[1]).write_text(block.text)
            elif block.info == "sh":
                printed += run_shell(block.text, directory, env, tmp_path / "output")
            else:
                assert block.info == "text", f"no test runs this block:\n{block.text}"
        return printed

    return follow


def run_shell(script, directory, env, log):
    """Run a block, end any process that it leaves behind, and return its output."""
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        shell = subprocess.Popen(command, cwd=directory, env=env, start_new_session=True, **streams)
        with suppress(subprocess.TimeoutExpired):
            shell.wait(BLOCK_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert shell.wait() == 0, f"this block failed:\n{script}\n{log.read_text()}"
    return log.read_text()


@pytest.mark.parametrize("page", TUTORIALS)
def test_a_tutorial_runs(follow, page):
    print(follow((ROOT / page).read_text()))  # With `pytest -s`, this is fresh sample output.


def test_a_later_block_replaces_a_file(follow):
    step = '```python title="a.py"\nprint({})\n```\n```sh\npython a.py\n```\n```text\nfalse\n```\n'
    assert follow(step.format(1) + step.format(2)) == "1\n2\n"


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ('```python title="a.py"\npass\n```\n', "no sh block"),
        ("```sh\npython missing.py\n```\n", "block failed"),
        ("```sh\nfalse\ntrue\n```\n", "block failed"),
        ("```sh\nlockstep no-such-command | cat\n```\n", "block failed"),
        ("```sh\ntrue\n```\n```python\nprint(1)\n```\n", "no test runs"),
        ("```sh\ntrue\n```\n  ```sh\n  false\n  ```\n", "indented"),
    ],
)
def test_a_broken_tutorial_fails(follow, markdown, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(markdown)

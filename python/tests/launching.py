"""Runs ``lockstep run`` as a user does."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from threading import Timer

from lockstep._planner.binary import find_binary

PROJECT = Path(__file__).parent / "project"


class Launch(subprocess.Popen):
    output = ""

    def read_until(self, text, count=1):
        while self.output.count(text) < count:
            line = self.stdout.readline()
            assert line, f"no {text!r} in:\n{self.output}"
            self.output += line

    def finish(self, status=0):
        self.output += self.stdout.read()
        assert self.wait() == status, self.output
        return self.output


@contextmanager
def launch(*args, cwd=PROJECT, through=(), **env):
    """Start the command, with both streams in one pipe, and kill it if it outstays the test."""
    command = [*through, find_binary(), *map(str, args)]
    env = {**os.environ, "PYTHON_EXEC": sys.executable, **env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with Launch(command, cwd=cwd, env=env, text=True, **pipes) as process:
        watchdog = Timer(300, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def lockstep(*args, status=0, **options):
    with launch(*args, **options) as process:
        return process.finish(status)

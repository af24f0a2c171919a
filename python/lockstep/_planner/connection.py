"""Keeps one of the binary's commands running, for calls that cannot wait for it to start."""

import json
import os
import subprocess
import threading
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

from lockstep._planner.binary import find_binary


class Server:
    """A command that answers each line of JSON with one. It starts with the first question, and
    ends with this process. Threads take turns, and a forked process starts its own."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: object) -> Any:
        line = json.dumps(request, separators=(",", ":")).encode() + b"\n"
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
            # Unless the exchange is completed, the next must not get this one's answer.
            process, self._process = self._process, None
            assert process.stdin
            assert process.stdout
            try:
                process.stdin.write(line)
                process.stdin.flush()
                if not (answer := process.stdout.readline()):
                    raise RuntimeError(
                        f"lockstep {self._command} died with status {process.wait()}"
                    )
            except BaseException:
                _stop(process)
                raise
            self._process = process
        return json.loads(answer)

    def _start(self) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            [str(find_binary()), self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )
        Finalize(self, _stop, (process,), exitpriority=0)  # which a forked process passes over
        return process


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()

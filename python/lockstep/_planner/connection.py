"""Speaks the protocol of ``lockstep serve``, which the Go package ``serve`` describes."""

import json
import os
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

from lockstep._planner.binary import find_binary

PROTOCOL = 2

Buffers = Sequence[bytes | memoryview]


class Connection:
    """A planner's process, which starts with the first request and never outlives this process.

    Threads take turns to use it, and a forked process starts a planner of its own.
    """

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._binary: str | None = None  # what LOCKSTEP_BINARY was when the process started

    def exchange(self, request: Mapping[str, Any], data: Buffers) -> tuple[Any, bytes]:
        """Send a request with its input, and return the answer with its output."""
        size = sum(memoryview(buffer).nbytes for buffer in data)
        line = json.dumps({"protocol": PROTOCOL, **request, "size": size}).encode() + b"\n"
        with self._lock:
            binary = os.environ.get("LOCKSTEP_BINARY")
            if self._process is None or self._process.poll() is not None or binary != self._binary:
                self.close()
                self._process, self._binary = self._start(), binary
            # Unless the exchange is completed, the next must not get this one's answer.
            process, self._process = self._process, None
            try:
                answer = _exchange(process, [line, *data])
            except BaseException:
                _stop(process)
                raise
            self._process = process
        return answer

    def close(self) -> None:
        if self._process:
            _stop(self._process)

    def _start(self) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            [str(find_binary()), "serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )
        Finalize(self, _stop, (process,), exitpriority=0)  # which a forked process passes over
        return process


def _exchange(process: "subprocess.Popen[bytes]", data: Buffers) -> tuple[Any, bytes]:
    assert process.stdin
    assert process.stdout
    with suppress(BrokenPipeError):  # the answer, or the lack of one, says why
        process.stdin.writelines(data)
        process.stdin.flush()
    if line := process.stdout.readline():
        answer = json.loads(line)
        if answer["protocol"] != PROTOCOL:
            raise RuntimeError(
                f"{find_binary()} speaks protocol {answer['protocol']}, not {PROTOCOL}\n{_HINT}"
            )
        if len(output := process.stdout.read(answer["size"])) == answer["size"]:
            return answer, output
    status = process.wait()
    hint = "hint: it may have run out of memory" if status < 0 else _HINT
    raise RuntimeError(f"{find_binary()} ended with status {status} and no answer\n{hint}")


_HINT = "hint: unset LOCKSTEP_BINARY, or point it at the same release as this package"


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


# For calls that come at every step, and cannot wait for a process to start.
KEPT = Connection()
os.register_at_fork(after_in_child=KEPT._forget)

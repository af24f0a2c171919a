"""The actor that holds a bundle on a node, and runs its agent."""

import errno
import os
import platform
import signal
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path
from typing import Any

import ray

from .packages import BINARY, find_snapshot, user_environment
from .workspace import Workspace


class Holder:
    """Needs two threads, so that stop can interrupt start or wait."""

    _agent: "subprocess.Popen[str] | None" = None
    _workspace: Workspace | None = None

    def start(self, args: list[str], gpus: int | None) -> dict[str, Any]:
        """Returns the agent's greeting, or an error. gpus is as for visible_gpus."""
        environment = user_environment() | {"CUDA_VISIBLE_DEVICES": ",".join(visible_gpus(gpus))}
        directory = Path.home()
        if snapshot := find_snapshot():
            self._workspace = Workspace(snapshot)
            directory = self._workspace.work
            try:
                self._workspace.create()
            except OSError as error:
                return {"error": f"cannot copy the working directory to {directory}: {error}"}
        try:
            self._agent = agent = subprocess.Popen(
                [BINARY, *args],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=directory if os.access(directory, os.X_OK) else "/",
                env=environment,
                errors="replace",
            )
        except OSError as error:
            return refusal(error)

        complaints: deque[str] = deque(maxlen=20)

        def listen() -> None:
            for line in agent.stderr or ():
                complaints.append(line)
                sys.stderr.write(line)  # to the actor's log

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        if agent.stdout and (greeting := agent.stdout.readline()):
            return {"greeting": greeting.removesuffix("\n")}
        status = agent.wait()
        listener.join(timeout=1)
        how = f"exited with status {status}" if status >= 0 else f"got signal {-status}"
        said = "".join(complaints).strip() or "it printed nothing"
        return {"error": f"the agent {how} as it started: {said}"}

    def wait(self) -> None:
        if self._agent:
            self._agent.wait()

    def stop(self) -> None:
        """Lets the agent kill its commands first. Ray kills it with the actor otherwise."""
        if self._agent:
            self._agent.send_signal(signal.SIGINT)
            self._agent.wait()
        if self._workspace:
            self._workspace.prune()


def visible_gpus(node_total: int | None) -> list[str]:
    """Returns the ids of the actor's GPUs, or given their number, of all the node's."""
    if node_total is None:
        return [str(gpu) for gpu in ray.get_gpu_ids()]
    if allowed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return allowed.split(",")[:node_total]
    return [str(gpu) for gpu in range(node_total)]


def refusal(error: OSError) -> dict[str, Any]:
    causes: dict[int | None, str] = {
        errno.ENOEXEC: f"it is not built for this node's processor, {platform.machine()}",
        errno.ENOENT: "it is linked against a C library that this node lacks",
    }
    if error.errno in causes:
        return {"error": f"cannot run the binary: {causes[error.errno]}", "cause": "binary"}
    return {"error": f"cannot start the agent: {error}"}

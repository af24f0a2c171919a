"""Becomes a detached driver: the binary with the given arguments, in the working directory."""

import os
import signal
import sys

from ray.dashboard.utils import get_address_for_submission_client

from .packages import BINARY, find_snapshot, user_environment

if __name__ == "__main__":
    snapshot = find_snapshot()
    assert snapshot, "the client always sends one"
    dashboard = get_address_for_submission_client(None)
    environment = user_environment() | {"RAY_API_SERVER_ADDRESS": dashboard}
    with open(snapshot / "input", "rb") as given:
        os.dup2(given.fileno(), 0)
    os.unlink(snapshot / "input")  # which may hold secrets
    os.chdir(snapshot / "work")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execve(BINARY, ["lockstep", *sys.argv[1:]], environment)

"""The program behind $LOCKSTEP_TESTBED.

A process cannot enter the PID namespace of a sibling, so it asks the rack, which is above them
all. A request is the three standard streams and a line of JSON. Each further byte is a signal
for the command, and the reply is its exit status.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path


def exit_status(returncode: int) -> int:
    """Reports death by a signal as a shell does."""
    return returncode if returncode >= 0 else 128 - returncode


def request(directory: Path, args: list[str]) -> int:
    with socket.socket(socket.AF_UNIX) as rack:
        rack.connect(str(directory / "rack.sock"))
        socket.send_fds(rack, [b"\0"], [0, 1, 2])
        message = {"args": args, "env": dict(os.environ), "cwd": os.getcwd()}
        rack.sendall(json.dumps(message).encode() + b"\n")
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM:
            signal.signal(number, lambda number, _: rack.send(bytes([number])))
        reply = rack.recv(1)
        return reply[0] if reply else 1


if __name__ == "__main__":
    sys.exit(request(Path(sys.argv[1]), sys.argv[2:]))

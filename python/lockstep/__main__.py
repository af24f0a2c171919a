"""``python -m lockstep``: this process becomes the binary."""

import os
import signal
import sys

from lockstep._planner.binary import find_binary


def main() -> None:
    try:
        binary = find_binary()
    except FileNotFoundError as error:
        sys.exit(f"lockstep: {error}")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    # `run` gives the ranks the Python that lies beside the name it was started under.
    os.execv(binary, [os.path.join(os.path.dirname(sys.executable), "lockstep"), *sys.argv[1:]])


if __name__ == "__main__":
    main()

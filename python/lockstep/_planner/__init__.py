"""The one way from Python to the planners, which are in the Go binary."""

from lockstep._planner.binary import find_binary
from lockstep._planner.calls import Answer, ask, bytes_in, solve

__all__ = ["Answer", "ask", "bytes_in", "find_binary", "solve"]

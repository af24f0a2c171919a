"""Notices when this process has been suspended, whether by a signal or by a frozen cgroup."""

from __future__ import annotations

import functools
import threading
import time

NAP = 0.25  # seconds; up to so much of a pause goes unnoticed
SHORTEST_PAUSE = 1  # second; a busy machine delays a thread by less


class Pauses:
    """A pause is a time in which neither the observer's thread nor the main thread ran.

    The observer is also late when native code holds the interpreter lock, but the main thread then
    uses CPU time.
    """

    def __init__(self) -> None:
        self.cpu_time = time.process_time
        if hasattr(time, "pthread_getcpuclockid"):
            clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
            self.cpu_time = functools.partial(time.clock_gettime, clock)
        self.found: list[list[int]] = []  # starts and ends, in microseconds
        self.restart()

    def restart(self) -> None:
        """Leave out the time since the last check."""
        self.checked, self.used = time.time(), self.cpu_time()

    def check(self) -> None:
        """Record a pause if there was one since the last check, which was due within one nap."""
        checked, used = self.checked, self.used
        self.restart()
        if self.checked - checked > SHORTEST_PAUSE and self.used - used < 2 * NAP:
            self.found.append([int((checked + NAP) * 1e6), int(self.checked * 1e6)])

    def take(self) -> list[list[int]]:
        self.check()
        found, self.found = self.found, []
        return found

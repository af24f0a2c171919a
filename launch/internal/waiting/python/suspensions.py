"""Notices when this process has been suspended, whether by a signal or by a frozen cgroup."""

from __future__ import annotations

import functools
import threading
import time

# How often the observer's thread wakes up. Up to this much of each suspension goes unnoticed.
POLL_SECONDS = 0.25
# The shortest gap between two polls that counts. A busy machine delays a thread by less than this.
MIN_SUSPENSION_SECONDS = 1
# The most CPU time that the main thread can use in a gap that is a suspension. The thread may run
# for up to one poll before the suspension begins, and briefly after it ends.
MAX_CPU_SECONDS = 2 * POLL_SECONDS


class SuspensionDetector:
    """Finds the times in which neither the observer's thread nor the main thread ran.

    The observer's thread is also late when native code holds the interpreter lock. That differs
    from a suspension in that the main thread then uses CPU time.
    """

    def __init__(self) -> None:
        self.cpu_time = time.process_time
        if hasattr(time, "pthread_getcpuclockid"):  # macOS has no clock for a single thread.
            clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
            self.cpu_time = functools.partial(time.clock_gettime, clock)
        self.found: list[list[int]] = []
        self.reset()

    def reset(self) -> None:
        """Measure the next gap from now, and so ignore the time since the last poll."""
        self.last_poll, self.last_cpu_time = time.time(), self.cpu_time()

    def poll(self) -> None:
        """Record a suspension if there was one since the last poll."""
        previous_poll, previous_cpu_time = self.last_poll, self.last_cpu_time
        self.reset()
        gap, cpu_seconds = self.last_poll - previous_poll, self.last_cpu_time - previous_cpu_time
        if gap > MIN_SUSPENSION_SECONDS and cpu_seconds < MAX_CPU_SECONDS:
            start, end = previous_poll + POLL_SECONDS, self.last_poll
            self.found.append([int(start * 1e6), int(end * 1e6)])

    def take(self) -> list[list[int]]:
        """Return the start and end of each suspension since the last call, in microseconds."""
        self.poll()
        found, self.found = self.found, []
        return found

"""Tells the launcher, once a second, what this rank has called and what it is waiting for.

Each second is one tick, and each tick writes one report. report.go describes the format.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import fcntl
import json
import math
import os
import signal
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from .recorders import Recorders, count_groups_made
from .suspensions import POLL_SECONDS, SuspensionDetector
from .threads import ThreadState, ThreadTracker, describe_stack, describe_traceback

if TYPE_CHECKING:
    from .recorders import Call, Report

TICK_SECONDS = 1  # This must equal TickInterval in watcher.go.
# Reading a recorder holds the interpreter lock, and so stops the rank. The observer reads seldom
# enough to stay within this share of the time, but at least once in MAX_TICKS_PER_READING ticks.
MAX_READING_SHARE = 0.004
MAX_TICKS_PER_READING = 8
# A rank that has issued no operation for this many ticks may be stuck, so it is read at once.
IDLE_TICKS_BEFORE_READING = 2
# This bounds the size of a report. The launcher uses mainly the oldest call.
MAX_PENDING_CALLS = 64

C10D_MODULE = "torch.distributed.distributed_c10d"
# If the rank uses a PackedLoader, this module holds the loader's timings in a dict named "totals".
LOADER_TOTALS_MODULE = "lockstep._data.meter"
# These functions wait until all members have called them, but no recorder lists them.
UNRECORDED_FUNCTIONS = ("init_process_group", "new_group", "monitored_barrier")


class Observer:
    """Writes the reports of one rank.

    Args:
        pipe: The file descriptor to write the reports to.
        rank: The rank's number in the launcher's world.
        world_size: The size of the launcher's world.
    """

    def __init__(self, pipe: int, rank: int, world_size: int) -> None:
        self.pipe, self.pid = pipe, os.getpid()
        self.rank, self.world_size = rank, world_size
        self.renumbered = False  # whether the script has made a world with other numbers
        self.lock, self.stopped = _thread.allocate_lock(), False
        self.recorders, self.threads = Recorders(), ThreadTracker()
        self.suspensions = SuspensionDetector()
        # A recorder's status is cheap to get, and changes whenever an operation starts or ends.
        self.status: Any = None
        self.status_at_last_reading: Any = None
        self.idle_ticks = 0  # since the status last changed
        self.ticks_per_reading = 1

    def run(self) -> None:
        """Write a report at each tick, until the observer is stopped.

        Ticks fall on the clock's whole seconds. So all ranks pause for their reports at the same
        moment, rather than delaying each other in turn.
        """
        last_tick = time.time() // TICK_SECONDS
        while True:
            time.sleep(POLL_SECONDS - time.time() % POLL_SECONDS)
            with self.lock:
                if self.stopped:
                    return
                with suppress(Exception):  # A failure of the observer must never stop training.
                    self.suspensions.poll()
                    if time.time() // TICK_SECONDS != last_tick:
                        try:
                            self.write_report(final=False)
                        finally:
                            last_tick = time.time() // TICK_SECONDS

    def stop(self) -> None:
        """Write the final report, unless this process is a forked child of the rank."""
        if os.getpid() == self.pid:
            with self.lock, suppress(Exception):
                self.stopped = True
                self.write_report(final=True)

    def write_report(self, final: bool) -> None:
        report: Report = {"final": final, "groups": {}, "arrived": {}, "done": {}}
        c10d: Any = sys.modules.get(C10D_MODULE)
        # The main thread may be in the middle of importing the module.
        joined = bool(c10d and hasattr(c10d, "get_world_size") and c10d.is_initialized())
        # The main thread may destroy a group at any moment. The stacks are reported even then.
        with suppress(Exception):
            if joined:
                own_numbers = c10d.get_rank(), c10d.get_world_size()
                self.renumbered = own_numbers != (self.rank, self.world_size)
            if joined or (final and c10d):
                self.recorders.discover(c10d)
        with suppress(Exception):
            self.read_recorders(report, final)
        if self.renumbered:
            report.update(groups={}, arrived={}, done={})

        if final:
            report["stack"] = describe_traceback(getattr(sys, "last_traceback", None))
        else:
            with suppress(Exception):
                self.describe_threads(report)
        report.update(
            joined=joined,
            directory=os.getcwd(),
            loader=getattr(sys.modules.get(LOADER_TOTALS_MODULE), "totals", None),
            renumbered=self.renumbered,
            unrecorded=sorted(self.recorders.unrecorded),
            missing_names=sorted(self.recorders.missing_names),
            suspensions=self.suspensions.take(),
            sent=time.time_ns() // 1000,
        )
        with open(self.pipe, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(report, separators=(",", ":")).encode() + b"\n")
        # If the pipe was full, it has blocked only this thread, which is not a suspension.
        self.suspensions.reset()

    def read_recorders(self, report: Report, final: bool) -> None:
        """Read the recorders into the report, if a reading is due or the rank may be stuck."""
        self.idle_ticks += 1
        status = [recorder.read_header().get("pg_status") for recorder in self.recorders]
        if status != self.status:
            self.status, self.idle_ticks = status, 0
        changed = status != self.status_at_last_reading
        may_have_news = changed or bool(self.recorders.unfinished()) or not any(status)
        due = round(time.time() / TICK_SECONDS) % self.ticks_per_reading == 0
        may_be_stuck = changed and self.idle_ticks >= IDLE_TICKS_BEFORE_READING
        if final or (due and may_have_news) or may_be_stuck:
            self.status_at_last_reading, start = status, time.thread_time()
            for recorder in self.recorders:
                recorder.read_into(report)
            self.ticks_per_reading = ticks_per_reading(time.thread_time() - start)
        for operation in self.recorders.unfinished():
            operation.seconds += TICK_SECONDS

    def describe_threads(self, report: Report) -> None:
        """Add the rank's stack, the exception that it is handling, and the calls it waits in."""
        main, thread = self.threads.sample()
        if self.idle_ticks or thread.still_ticks or self.recorders.unfinished():
            report["stack"] = describe_stack(thread.stack)
        report["handling"] = self.threads.describe_handled_exception(thread)
        if thread.still_ticks:
            calls = self.blocking_calls(thread)
            # A background thread may sit in a receive for the whole job, without holding it up.
            if thread is not main and not main.is_waiting_for_a_thread():
                calls = [call for call in calls if not call["p2p"]]
            report["pending"] = calls[:MAX_PENDING_CALLS]

    def blocking_calls(self, thread: ThreadState) -> list[Call]:
        """Return the calls that may be holding up a thread that stands still, oldest first."""
        seconds, frame = thread.still_ticks * TICK_SECONDS, thread.c10d_frame
        unfinished = [] if self.renumbered else self.recorders.unfinished()

        # An operation on a GPU holds up the thread at whichever line next needs a result.
        operations = [op for op in unfinished if op.backend != "gloo"] if uses_gpu() else []
        if thread.is_sleeping() and not thread.is_in_waiting_code():
            operations = []
        elif not frame and thread.is_in_waiting_code():
            operations = unfinished
        elif frame and not operations and frame.f_code.co_name not in UNRECORDED_FUNCTIONS:
            own_or_unknown = (str(thread.ident), None)
            operations = [op for op in unfinished if op.is_latest and op.thread in own_or_unknown]

        calls = []
        for op in operations:
            # A receive may be posted long before it is needed, so it counts only in an idle rank.
            limit = self.idle_ticks * TICK_SECONDS if op.call["p2p"] and not frame else seconds
            calls.append({**op.call, "seconds": min(op.seconds, seconds, limit)})
        if frame and not calls:
            return [{**self.describe_unrecorded_call(frame), "seconds": seconds}]
        if frame and len(calls) == 1 and not calls[0]["p2p"]:
            calls[0]["arguments"] = calls[0]["arguments"] or describe_root_rank(frame)
        return calls

    def describe_unrecorded_call(self, frame: FrameType) -> Call:
        """Describe a call that no recorder has listed, from the arguments in its frame."""
        function = frame.f_code.co_name
        p2p = function.startswith(("send", "recv"))
        call = {"name": function, "peer": -1, "p2p": p2p, "arguments": describe_root_rank(frame)}
        with suppress(Exception):  # The call is then reported without its members.
            arguments, c10d = frame.f_locals, sys.modules[C10D_MODULE]
            members = None
            if function == "init_process_group":
                size = arguments["world_size"]
                if (size if size > 0 else int(os.environ["WORLD_SIZE"])) == self.world_size:
                    members = range(self.world_size)
            elif self.renumbered:
                return call
            elif function == "new_group":
                members = arguments["ranks"] or range(self.world_size)
                call["seq"] = count_groups_made(c10d) - 1
            elif function == "monitored_barrier":
                members = c10d.get_process_group_ranks(arguments["group"] or c10d.GroupMember.WORLD)
            call["members"] = members and sorted(map(int, members))
        return call


def ticks_per_reading(reading_seconds: float) -> int:
    """Return how often to read recorders that took this long to read.

    The result is a power of two, so that ranks with different results still read at the same ticks.
    """
    ticks = max(reading_seconds / MAX_READING_SHARE / TICK_SECONDS, 1)
    return min(1 << math.ceil(math.log2(ticks)), MAX_TICKS_PER_READING)


def uses_gpu() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())


def describe_root_rank(frame: FrameType) -> str:
    """Name the source or destination of a call such as broadcast, which recorders leave out."""
    arguments = frame.f_locals
    for name in "src", "dst", "group_src", "group_dst":
        if isinstance(arguments.get(name), int):
            return f"with {name}={arguments[name]}"
    return ""


def enable_stack_dumps(pipe: int) -> None:
    """Have Python write the stack to a pipe on SIGURG and on a crash.

    faulthandler needs no interpreter lock, so it works even when the observer's thread cannot run.
    The launcher uses SIGURG because that signal does nothing to a process which has no handler.
    """
    faulthandler.register(signal.SIGURG, pipe, all_threads=False)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGURG))
    with suppress(OSError), open("/proc/self/status") as status:
        caught_signals = int(status.read().partition("SigCgt:")[2].split()[0], 16)
        # A JVM in the process, or the user's own faulthandler, may handle crashes already.
        if not caught_signals >> (signal.SIGSEGV - 1) & 1:
            faulthandler.enable(pipe, all_threads=False)


def start(rank: int, world_size: int) -> None:
    """Start the observer's thread.

    Raises:
        OSError: If another process of this rank has an observer already.
    """
    directory = os.path.dirname(__file__)
    reports = os.open(os.path.join(directory, "reports"), os.O_WRONLY)
    fcntl.lockf(reports, fcntl.LOCK_EX | fcntl.LOCK_NB)
    enable_stack_dumps(os.open(os.path.join(directory, "stacks"), os.O_WRONLY))

    observer = Observer(reports, rank, world_size)
    atexit.register(observer.stop)
    # The threading module does not know of this thread, so the script never sees or joins it.
    _thread.start_new_thread(observer.run, ())

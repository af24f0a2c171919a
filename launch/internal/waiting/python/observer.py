"""Tells the launcher, once a second, what this rank has called and what it is waiting for.

note.go describes what it writes.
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
from typing import Any

from .pauses import NAP, Pauses
from .recorders import Note, Recorders
from .threads import Thread, Threads, frames_of, raised_at

BEAT = 1  # second
READING_SHARE = 0.004  # of the time, for reading a recorder; that stops the rank
MAX_PENDING = 64
C10D = "torch.distributed.distributed_c10d"
# These wait until all members have come, and no recorder sees them.
UNRECORDED = ("init_process_group", "new_group", "monitored_barrier")


class Observer:
    def __init__(self, notes: int, rank: int, size: int) -> None:
        self.notes, self.process = notes, os.getpid()
        self.rank, self.size = rank, size  # as the launcher numbers its world
        self.renumbered = False  # the script has made a world with other numbers
        self.lock, self.stopped = _thread.allocate_lock(), False
        self.recorders, self.threads = Recorders(), Threads()
        self.pauses = Pauses()
        self.status: Any = None
        self.read_status: Any = None
        self.idle = 0  # beats since the status changed
        self.interval = 1  # beats between readings

    def run(self) -> None:
        """Beat on the clock's seconds, so that all ranks are stopped at once and not in turn."""
        second = time.time() // BEAT
        while True:
            time.sleep(NAP - time.time() % NAP)
            with self.lock:
                if self.stopped:
                    return
                with suppress(Exception):  # no failure of ours may stop training
                    self.pauses.check()
                    if time.time() // BEAT != second:
                        try:
                            self.beat(final=False)
                        finally:
                            second = time.time() // BEAT

    def stop(self) -> None:
        if os.getpid() == self.process:
            with self.lock, suppress(Exception):
                self.stopped = True
                self.beat(final=True)

    def beat(self, final: bool) -> None:
        note: Note[str, Any] = {"final": final, "groups": {}, "arrived": {}, "done": {}}
        c10d: Any = sys.modules.get(C10D)
        joined = bool(c10d and hasattr(c10d, "get_world_size") and c10d.is_initialized())
        with suppress(Exception):  # the recorders are private to PyTorch; stacks work without them
            if joined:
                self.renumbered = (c10d.get_rank(), c10d.get_world_size()) != (self.rank, self.size)
            if joined or final:
                self.recorders.discover(c10d)
        with suppress(Exception):
            self.read(note, final)
        if self.renumbered:
            note.update(groups={}, arrived={}, done={})

        if final:
            note["stack"] = raised_at(getattr(sys, "last_traceback", None))
        else:
            with suppress(Exception):
                self.describe_threads(note)
        meter = sys.modules.get("lockstep._data.meter")
        note.update(loader=getattr(meter, "totals", None), directory=os.getcwd())
        note.update(renumbered=self.renumbered, unrecorded=sorted(self.recorders.unrecorded))
        note.update(joined=joined, pauses=self.pauses.take(), sent=time.time_ns() // 1000)
        with open(self.notes, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(note, separators=(",", ":")).encode() + b"\n")
        self.pauses.restart()  # a full pipe holds up this thread alone

    def read(self, note: Note[str, Any], final: bool) -> None:
        """Read the recorders if there is news, and either it is time or the rank has gone quiet."""
        self.idle += 1
        status = [recorder.header().get("pg_status") for recorder in self.recorders]
        if status != self.status:
            self.status, self.idle = status, 0
        due = round(time.time() / BEAT) % self.interval == 0
        news = status != self.read_status
        unfinished = any(recorder.open for recorder in self.recorders)
        if final or (due and (news or unfinished or not any(status))) or (news and self.idle >= 2):
            self.read_status, start = status, time.thread_time()
            for recorder in self.recorders:
                recorder.read(note)
            beats = (time.thread_time() - start) / READING_SHARE / BEAT
            self.interval = 2 ** min(math.ceil(math.log2(max(beats, 1))), 3)
        for recorder in self.recorders:
            for operation in recorder.open.values():
                operation.seconds += BEAT

    def describe_threads(self, note: Note[str, Any]) -> None:
        main, thread = self.threads.look()
        if self.idle or thread.beats or any(recorder.open for recorder in self.recorders):
            note["stack"] = frames_of(thread.stack)
        note["handling"] = self.threads.handled(thread)
        if thread.beats:
            calls = self.awaited(thread)
            if thread is not main and not main.waits_for_a_thread():  # it may be a listener
                calls = [call for call in calls if not call["p2p"]]
            note["pending"] = calls[:MAX_PENDING]

    def awaited(self, thread: Thread) -> list[dict[str, Any]]:
        """Return the calls that may be holding up a thread that stands still, oldest first."""
        seconds, frame = thread.beats * BEAT, thread.c10d
        unfinished = [op for recorder in self.recorders for op in recorder.open.values()]
        if self.renumbered:
            unfinished = []

        # An operation on a GPU holds up the host at whichever line next needs a result.
        operations = [op for op in unfinished if op.backend != "gloo"] if uses_gpu() else []
        if thread.sleeps() and not thread.waits():
            operations = []
        elif not frame and thread.waits():
            operations = unfinished
        elif frame and not operations and frame.f_code.co_name not in UNRECORDED:
            own = (None, str(thread.ident))
            operations = [op for op in unfinished if op.latest and op.thread in own]

        calls = []
        for op in operations:
            # A receive may be posted long before it is needed, so it counts only in an idle rank.
            limit = self.idle * BEAT if op.call["p2p"] and not frame else seconds
            calls.append({**op.call, "seconds": min(op.seconds, seconds, limit)})
        if frame and not calls:
            return [{**self.read_call(frame), "seconds": seconds}]
        if frame and len(calls) == 1 and not calls[0]["p2p"]:
            calls[0]["arguments"] = calls[0]["arguments"] or root_of(frame)
        return calls

    def read_call(self, frame: FrameType) -> dict[str, Any]:
        """Describe a call that no recorder has seen, from the function's arguments."""
        function = frame.f_code.co_name
        p2p = function.startswith(("send", "recv"))
        call = {"call": function, "peer": -1, "p2p": p2p, "arguments": root_of(frame)}
        with suppress(Exception):  # the members then stay unknown
            arguments, c10d = frame.f_locals, sys.modules[C10D]
            members = None
            if function == "init_process_group":
                size = arguments["world_size"]
                if (size if size > 0 else int(os.environ["WORLD_SIZE"])) == self.size:
                    members = range(self.size)
            elif self.renumbered:
                return call
            elif function == "new_group":
                members = arguments["ranks"] or range(self.size)
                call["seq"] = c10d._world.group_count - 1
            elif function == "monitored_barrier":
                members = c10d.get_process_group_ranks(arguments["group"] or c10d.GroupMember.WORLD)
            call["members"] = members and sorted(map(int, members))
        return call


def uses_gpu() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())


def root_of(frame: FrameType) -> str:
    """Name the source or destination of a call such as broadcast, which recorders leave out."""
    arguments = frame.f_locals
    for name in "src", "dst", "group_src", "group_dst":
        if isinstance(arguments.get(name), int):
            return f"with {name}={arguments[name]}"
    return ""


def start(rank: int, size: int) -> None:
    here = os.path.dirname(__file__)
    notes = os.open(os.path.join(here, "notes"), os.O_WRONLY)
    fcntl.lockf(notes, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a rank's first process speaks for it

    # These need no interpreter lock. SIGURG does nothing to a process that has no handler.
    dumps = os.open(os.path.join(here, "dumps"), os.O_WRONLY)
    faulthandler.register(signal.SIGURG, dumps, all_threads=False)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGURG))
    with suppress(OSError), open("/proc/self/status") as status:
        caught = int(status.read().partition("SigCgt:")[2].split()[0], 16)
        if not caught >> (signal.SIGSEGV - 1) & 1:  # as it is by a JVM, or by the user's wish
            faulthandler.enable(dumps, all_threads=False)

    observer = Observer(notes, rank, size)
    atexit.register(observer.stop)
    _thread.start_new_thread(observer.run, ())

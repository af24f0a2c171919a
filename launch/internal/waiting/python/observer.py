"""Tells the launcher, once a second, what PyTorch's flight recorder has seen in this rank.

It needs only the standard library. note.go describes what it writes.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import fcntl
import json
import math
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

BEAT = 1  # second
READING_SHARE = 0.004  # of the time, for reading a recorder; that stops the rank
MAX_FRAMES = 40
RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
C10D = "torch.distributed.distributed_c10d"

Entry = dict  # of the recorder
Note = dict


class Recorder:
    """Follows one backend's recorder, which holds the last 2,000 operations."""

    def __init__(self, backend: str, dump: Any) -> None:
        self.backend, self.dump = backend, dump
        self.read_up_to = -1
        self.open: dict[int, Entry[str, Any]] = {}  # unfinished, by id
        self.groups: set[str] = set()
        self.calls: Counter[str] = Counter()
        self.started = False

    def status(self) -> Any:
        """Return something that changes with each operation, in some microseconds."""
        return pickle.loads(self.dump(False, False, False)).get("pg_status")

    def read(self, note: Note[str, Any]) -> None:
        trace = pickle.loads(self.dump(True, False, False))
        entries, before, self.open = trace.get("entries", []), self.open, {}
        for i, entry in enumerate(entries):
            number, name = entry["record_id"], entry["process_group"][0]
            if number <= self.read_up_to and number not in before:
                continue
            group, seq = f"{self.backend} group {name}", entry["collective_seq_id"]
            if group not in self.groups and name in trace["pg_config"]:
                self.groups.add(group)
                note["groups"][group] = json.loads(trace["pg_config"][name]["ranks"])
            if number > self.read_up_to and not entry["is_p2p"]:
                note["arrived"][group] = seq
                self.started = self.started or self.repeats(entry)
            if not entry["retired"] and entry["state"] != "completed":
                self.open[number] = before.get(number) or describe(entry, group)
            elif self.started and not entry["is_p2p"]:
                times = self.times(entry, entries[i + 1 : i + 2])
                note["done"].setdefault(group, []).append([seq, *times])
        if entries:
            self.read_up_to = entries[-1]["record_id"]

    def repeats(self, entry: Entry[str, Any]) -> bool:
        """Start-up is over once a reduction comes again, or anything else for the eighth time."""
        call = f"{entry['profiling_name']} {entry['input_sizes']}"
        self.calls[call] += 1
        return self.calls[call] >= (2 if "reduce" in call else 8)

    def times(self, entry: Entry[str, Any], following: list[Entry[str, Any]]) -> list[int]:
        """Return in microseconds when it was called, how long it took and when the next came."""
        called, ended = entry["time_created_ns"], entry["time_discovered_completed_ns"]
        took = ended - called if ended and self.backend == "gloo" else -1  # NCCL's ends are late
        until = following[0]["time_created_ns"] - called if following else -1
        return [called // 1000, took // 1000, until // 1000]


def describe(entry: Entry[str, Any], group: str) -> dict[str, Any]:
    call = entry["profiling_name"].partition(":")[2]
    peer = re.search(r"(?:->|<-)(\d+)", call)
    return {
        "group": group,
        "seq": entry["collective_seq_id"],
        "call": call.split(" ")[0],
        "sizes": str(entry["input_sizes"])[:200] if "reduce" in call else "",
        "peer": int(peer[1]) if peer else -1,
        "p2p": entry["is_p2p"],
        "seconds": 0,
    }


def frames_of(walk: Any) -> list[dict[str, Any]]:
    return [
        {"file": frame.f_code.co_filename, "line": line, "function": frame.f_code.co_name}
        for frame, line in walk
    ]


class Observer:
    def __init__(self, notes: int) -> None:
        self.notes, self.process = notes, os.getpid()
        self.main = threading.main_thread().ident or 0
        self.lock, self.stopped = _thread.allocate_lock(), False
        self.recorders: list[Recorder] = []
        self.status: Any = None
        self.read_status: Any = None
        self.idle = 0  # beats since the status changed
        self.interval = 1  # beats between readings

    def run(self) -> None:
        """Beat on the clock's seconds, so that all ranks are stopped at once and not in turn."""
        while True:
            time.sleep(BEAT - time.time() % BEAT)
            with self.lock:
                if self.stopped:
                    return
                with suppress(Exception):  # no failure of ours may stop training
                    self.beat(final=False)

    def stop(self) -> None:
        if os.getpid() == self.process:
            with self.lock, suppress(Exception):
                self.stopped = True
                self.beat(final=True)

    def beat(self, final: bool) -> None:
        note: Note[str, Any] = {"final": final, "groups": {}, "arrived": {}, "done": {}}
        c10d = sys.modules.get(C10D)
        joined = bool(c10d and hasattr(c10d, "get_world_size") and c10d.is_initialized())
        if not self.recorders and (joined or final):
            native = sys.modules["torch._C._distributed_c10d"]
            found = {backend: getattr(native, dump, None) for backend, dump in RECORDERS.items()}
            self.recorders = [Recorder(backend, dump) for backend, dump in found.items() if dump]
        with suppress(Exception):  # the recorder is private to PyTorch; stacks work without it
            self.read(note, final)

        note["pending"] = [call for r in self.recorders for call in r.open.values()][:64]
        for call in note["pending"]:
            call["seconds"] += BEAT
        if final:
            raised = traceback.walk_tb(getattr(sys, "last_traceback", None))
            note["stack"] = frames_of(raised)[::-1][:MAX_FRAMES]
        elif self.idle or note["pending"]:
            frame = sys._current_frames().get(self.main)
            frames = frames_of(traceback.walk_stack(frame)) if frame else []
            note["stack"] = (
                frames[: MAX_FRAMES // 2] + frames[MAX_FRAMES // 2 :][-MAX_FRAMES // 2 :]
            )
        meter = sys.modules.get("lockstep._packing.meter")
        note.update(loader=getattr(meter, "totals", None), directory=os.getcwd())
        note.update(joined=joined, idle=self.idle * BEAT, sent=time.time_ns() // 1000)
        with open(self.notes, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(note, separators=(",", ":")).encode() + b"\n")

    def read(self, note: Note[str, Any], final: bool) -> None:
        """Read the recorders if there is news, and either it is time or the rank has gone quiet."""
        self.idle += 1
        status = [recorder.status() for recorder in self.recorders]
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


def start() -> None:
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

    observer = Observer(notes)
    atexit.register(observer.stop)
    _thread.start_new_thread(observer.run, ())


start()

"""Reads PyTorch's flight recorders, which list a rank's recent collectives, sends and receives.

Each backend has its own recorder. PyTorch has no public interface to the recorders or to its list
of process groups, so this file holds all of PyTorch's private names that the observer uses. They
are tested with torch 2.16. If one is missing, training goes on, and the launcher prints a warning.
"""

from __future__ import annotations

import functools
import json
import pickle
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Entry = dict[str, Any]  # one operation, as a flight recorder lists it
    Report = dict[str, Any]  # as report.go describes it
    Call = dict[str, Any]  # as report.go describes it

# Start-up is over once the same call has been made this many times. Each training step repeats its
# reductions, whereas start-up also repeats other calls, such as one broadcast for each layer.
REDUCTIONS_AFTER_STARTUP = 2
OTHER_CALLS_AFTER_STARTUP = 8
# This bounds the description of a call's tensor sizes, since a coalesced call can have thousands.
MAX_ARGUMENT_CHARACTERS = 200


@dataclass
class Operation:
    """An operation that has not finished.

    Attributes:
        call: The operation as it is reported to the launcher.
        backend: The name of the backend that runs the operation.
        thread: The id of the thread that issued the operation. Older recorders do not give it.
        is_latest: Whether that thread has issued no other operation since.
        seconds: How long ago that thread last issued any operation.
    """

    call: Call
    backend: str
    thread: str | None
    is_latest: bool = True
    seconds: int = 0


class Recorder:
    """Follows the flight recorder of one backend, which holds the last 2,000 operations."""

    def __init__(self, backend: str, dump: Any) -> None:
        self.backend, self.dump = backend, dump
        self.last_read_id = -1
        self.unfinished: dict[int, Operation] = {}  # by the recorder's id
        self.reported_members: dict[str, str] = {}  # by group, what the launcher has been told
        self.startup_calls: Counter[str] = Counter()
        self.startup_is_over = False

    def read_header(self) -> Any:
        """Return the recorder's trace without its entries, which takes only microseconds."""
        return pickle.loads(self.dump(False, False, False))

    def read_into(self, report: Report) -> None:
        """Add the groups, calls and finished collectives that are new since the last reading."""
        trace = pickle.loads(self.dump(True, False, False))
        entries, was_unfinished, self.unfinished = trace.get("entries", []), self.unfinished, {}
        latest_ids = {}  # by thread, the id of its last new entry
        for i, entry in enumerate(entries):
            record_id, name = entry["record_id"], entry["process_group"][0]
            is_new = record_id > self.last_read_id
            if not is_new and record_id not in was_unfinished:
                continue
            group, seq = f"{self.backend} group {name}", entry["collective_seq_id"]
            members = trace["pg_config"].get(name, {}).get("ranks")
            if members and members != self.reported_members.get(group):
                self.reported_members[group], report["groups"][group] = members, json.loads(members)
            if is_new:
                latest_ids[entry.get("thread_id")] = record_id
                if not entry["is_p2p"]:
                    report["arrived"][group] = seq
                    self.startup_is_over = self.startup_is_over or self.ends_startup(entry)
            if not entry["retired"] and entry["state"] != "completed":
                operation = was_unfinished.get(record_id) or self.make_operation(entry, group)
                self.unfinished[record_id] = operation
            elif self.startup_is_over and not entry["is_p2p"]:
                next_entry = entries[i + 1] if i + 1 < len(entries) else None
                report["done"].setdefault(group, []).append([seq, *self.times(entry, next_entry)])
        for record_id, operation in self.unfinished.items():
            if operation.thread in latest_ids:
                operation.is_latest = latest_ids[operation.thread] == record_id
                operation.seconds = 0
        if entries:
            self.last_read_id = entries[-1]["record_id"]

    def ends_startup(self, entry: Entry) -> bool:
        """Count a call, and return whether it has been made often enough to show a loop."""
        call = f"{entry['profiling_name']} {entry['input_sizes']}"
        self.startup_calls[call] += 1
        needed = REDUCTIONS_AFTER_STARTUP if "reduce" in call else OTHER_CALLS_AFTER_STARTUP
        return self.startup_calls[call] >= needed

    def times(self, entry: Entry, next_entry: Entry | None) -> list[int]:
        """Return when a collective was called, its duration, and the time until the next call.

        All three are in microseconds, and -1 stands for a time that is not known. Only gloo's
        durations are used, because NCCL notices the end of a collective some time after it.
        """
        called, ended = entry["time_created_ns"], entry["time_discovered_completed_ns"]
        duration = ended - called if ended and self.backend == "gloo" else -1
        until_next_call = next_entry["time_created_ns"] - called if next_entry else -1
        return [called // 1000, duration // 1000, until_next_call // 1000]

    def make_operation(self, entry: Entry, group: str) -> Operation:
        name = entry["profiling_name"].partition(":")[2]
        peer = re.search(r"(?:->|<-)(\d+)", name)
        sizes = str(entry["input_sizes"])[:MAX_ARGUMENT_CHARACTERS]
        call = {
            "group": group,
            "seq": entry["collective_seq_id"],
            "name": name.split(" ")[0],
            "arguments": sizes if "reduce" in name else "",  # Other calls' sizes may differ.
            "peer": int(peer[1]) if peer else -1,
            "p2p": entry["is_p2p"],
        }
        return Operation(call, self.backend, entry.get("thread_id"))


def find_recorder(backend: str) -> Recorder | None:
    """Return the recorder of the backend that has this name in C++, or None if PyTorch has none.

    NCCL's original backend is named "nccl" and has a function of its own. From torch 2.15, asking
    for "nccl" gives the backend named "nccl2", which is recorded by name like any other. Builds of
    PyTorch differ in which of these functions they have.
    """
    native = sys.modules["torch._C._distributed_c10d"]
    dump = getattr(native, "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace", None)
    if dump and backend not in ("gloo", "nccl"):
        records_by_name = hasattr(native, "FlightRecorderHook")
        dump = functools.partial(dump, backend=backend) if records_by_name else None
    return Recorder(backend, dump) if dump else None


def count_groups_made(c10d: Any) -> int:
    """Return how many process groups this rank has made or is making, including the world."""
    return int(c10d._world.group_count)


class Recorders:
    """The recorders of all backends that this rank has used.

    Attributes:
        unrecorded: The backends that the rank uses, but whose operations no recorder lists.
        missing_names: The error message for each private name that PyTorch has turned out to lack.
    """

    def __init__(self) -> None:
        self.by_backend: dict[str, Recorder | None] = {}
        self.checked: set[tuple[str, str]] = set()  # pairs of a group's name and a backend's name
        self.unrecorded: set[str] = set()
        self.missing_names: set[str] = set()

    def __iter__(self) -> Iterator[Recorder]:
        return (recorder for recorder in self.by_backend.values() if recorder)

    def unfinished(self) -> list[Operation]:
        """Return the operations that were unfinished at the last reading."""
        return [operation for recorder in self for operation in recorder.unfinished.values()]

    def add(self, backend: str) -> Recorder | None:
        """Return a backend's recorder, and follow it from now on."""
        if backend not in self.by_backend:
            self.by_backend[backend] = find_recorder(backend)
        return self.by_backend[backend]

    def discover(self, c10d: Any) -> None:
        """Add the recorders of new process groups, and find the backends that have no recorder."""
        # A short-lived group may be gone already, so the usual backends are always read.
        for backend in "gloo", "nccl", "nccl2":
            self.add(backend)
        try:
            for group, name in list(c10d._world.pg_names.items()):
                self.check_group(group, name, declared_backend=c10d._world.pg_map[group][0])
        except AttributeError as error:
            self.missing_names.add(str(error))

    def check_group(self, group: Any, name: str, declared_backend: str) -> None:
        if declared_backend == "fake":  # Such a group never communicates.
            return
        backends = {group._get_backend(device).name() for device in group._device_types}
        for backend in backends or {declared_backend}:
            if (name, backend) in self.checked:
                continue
            recorder = self.add(backend)
            if recorder and name in recorder.read_header().get("pg_config", {}):
                self.checked.add((name, backend))
            # NCCL's original backend tells its recorder about a group only at the first call.
            elif backend != "nccl" or group._get_sequence_number_for_group() > 1:
                self.checked.add((name, backend))
                self.unrecorded.add(backend)

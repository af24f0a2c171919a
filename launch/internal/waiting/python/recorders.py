"""Reads PyTorch's flight recorders, of which each backend has its own."""

from __future__ import annotations

import functools
import json
import pickle
import re
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

Entry = dict  # of the recorder
Note = dict


@dataclass
class Operation:
    """An operation that has not finished."""

    call: dict[str, Any]  # as the note has it
    backend: str
    thread: str | None  # that issued it; older recorders do not say
    latest: bool = True  # that thread has issued nothing since
    seconds: int = 0  # since that thread last issued anything


class Recorder:
    """Follows one backend's recorder, which holds the last 2,000 operations."""

    def __init__(self, backend: str, dump: Any) -> None:
        self.backend, self.dump = backend, dump
        self.read_up_to = -1
        self.open: dict[int, Operation] = {}  # by id
        self.groups: dict[str, str] = {}  # the members that the launcher has been told of
        self.calls: Counter[str] = Counter()
        self.started = False

    def header(self) -> Any:
        """Return the trace without its entries, which takes some microseconds."""
        return pickle.loads(self.dump(False, False, False))

    def read(self, note: Note[str, Any]) -> None:
        trace = pickle.loads(self.dump(True, False, False))
        entries, before, self.open = trace.get("entries", []), self.open, {}
        latest = {}  # the id of the last new entry, by thread
        for i, entry in enumerate(entries):
            number, name = entry["record_id"], entry["process_group"][0]
            if number <= self.read_up_to and number not in before:
                continue
            group, seq = f"{self.backend} group {name}", entry["collective_seq_id"]
            members = trace["pg_config"].get(name, {}).get("ranks")
            if members and members != self.groups.get(group):
                self.groups[group], note["groups"][group] = members, json.loads(members)
            if number > self.read_up_to:
                latest[entry.get("thread_id")] = number
                if not entry["is_p2p"]:
                    note["arrived"][group] = seq
                    self.started = self.started or self.repeats(entry)
            if not entry["retired"] and entry["state"] != "completed":
                self.open[number] = before.get(number) or self.describe(entry, group)
            elif self.started and not entry["is_p2p"]:
                times = self.times(entry, entries[i + 1 : i + 2])
                note["done"].setdefault(group, []).append([seq, *times])
        for number, operation in self.open.items():
            if operation.thread in latest:
                operation.latest, operation.seconds = latest[operation.thread] == number, 0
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

    def describe(self, entry: Entry[str, Any], group: str) -> Operation:
        name = entry["profiling_name"].partition(":")[2]
        peer = re.search(r"(?:->|<-)(\d+)", name)
        call = {
            "group": group,
            "seq": entry["collective_seq_id"],
            "call": name.split(" ")[0],
            "arguments": str(entry["input_sizes"])[:200] if "reduce" in name else "",
            "peer": int(peer[1]) if peer else -1,
            "p2p": entry["is_p2p"],
        }
        return Operation(call, self.backend, entry.get("thread_id"))


def find_recorder(backend: str) -> Recorder | None:
    """Return the recorder of the backend that has this name in C++, if PyTorch has one for it.

    NCCL's original backend is named "nccl" and has a function of its own. From torch 2.15, asking
    for "nccl" gives the backend named "nccl2", which is recorded by name like any other.
    """
    native = sys.modules["torch._C._distributed_c10d"]
    dump = getattr(native, "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace", None)
    if dump and backend not in ("gloo", "nccl"):
        by_name = hasattr(native, "FlightRecorderHook")
        dump = functools.partial(dump, backend=backend) if by_name else None
    return Recorder(backend, dump) if dump else None


class Recorders:
    """The recorders of all backends that this rank has used."""

    def __init__(self) -> None:
        self.by_backend: dict[str, Recorder | None] = {}
        self.checked: set[tuple[str, str]] = set()  # the names of a group and its backend
        self.unrecorded: set[str] = set()  # backends

    def __iter__(self) -> Any:
        return (recorder for recorder in self.by_backend.values() if recorder)

    def add(self, backend: str) -> Recorder | None:
        if backend not in self.by_backend:
            self.by_backend[backend] = find_recorder(backend)
        return self.by_backend[backend]

    def discover(self, c10d: Any) -> None:
        """Add the recorders of new process groups, and note the backends that are not recorded."""
        for backend in "gloo", "nccl", "nccl2":  # whose groups may be gone again already
            self.add(backend)
        for group, name in list(c10d._world.pg_names.items()):
            label = c10d._world.pg_map[group][0]
            backends = {group._get_backend(device).name() for device in group._device_types}
            for backend in backends or {label}:
                if label == "fake" or (name, backend) in self.checked:  # which never communicates
                    continue
                recorder = self.add(backend)
                if recorder and name in recorder.header().get("pg_config", {}):
                    self.checked.add((name, backend))
                # NCCL's original backend tells its recorder of a group only at the first call.
                elif backend != "nccl" or group._get_sequence_number_for_group() > 1:
                    self.checked.add((name, backend))
                    self.unrecorded.add(backend)

"""Asks the Go planner for the transfers, and splits its plan into one program for each rank."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lockstep._planner import solve
from lockstep._weightsync.layout import DTYPES, Box
from lockstep._weightsync.matching import Holders, Match

WAVE_BUCKETS = 4
"""A wave of whole weights holds at most this many buckets, unless it is a single weight."""

_MAXIMUM_OVER_WAVES = {"senders", "receivers", "largest_bucket", "busiest_rank"}
"""The figures of the summary that are the largest of any wave. The other figures are summed."""


class Part(NamedTuple):
    """A box of one weight in a bucket, with the dtype in which it travels."""

    name: str
    dtype: torch.dtype
    box: Box

    @property
    def nbytes(self) -> int:
        return math.prod(self.box.size) * self.dtype.itemsize


class Transfer(NamedTuple):
    """One bucket to or from a peer. A relay sends on a bucket that it has received itself."""

    bucket: int
    peer: int
    relay: bool


class Step(NamedTuple):
    """The send and the receive that a rank starts together."""

    send: Transfer | None
    receive: Transfer | None


class Wave(NamedTuple):
    """The buckets that a rank copies from itself in one wave, and its steps."""

    copies: list[int]
    steps: list[Step]

    @property
    def read(self) -> list[int]:
        """The buckets that this rank takes from its own weights."""
        return self.copies + [s.send.bucket for s in self.steps if s.send and not s.send.relay]

    @property
    def written(self) -> list[int]:
        """The buckets that this rank writes into its weights."""
        return self.copies + [s.receive.bucket for s in self.steps if s.receive]


@dataclass
class Program:
    """What one rank does in a plan."""

    summary: dict[str, int]
    buckets: dict[int, list[Part]]
    waves: list[Wave]

    @classmethod
    def from_json(cls, program: Any) -> "Program":
        buckets = {
            int(bucket): [Part(name, DTYPES[dtype], Box.of(*box)) for name, dtype, *box in parts]
            for bucket, parts in program["buckets"].items()
        }
        waves = [
            Wave(copies, [Step(*(end and Transfer(*end) for end in s)) for s in steps.values()])
            for copies, steps in program["waves"]
        ]
        return cls(program["summary"], buckets, waves)


def make_programs(matches: Sequence[Match], ranks: int, bucket_size: int) -> list[Any]:
    """Return each rank's program in JSON, with the peers that it exchanges with."""
    summary: dict[str, int] = {}
    programs: list[Any] = [
        {"summary": summary, "buckets": {}, "waves": [], "peers": {}} for _ in range(ranks)
    ]
    first = 0  # The planner numbers each wave's buckets from 0, and this makes the numbers unique.
    for wave in _waves(matches, WAVE_BUCKETS * bucket_size):
        plan = _plan(wave, bucket_size)
        buckets = [[_part(wave[p["tensor"]], p) for p in b["parts"]] for b in plan["buckets"]]
        copies: list[list[int]] = [[] for _ in programs]
        steps: list[dict[int, list[Transfer | None]]] = [{} for _ in programs]
        for copy in plan["copies"]:
            copies[copy["rank"]].append(first + copy["bucket"])
            programs[copy["rank"]]["buckets"][first + copy["bucket"]] = buckets[copy["bucket"]]
        for transfer in plan["transfers"]:
            bucket, ends = transfer["bucket"], (transfer["from"], transfer["to"])
            for side, (rank, peer) in enumerate([ends, ends[::-1]]):
                step = steps[rank].setdefault(transfer["step"], [None, None])
                step[side] = Transfer(first + bucket, peer, transfer["relay"])
                programs[rank]["buckets"][first + bucket] = buckets[bucket]
                programs[rank]["peers"][peer] = None
        for program, *own in zip(programs, copies, steps, strict=True):
            program["waves"].append(own)
        for key, figure in plan["summary"].items():
            before = summary.get(key, 0)
            summary[key] = max(before, figure) if key in _MAXIMUM_OVER_WAVES else before + figure
        first += len(buckets)
    return programs


def _waves(matches: Sequence[Match], limit: int) -> Iterator[list[Match]]:
    """Yield all weights that are written in place, and then the others in waves of limited size."""
    wave, bytes_left = [match for match in matches if not match.streamed], -1
    for match in (match for match in matches if match.streamed):
        size = math.prod(match.sent.shape) * match.received.dtype.itemsize
        if size > bytes_left:
            yield wave
            wave, bytes_left = [], limit
        wave.append(match)
        bytes_left -= size
    yield wave


def _part(match: Match, part: dict[str, Any]) -> Any:
    return match.name, str(match.received.dtype), part["start"], part["size"]


def _plan(matches: Sequence[Match], bucket_size: int) -> Any:
    if not matches:
        return {"buckets": [], "copies": [], "transfers": [], "summary": {}}
    # A weight that is received in two dtypes is two tensors to the planner.
    tensors = [
        {
            "name": f"{match.name} as {match.received.dtype}",
            "dtype": str(match.received.dtype),
            "shape": match.received.shape,
            "from": _shards(match.sent),
            "to": _shards(match.received),
        }
        for match in matches
    ]
    return solve("reshard", {"BucketSize": bucket_size}, json.dumps({"tensors": tensors}))


def _shards(holders: Holders) -> list[dict[str, Any]]:
    return [{"ranks": ranks, **box._asdict()} for box, ranks in holders.shards.items()]

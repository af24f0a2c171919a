"""Has the binary plan the transfers, and cuts the plan into one program for each rank."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lockstep._planner import bytes_in, solve
from lockstep._weightsync.matching import Holding, Match
from lockstep._weightsync.pieces import Box


class Part(NamedTuple):
    name: str
    dtype: torch.dtype
    box: Box

    @property
    def nbytes(self) -> int:
        return math.prod(self.box.size) * self.dtype.itemsize


class Transfer(NamedTuple):
    bucket: int
    peer: int
    relay: bool


@dataclass
class Step:
    send: Transfer | None = None
    receive: Transfer | None = None


@dataclass
class Program:
    """One rank's share of a plan."""

    summary: dict[str, int]
    buckets: dict[int, list[Part]] = field(default_factory=dict)
    copies: list[int] = field(default_factory=list)
    steps: dict[int, Step] = field(default_factory=dict)  # in order


def make_programs(matches: Sequence[Match], ranks: int, bucket_size: int | str) -> list[Program]:
    plan = _plan(matches, bucket_size)
    buckets = [
        [_part(matches[part["tensor"]], part) for part in bucket["parts"]]
        for bucket in plan["buckets"]
    ]
    programs = [Program(plan["summary"]) for _ in range(ranks)]
    for copy in plan["copies"]:
        program, bucket = programs[copy["rank"]], copy["bucket"]
        program.copies.append(bucket)
        program.buckets[bucket] = buckets[bucket]
    for transfer in plan["transfers"]:
        step, bucket, relay = transfer["step"], transfer["bucket"], transfer["relay"]
        sender, receiver = programs[transfer["from"]], programs[transfer["to"]]
        sender.steps.setdefault(step, Step()).send = Transfer(bucket, transfer["to"], relay)
        receiver.steps.setdefault(step, Step()).receive = Transfer(bucket, transfer["from"], relay)
        sender.buckets[bucket] = receiver.buckets[bucket] = buckets[bucket]
    return programs


def _part(match: Match, part: dict[str, Any]) -> Part:
    return Part(match.name, match.received.dtype, Box(tuple(part["start"]), tuple(part["size"])))


def _plan(matches: Sequence[Match], bucket_size: int | str) -> Any:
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
    options = {"BucketSize": bytes_in("bucket_size", bucket_size)}
    return solve("reshard", options, json.dumps({"tensors": tensors}))


def _shards(holding: Holding) -> list[dict[str, Any]]:
    return [{"ranks": ranks, **box._asdict()} for box, ranks in holding.shards.items()]

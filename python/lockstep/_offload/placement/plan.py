"""Asks the Go planner for the plan of a trace, and indexes the plan by step."""

import json
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any, Generic

from lockstep._offload.weight import AnyChunk, Chunk, SlotRequest, Trace
from lockstep._planner import solve

# The planner assumes that its earlier loads have happened, which is not so just after a plan is
# adopted or the model has departed from it. Chunks that the plan assumes to be in memory are
# therefore placed again this many steps before they are read. That costs no load if they are there.
_LOOKAHEAD_STEPS = 4


class Access(tuple[AnyChunk, ...]):
    """The chunks of a step of training, with what the planner should know of that step.

    Attributes:
        writes: The chunks that the step changes.
        overwrites: The changed chunks whose earlier contents the step does not need.
        work: How long the step takes, compared with the other steps.
    """

    writes: tuple[AnyChunk, ...]
    overwrites: tuple[AnyChunk, ...]
    work: int

    def __new__(
        cls,
        chunks: tuple[AnyChunk, ...],
        writes: tuple[AnyChunk, ...] = (),
        overwrites: tuple[AnyChunk, ...] = (),
        work: int = 0,
    ) -> "Access[AnyChunk]":
        step = super().__new__(cls, chunks)
        step.writes, step.overwrites, step.work = writes, overwrites, work
        return step


class Plan(Generic[AnyChunk]):
    """Says where chunks should be at each step of a trace.

    No list of placements assumes that the steps before it were followed, so the model can join a
    plan at any step.

    Attributes:
        trace: The steps that were planned.
        budget: How many bytes at the start of the arena the plan may use.
        align: Every offset is a multiple of this number.
        reads: For each step, the placements of the chunks that the step reads.
        prefetches: For each step, the placements of the chunks to load then for later steps.
        stores: For each step, the chunks to write back before the step's loads.
    """

    def __init__(self, trace: Trace[AnyChunk], budget: int, align: int) -> None:
        self.trace, self.budget, self.align = trace, budget, align
        self.reads: list[list[SlotRequest[AnyChunk]]] = []
        self.prefetches: list[list[SlotRequest[AnyChunk]]] = []
        self.stores: list[list[AnyChunk]] = []
        self._positions: dict[tuple[AnyChunk, ...], list[int]] = {}

        # docs/formats.md describes the planner's answer.
        plan = solve("offload", {"Budget": budget, "Align": align}, trace_as_json(trace))
        chunks = {chunk.name: chunk for step in trace for chunk in step}
        evicted = {name for step in plan["steps"] for name in step["evict"]}

        def placements(names: list[str], offsets: list[int]) -> dict[str, SlotRequest[AnyChunk]]:
            return {
                name: SlotRequest(chunks[name], offset, transient=name in evicted)
                for name, offset in zip(names, offsets, strict=True)
            }

        held = placements(plan["resident"], plan["offsets"])
        for position, (step, moves) in enumerate(zip(trace, plan["steps"], strict=True)):
            self.stores.append([chunks[name] for name in moves.get("store", ())])
            for name in moves["evict"]:
                del held[name]
            loads = placements(moves["load"], moves["offsets"])
            held.update(loads)
            upcoming = [trace[(position + i) % len(trace)] for i in range(1, _LOOKAHEAD_STEPS + 1)]
            assumed = {w.name: held[w.name] for later in upcoming for w in later if w.name in held}
            self.reads.append([held[chunk.name] for chunk in step])
            self.prefetches.append(list((assumed | loads).values()))
            self._positions.setdefault(step, []).append(position)

    def __contains__(self, step: tuple[AnyChunk, ...]) -> bool:
        return step in self._positions

    def find(self, step: tuple[AnyChunk, ...], start: int) -> int:
        """Return a step's first position in the trace from ``start`` on, wrapping at the end."""
        positions = self._positions[step]
        return positions[bisect_left(positions, start) % len(positions)]


def trace_as_json(trace: Trace[AnyChunk]) -> str:
    """Return a trace in the format that the planner reads."""
    tensors = {chunk.name: chunk.slot_size for step in trace for chunk in step}
    content: dict[str, Any] = {"tensors": tensors, "steps": _names(trace)}
    if accesses := [step for step in trace if isinstance(step, Access)]:
        content["writes"] = _names(step.writes for step in accesses)
        content["overwrites"] = _names(step.overwrites for step in accesses)
        content["work"] = [step.work for step in accesses]
    return json.dumps(content)


def _names(steps: Iterable[Iterable[Chunk]]) -> list[list[str]]:
    return [[chunk.name for chunk in step] for step in steps]

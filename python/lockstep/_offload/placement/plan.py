"""Asks the Go planner for the plan of a trace, and indexes the plan by step."""

import json
from bisect import bisect_left

from lockstep._offload.weight import SlotRequest, Step, Trace
from lockstep._planner import solve

# The planner assumes that its earlier loads have happened, which is not so just after a plan is
# adopted or the model has departed from it. Weights that the plan assumes to be in memory are
# therefore placed again this many steps before they are read. That costs no load if they are there.
_LOOKAHEAD_STEPS = 4


class Plan:
    """Says where weights should be at each step of a trace.

    No list of placements assumes that the steps before it were followed, so the model can join a
    plan at any step.

    Attributes:
        trace: The steps that were planned.
        budget: How many bytes at the start of the arena the plan may use.
        align: Every offset is a multiple of this number.
        reads: For each step, the placements of the weights that the step reads.
        prefetches: For each step, the placements of the weights to load then for later steps.
    """

    def __init__(self, trace: Trace, budget: int, align: int) -> None:
        self.trace, self.budget, self.align = trace, budget, align
        self.reads: list[list[SlotRequest]] = []
        self.prefetches: list[list[SlotRequest]] = []
        self._positions: dict[Step, list[int]] = {}

        # docs/formats.md describes the planner's answer.
        plan = solve("offload", {"Budget": budget, "Align": align}, trace_as_json(trace))
        weights = {weight.name: weight for step in trace for weight in step}
        evicted = {name for step in plan["steps"] for name in step["evict"]}

        def placements(names: list[str], offsets: list[int]) -> dict[str, SlotRequest]:
            return {
                name: SlotRequest(weights[name], offset, transient=name in evicted)
                for name, offset in zip(names, offsets, strict=True)
            }

        held = placements(plan["resident"], plan["offsets"])
        for position, (step, moves) in enumerate(zip(trace, plan["steps"], strict=True)):
            for name in moves["evict"]:
                del held[name]
            loads = placements(moves["load"], moves["offsets"])
            held.update(loads)
            upcoming = [trace[(position + i) % len(trace)] for i in range(1, _LOOKAHEAD_STEPS + 1)]
            assumed = {w.name: held[w.name] for later in upcoming for w in later if w.name in held}
            self.reads.append([held[weight.name] for weight in step])
            self.prefetches.append(list((assumed | loads).values()))
            self._positions.setdefault(step, []).append(position)

    def __contains__(self, step: Step) -> bool:
        return step in self._positions

    def find(self, step: Step, start: int) -> int:
        """Return a step's first position in the trace from ``start`` on, wrapping at the end."""
        positions = self._positions[step]
        return positions[bisect_left(positions, start) % len(positions)]


def trace_as_json(trace: Trace) -> str:
    """Return a trace in the format that the planner reads."""
    tensors = {weight.name: weight.slot_size for step in trace for weight in step}
    steps = [[weight.name for weight in step] for step in trace]
    return json.dumps({"tensors": tensors, "steps": steps})

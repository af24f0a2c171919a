"""Has the planner plan a trace, and lays the plan out step by step."""

import json
from bisect import bisect_left

from lockstep._offload.weight import Placement, Step, Trace
from lockstep._planner import solve

_LOOKAHEAD = 4  # steps by which to fetch a weight that the plan takes to be held, if it is not


class Plan:
    """Where weights should be at each step of ``trace``.

    ``reads[i]`` places the weights of step ``i``, and ``ahead[i]`` those of later steps. Neither
    assumes that the steps before were followed, so a plan can be joined anywhere.
    """

    def __init__(self, trace: Trace, budget: int, align: int) -> None:
        self.trace, self.budget, self.align = trace, budget, align
        self.reads: list[list[Placement]] = []
        self.ahead: list[list[Placement]] = []
        self._positions: dict[Step, list[int]] = {}

        plan = solve("offload", {"Budget": budget, "Align": align}, describe(trace))
        weights = {weight.name: weight for step in trace for weight in step}
        evicted = {name for step in plan["steps"] for name in step["evict"]}

        def placements(names: list[str], offsets: list[int]) -> dict[str, Placement]:
            pairs = zip(names, offsets, strict=True)
            return {name: Placement(weights[name], at, name in evicted) for name, at in pairs}

        held = placements(plan["resident"], plan["offsets"])
        for position, (step, moves) in enumerate(zip(trace, plan["steps"], strict=True)):
            for name in moves["evict"]:
                del held[name]
            loads = placements(moves["load"], moves["offsets"])
            held.update(loads)
            soon = [trace[(position + i) % len(trace)] for i in range(1, _LOOKAHEAD + 1)]
            due = {w.name: held[w.name] for later in soon for w in later if w.name in held}
            self.reads.append([held[weight.name] for weight in step])
            self.ahead.append(list((due | loads).values()))
            self._positions.setdefault(step, []).append(position)

    def __contains__(self, step: Step) -> bool:
        return step in self._positions

    def find(self, step: Step, start: int) -> int:
        """Return the step's next position from ``start`` on, going round at the end."""
        positions = self._positions[step]
        return positions[bisect_left(positions, start) % len(positions)]


def describe(trace: Trace) -> str:
    """Return a trace as the planner reads it."""
    tensors = {weight.name: weight.slot_size for step in trace for weight in step}
    steps = [[weight.name for weight in step] for step in trace]
    return json.dumps({"tensors": tensors, "steps": steps})

"""Records the steps that a model takes, chooses a plan for them, and tracks the position in it."""

from collections.abc import Callable
from typing import Generic

from lockstep._offload.placement.plan import Plan
from lockstep._offload.weight import AnyChunk, SlotRequest, Trace

# An encoder-decoder's generate needs three plans, and training beside it needs a few more.
_KEPT_PLANS = 8
# A trace ends after this many steps, so that it cannot grow for ever if no call is ever counted.
_MAX_TRACE_STEPS = 100_000


class PlanTracker(Generic[AnyChunk]):
    """Follows one plan at a time, and decides when the model needs another.

    Each plan lays out the arena in its own way, so a change of plan reloads the whole arena. A call
    that skips or repeats a few steps therefore keeps the current plan, and only jumps within it.

    Args:
        make_plan: Returns a new plan for a trace.
    """

    def __init__(self, make_plan: Callable[[Trace[AnyChunk]], Plan[AnyChunk]]) -> None:
        self.plan: Plan[AnyChunk] | None = None
        self._make_plan = make_plan
        # The plan that was adopted last is the last entry.
        self._plans: dict[Trace[AnyChunk], Plan[AnyChunk]] = {}
        self._next_position = 0  # The position in the plan of the step that is expected next.
        self._previous_trace: Trace[AnyChunk] = ()
        self._steps: list[tuple[AnyChunk, ...]] = []  # The current trace so far.
        self._unknown_steps = 0  # How many steps of the current trace the plan lacks.

    def end_trace(self) -> None:
        """End the current trace, and choose the next call's plan by what this trace did.

        The trace gets its own plan if it is the first, if it is the same as the trace before it,
        if most of its steps are not in the current plan, or if it is new and longer than that plan.
        """
        trace = tuple(self._steps)
        is_repeated, is_mostly_unknown = trace == self._previous_trace, self._is_mostly_unknown()
        self._previous_trace, self._steps = trace, []
        self._unknown_steps = self._next_position = 0
        if not trace or (self.plan is not None and trace == self.plan.trace):
            return
        if (
            self.plan is None
            or is_repeated
            or is_mostly_unknown
            or (len(trace) > len(self.plan.trace) and trace not in self._plans)
        ):
            self._adopt(self._plans.get(trace) or self._make_plan(trace))

    def advance(self, step: tuple[AnyChunk, ...]) -> list[SlotRequest[AnyChunk]] | None:
        """Record a step, and return the placements that the plan makes at it.

        Returns:
            The placements of the step's own chunks, followed by those to prefetch. None if no
            plan includes the step.
        """
        if len(self._steps) >= _MAX_TRACE_STEPS:
            self.end_trace()
        self._steps.append(step)
        if self.plan is None:
            return None
        if step not in self.plan:
            self._unknown_steps += 1
            if not (self._is_mostly_unknown() and self._switch_to_kept_plan()):
                return None
        plan, expected = self.plan, self._next_position
        position = plan.find(step, expected)
        self._next_position = (position + 1) % len(plan.trace)
        if position != expected:  # After a jump the next step is uncertain, so prefetch nothing.
            return plan.reads[position]
        return plan.reads[position] + plan.prefetches[position]

    def stores(self) -> list[AnyChunk]:
        """Return the chunks that the plan writes back at the step that it has just placed."""
        return self.plan.stores[self._next_position - 1] if self.plan else []

    def _is_mostly_unknown(self) -> bool:
        return 2 * self._unknown_steps > len(self._steps)

    def _switch_to_kept_plan(self) -> bool:
        """Adopt a kept plan whose trace begins with the current steps. Return whether one does."""
        for plan in reversed(self._plans.values()):
            if self._steps[-1] in plan and plan.trace[: len(self._steps)] == tuple(self._steps):
                self._adopt(plan)
                self._next_position, self._unknown_steps = len(self._steps) - 1, 0
                return True
        return False

    def _adopt(self, plan: Plan[AnyChunk]) -> None:
        self._plans.pop(plan.trace, None)
        self._plans[plan.trace] = self.plan = plan
        if len(self._plans) > _KEPT_PLANS:
            del self._plans[next(iter(self._plans))]

"""Records what a model reads, and keeps its place in the plan that fits."""

from collections.abc import Callable

from lockstep._offload.plan import Plan
from lockstep._offload.weight import Placement, Step, Trace

_KEPT_PLANS = 8
_LONGEST_TRACE = 100_000  # steps


class Follower:
    """Follows one plan at a time.

    Each plan has its own layout, so changing plans reloads the arena. A call that skips or repeats
    some steps therefore stays with the current plan, and jumps to the step that it has reached.
    """

    def __init__(self, make_plan: Callable[[Trace], Plan]) -> None:
        self._make_plan = make_plan
        self._plans: dict[Trace, Plan] = {}  # the one adopted last comes last
        self.plan: Plan | None = None
        self._position = 0  # of the step that the plan expects next
        self._previous: Trace = ()
        self._steps: list[Step] = []  # of the current trace
        self._foreign = 0  # how many of them the plan lacks

    def end_trace(self) -> None:
        """Note that a call begins, and choose its plan by what the last one did."""
        trace, foreign = tuple(self._steps), self._foreign
        repeated = trace == self._previous
        self._previous, self._steps, self._foreign, self._position = trace, [], 0, 0
        if not trace or (self.plan is not None and trace == self.plan.trace):
            return
        if (
            self.plan is None
            or repeated
            or 2 * foreign > len(trace)
            or (len(trace) > len(self.plan.trace) and trace not in self._plans)
        ):
            self._adopt(self._plans.get(trace) or self._make_plan(trace))

    def advance(self, step: Step) -> list[Placement] | None:
        """Record a step. Return what to place, the step's own weights first, if a plan has it."""
        if len(self._steps) >= _LONGEST_TRACE:
            self.end_trace()
        self._steps.append(step)
        if self.plan is None:
            return None
        if step not in self.plan:
            self._foreign += 1
            if 2 * self._foreign <= len(self._steps) or not self._recognize():
                return None
        plan, expected = self.plan, self._position
        position = plan.find(step, expected)
        self._position = (position + 1) % len(plan.trace)
        if position != expected:
            return plan.reads[position]  # there is no telling yet what comes after a jump
        return plan.reads[position] + plan.ahead[position]

    def _recognize(self) -> bool:
        """Go over to an earlier plan whose trace begins as the current one has."""
        for plan in reversed(self._plans.values()):
            if self._steps[-1] in plan and plan.trace[: len(self._steps)] == tuple(self._steps):
                self._adopt(plan)
                self._position, self._foreign = len(self._steps) - 1, 0
                return True
        return False

    def _adopt(self, plan: Plan) -> None:
        self._plans.pop(plan.trace, None)
        self._plans[plan.trace] = self.plan = plan
        if len(self._plans) > _KEPT_PLANS:
            del self._plans[next(iter(self._plans))]

"""Records which samples a plan has served, as its batches go by."""

import numpy as np

from lockstep._data.plans.plan import Plan
from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import WHOLE, Consumed


class Ledger:
    """Holds one bit for each sample of a plan, which is set once the sample has been served.

    StatefulDataLoader asks for the state after every batch, so each call goes on from the last.
    """

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self._problem, self._plan = problem, plan
        self._piece_size = problem.settings.limit if plan.splits_rows else WHOLE
        self._first = problem.spans.first_pieces(self._piece_size) if plan.splits_rows else None
        pieces = len(problem) if self._first is None else self._first[-1]
        self._bits = np.zeros(-(-pieces // 8), np.uint8)
        self._marked = 0  # how many of the plan's batches the bits account for

    def consumed(self, batches: int) -> Consumed:
        """Return what the plan's first batches consume. Filler consumes nothing."""
        if batches < self._marked:
            self._bits[:], self._marked = 0, 0
        for filler in sorted(b for b in self._plan.filler if self._marked <= b < batches):
            self._mark_until(filler)
            self._marked += 1
        self._mark_until(batches)
        return Consumed(self._piece_size, self._bits.tobytes())

    def _mark_until(self, batch: int) -> None:
        entries = self._plan.entries(self._marked, batch, self._problem.arrays[0])
        order = self._problem.order
        pieces = entries.rows if order is None else order[entries.rows]
        if self._first is not None:
            pieces = self._first[pieces] + entries.origins // self._piece_size
        np.bitwise_or.at(self._bits, pieces >> 3, (1 << (pieces & 7)).astype(np.uint8))
        self._marked = batch

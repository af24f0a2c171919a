"""Tells which of several interleaved calls is the first to run a step.

A *round* lasts from one batch of loads to the next. In a round, one call leads: it runs as many
steps as it can without a load. The other calls then follow it through the same steps.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field


@dataclass
class Rounds:
    """What all calls share.

    Attributes:
        led: How often each step has been led in the current round.
        runs: How often each call has run each step in the current round.
        at_end: The functions to run when all calls have ended.
    """

    led: Counter[Hashable] = field(default_factory=Counter)
    runs: Counter[tuple["Progress", Hashable]] = field(default_factory=Counter)
    at_end: set[Callable[[], None]] = field(default_factory=set)


class Progress:
    """The steps that one call has run.

    Attributes:
        steps_run: How many steps the call has run in all rounds.
        owes_turn: Whether the call must pause before its next step, even if that needs no load.
    """

    def __init__(self, rounds: Rounds) -> None:
        self.steps_run = 0
        self.owes_turn = False
        self._rounds = rounds

    def is_behind_at(self, step: Hashable) -> bool:
        """Report whether another call has led a step that this call has not followed yet."""
        return self._rounds.runs[self, step] < self._rounds.led[step]

    def follow(self, step: Hashable) -> None:
        """Record that the call runs a step."""
        self._rounds.runs[self, step] += 1
        self.steps_run += 1

    def lead(self, step: Hashable, begins_round: bool, at_end: Callable[[], None]) -> None:
        """Record that the call is the first to run a step, and what to do after the last round."""
        if begins_round:
            self._rounds.led.clear()
            self._rounds.runs.clear()
        self._rounds.led[step] += 1
        self._rounds.at_end.add(at_end)
        self.follow(step)

"""The one owner of the position in the epoch."""

from collections.abc import Iterator, Mapping
from typing import Any

from lockstep._data import state
from lockstep._data.plans.plan import Job
from lockstep._data.plans.window import Epoch
from lockstep._data.state import Position


class Progress:
    """Where a pass over the data starts, and how far it has come.

    A pass covers an epoch, or the rest of one that was loaded. One that is abandoned starts
    over. One that has handed out its last step is followed by the next epoch.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._start_at(Position(Epoch(job, 0)))
        self.epoch_steps = self.start.epoch.steps  # which is the same for every epoch
        self._just_loaded = False

    def _start_at(self, position: Position) -> None:
        self.start = self.reached = position
        self._finished = False

    @property
    def epoch(self) -> int:
        return self.start.epoch.number

    def set_epoch(self, number: int) -> None:
        if number == self.epoch:
            self._start_at(self.start)
        else:
            self._start_at(Position(Epoch(self.job, number)))
            self._just_loaded = False

    @property
    def length(self) -> int:
        """The steps of an epoch, or between a load and the next pass, those that are left.

        Lightning reads a loader's length once, when it has asked for the first pass, and holds
        every later epoch to it.
        """
        return self.start.steps_left if self._just_loaded else self.epoch_steps

    def open(self) -> None:
        """Note that a pass was asked for. Its epoch may still be set until it begins."""
        self._just_loaded = False

    def begin(self) -> Position:
        """Begin a pass, and return where it starts."""
        if self._finished:
            self.set_epoch(self.epoch + 1)
        self.reach(self.start)
        return self.start

    def reach(self, position: Position) -> None:
        """Record that all steps before a position have been handed out."""
        if position.epoch is self.start.epoch:  # and not that of a pass that was left behind
            self.reached, self._finished = position, position.steps_left == 0

    @property
    def steps_left(self) -> int:
        return self.reached.steps_left

    def save(self, position: Position) -> dict[str, Any]:
        return state.save(position)

    def load(self, saved: Mapping[str, Any]) -> None:
        position = state.restore(self.job, saved)
        # StatefulDataLoader loads late, after the training loop has set the next epoch. The end
        # of one epoch and the start of the next are the same place, so stay.
        if saved["finished"] and self.epoch == saved["epoch"] + 1:
            position = Position(Epoch(self.job, self.epoch))
        self._start_at(position)
        self._just_loaded = True


def steps_from(start: Position) -> Iterator[tuple[int, Position]]:
    """Yield the number of each step that is left, and the position after it."""
    for step in range(start.step, start.epoch.steps):
        yield step, Position(start.epoch, step + 1)

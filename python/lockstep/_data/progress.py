"""The one owner of the position in the data."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from lockstep._data import state
from lockstep._data.position import Position
from lockstep._data.settings import Settings
from lockstep._data.sources import Source

Batch = TypeVar("Batch")

# A pass's steps, each with the position that is reached once the step has been handed out.
Steps = Iterator[tuple[list[Batch], Position]]


class Progress:
    """Where a pass over a source starts, and how far the pass has come.

    A pass covers an epoch, or the rest of an epoch whose state was loaded. A pass that is abandoned
    starts over. A pass that has handed out its last step is followed by the next epoch.

    Attributes:
        settings: The settings under which the source's windows are planned.
        epoch_steps: The steps of a whole epoch, which are the same for every epoch. This is None if
            the source cannot know them in advance.
    """

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source, self.settings = source, settings
        self._jumps = 0  # how often the start has been moved, which outdates any pass in progress
        self._jump_to(source.start_of(0, settings))
        window = self.start.window
        self.epoch_steps = window.steps if window and source.has_length else None

    def _jump_to(self, position: Position) -> None:
        self._jumps += 1
        self.start = position
        self._rewind()
        self._just_loaded = False

    def _rewind(self) -> None:
        self.reached, self._is_finished = self.start, False
        self._before_last_batch: Position | None = None

    @property
    def epoch(self) -> int:
        return self.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Choosing the present epoch keeps a loaded start."""
        if epoch != self.epoch:
            self._jump_to(self.source.start_of(epoch, self.settings))
        elif self.source.has_length:
            self._rewind()
        else:  # Lightning sets a stream's epoch after it has taken the first batch.
            self._is_finished = False

    @property
    def steps_left(self) -> int | None:
        """The steps of the epoch that have not been handed out, if the source has a length."""
        window = self.reached.window
        return window.steps - self.reached.step if window and self.source.has_length else None

    @property
    def length(self) -> int | None:
        """The steps of an epoch, or between a load and the next pass, the steps that are left.

        Lightning reads a loader's length once, when it has asked for the first pass, and holds
        every later epoch to that length.
        """
        return self.steps_left if self._just_loaded else self.epoch_steps

    def by_step(self, steps: Steps[Batch]) -> Iterator[list[Batch]]:
        """Return a pass that yields whole steps. ``steps`` is a generator that has not begun."""
        self._just_loaded = False
        return self._run(steps, singly=False)

    def by_batch(self, steps: Steps[Batch]) -> Iterator[Batch]:
        """Return a pass that yields single batches. A step counts once its last batch is out."""
        self._just_loaded = False
        return (batch for part in self._run(steps, singly=True) for batch in part)

    def _run(self, steps: Steps[Batch], singly: bool) -> Iterator[list[Batch]]:
        """The epoch may be set until the first step is asked for, as Lightning does."""
        if self._is_finished:
            self.set_epoch(self.epoch + 1)
        jumps, before = self._jumps, self.start
        self._reach(jumps, before, None)
        for batches, after in steps:
            if singly:
                self._reach(jumps, before, before)
                yield batches[:-1]
            self._reach(jumps, after, before)
            yield batches[-1:] if singly else batches
            before = after
        if not before.is_finished:  # The source could not tell that its window was the last.
            self._reach(jumps, replace(before, has_ended=True), self._before_last_batch)

    def _reach(self, jumps: int, position: Position, before_last_batch: Position | None) -> None:
        if jumps == self._jumps:  # Otherwise the pass has been left behind.
            self.reached, self._is_finished = position, position.is_finished
            self._before_last_batch = before_last_batch

    def save(self, without_last_batch: bool = False) -> dict[str, Any]:
        position = (self._before_last_batch if without_last_batch else None) or self.reached
        return self.source.save(position) | state.record_of_cost(self.settings)

    def load(self, saved: Mapping[str, Any]) -> None:
        settings = state.with_saved_cost(self.settings, saved)
        position = self.source.load(saved, settings)
        # StatefulDataLoader loads late, after the training loop has set the next epoch. The end
        # of one epoch and the start of the next are the same point, so the set epoch can stay.
        if saved["finished"] and self.epoch == position.epoch + 1:
            position = self.source.start_of(self.epoch, settings)
        self.settings = settings
        self._jump_to(position)
        self._just_loaded = True

    def replan(self, settings: Settings) -> None:
        """Plan the rest of the present pass under other settings."""
        self.start = self.source.load(self.source.save(self.reached), settings)
        self.settings = settings

"""Puts the samples that have been read in order, and has the planner take a window from them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._data.arrays import MAX_LENGTH, Ints
from lockstep._data.plans.plan import Plan
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import Spans
from lockstep._data.settings import Settings
from lockstep._data.streams.mixer import Mixer
from lockstep._data.streams.reader import shard_of
from lockstep._data.streams.samples import NOTE, Notes
from lockstep._data.window import Window


@dataclass(frozen=True)
class NextWindow:
    """What the planner makes of the samples that have been read.

    A load is a number of tokens, or more than that for samples that fill a batch or the memory
    before they fill the budget. The Go function ``pack.NewWindow`` defines it.

    Attributes:
        window: The first samples, without their rows. It has no samples if more must be read first,
            and no plan if all its samples are empty or dropped.
        load: The load of all the samples that have been read.
        lacking: The load that is still to be read.
        step: The load of one step.
    """

    window: Window
    load: int
    lacking: int
    step: int

    @classmethod
    def of(
        cls, problem: Problem, memory: Ints, number: int, ended: bool, whole: bool = False
    ) -> "NextWindow":
        """Ask the planner.

        Args:
            memory: The bytes that each sample takes.
            number: Chooses the window's shuffle.
            ended: Whether the stream has no further samples.
            whole: Whether all the samples are to be the window, as when it is being resumed.
        """
        stream = {"Steps": problem.settings.window, "Ended": ended, "Whole": whole}
        sizes = np.minimum(memory, MAX_LENGTH).astype(np.int32)
        answer = problem.ask(
            "window", {"Epoch": number, "Stream": stream, "HasBytes": True}, [sizes]
        )
        result = answer.result
        settings = replace(problem.settings, drop_last=result["drop_last"])
        window = Window(
            replace(problem.first(result["rows"]), settings=settings),
            number=number,
            is_last=ended and result["rows"] == len(problem),
            known_plan=Plan.of(answer) if answer.output else None,
        )
        return cls(window, result["load"], result["lacking"], result["step"])


class Lineup:
    """The samples of all runs, in the order in which windows take them.

    Every run advances by the same fraction, so any beginning has the mixture's proportions.

    Attributes:
        runs: For each sample, the number of its run among ``keys``.
        places: For each sample, its number within its run.
        bounds: Where each group begins, and last the number of samples.
    """

    def __init__(self, mixer: Mixer, group_size: int | None) -> None:
        self._mixer, self._grouped = mixer, group_size is not None
        self.keys = list(mixer.runs)
        queues: dict[Any, list[NDArray[np.bool_]]] = {}
        numbers: dict[Any, list[int]] = {}
        for number, (key, run) in enumerate(mixer.runs.items()):
            queue = (key.source, key.part) if mixer.in_order(key.source) else key
            begins = np.diff(run.notes["row"] // (group_size or 1), prepend=-1) > 0
            queues.setdefault(queue, []).append(begins)
            numbers.setdefault(queue, []).append(number)

        begins = [np.concatenate(parts) for parts in queues.values()]
        fractions = [(np.cumsum(own) - 1) / max(own.sum(), 1) for own in begins]
        order = np.argsort(np.concatenate([np.zeros(0), *fractions]), kind="stable")
        listed = [number for own in numbers.values() for number in own]
        notes = [mixer.runs[self.keys[number]].notes for number in listed]
        counts = np.array([len(own) for own in notes], np.int64)
        self.notes: Notes = np.concatenate([np.zeros(0, NOTE), *notes])[order]
        self.runs: Ints = np.repeat(np.array(listed, np.int64), counts)[order]
        self.places: Ints = order - np.repeat(np.cumsum(counts) - counts, counts)[order]
        self.bounds: Ints = np.flatnonzero(np.append(np.concatenate([[], *begins])[order], True))

    def problem(self, settings: Settings) -> Problem:
        """Return the planner's input for all the samples."""
        groups = np.repeat(np.arange(len(self.bounds) - 1, dtype=np.int32), np.diff(self.bounds))
        prefixes = None
        if settings.share_prefixes:
            order = self.bounds[groups] + self.notes["order"]
            prefixes = Prefixes(order.astype(np.int32), self.notes["shared"].copy())
        spans = Spans(self.notes["length"].copy())
        return Problem(spans, groups if self._grouped else None, settings, prefixes, self._name)

    def rows(self, size: int) -> int:
        """Count the rows that the first samples came from."""
        return len(np.unique(self.runs[:size] << 40 | self.notes["row"][:size]))

    def _name(self, sample: int) -> str:
        shard = shard_of(self._mixer.stream, self.keys[self.runs[sample]])
        return f"sample {self.notes['row'][sample]} of {shard.name}"

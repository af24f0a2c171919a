"""Has the planner take a window from the samples that have been read."""

from dataclasses import dataclass, replace

import numpy as np

from lockstep._data.arrays import MAX_LENGTH, Ints
from lockstep._data.plans.plan import Plan
from lockstep._data.plans.problem import Problem
from lockstep._data.window import Window


@dataclass(frozen=True)
class NextWindow:
    """What the planner makes of the samples that have been read.

    The *load* of a sample is how much of a window the sample fills. It is the sample's number of
    tokens, unless such samples would reach the limit on samples or on memory before the limit on
    tokens. The Go function ``pack.NewWindow`` defines it.

    Attributes:
        window: The first samples, without their rows. The window has no samples if more must be
            read first, and has no plan if all its samples are empty or dropped.
        load: The load of all the samples that have been read.
        lacking: The load that is still to be read.
        step_load: The load of one step.
    """

    window: Window
    load: int
    lacking: int
    step_load: int

    @classmethod
    def of(
        cls, problem: Problem, memory: Ints, number: int, ended: bool, whole: bool = False
    ) -> "NextWindow":
        """Ask the planner.

        Args:
            problem: All the samples that have been read.
            memory: The bytes that each sample takes.
            number: A number that seeds the order of the window's samples.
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

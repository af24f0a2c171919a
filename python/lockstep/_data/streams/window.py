"""Chooses how many of the samples that have been read make a window, and plans it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._data.arrays import Ints
from lockstep._data.plans.plan import Job, Plan, Settings
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.plans.spans import Stretches
from lockstep._data.plans.window import Epoch
from lockstep._data.streams.mixer import Mixer
from lockstep._data.streams.reader import shard_of
from lockstep._data.streams.samples import NOTE, Notes
from lockstep._data.too_long import served_lengths

_BATCHES, _STEPS = 128, 4  # a rank's in a window by default, at least
_BYTES = 2**29  # of a rank's samples in a window
_TAIL = 2  # steps that are read beyond a window, so that the last window is no runt
_SLACK = 0.002  # the share of a window's budget that its last step may leave unused


@dataclass(frozen=True)
class Sizing:
    """Measures windows by *load*: tokens, or more for samples that fill something else first."""

    settings: Settings
    window: int | None

    @property
    def step(self) -> int:
        settings = self.settings
        return settings.max_tokens * settings.gradient_accumulation_steps * settings.num_replicas

    @property
    def full(self) -> int:
        steps = max(-(-_BATCHES // self.settings.gradient_accumulation_steps), _STEPS)
        return (self.window or steps) * self.step

    @property
    def to_read(self) -> int:
        return self.full + _TAIL * self.step

    def loads(self, notes: Notes) -> NDArray[np.float64]:
        settings, lengths = self.settings, notes["length"].astype(np.int64)
        if settings.too_long != "split":
            too_long = lengths > settings.limit
            lengths[too_long] = 0 if settings.too_long == "drop" else settings.limit
        tokens = -(-lengths // settings.align) * settings.align
        if settings.share_prefixes:
            tokens -= notes["shared"]  # which are in another order, but have the right sum
        places = settings.max_tokens / (settings.max_samples or settings.max_tokens)
        memory = notes["bytes"] * (self.full / settings.num_replicas / _BYTES)
        return np.asarray(np.maximum(np.maximum(tokens, places), memory))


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

    @cached_property
    def _groups(self) -> Ints:
        return np.repeat(np.arange(len(self.bounds) - 1, dtype=np.int32), np.diff(self.bounds))

    def job(self, size: int, settings: Settings) -> Job:
        """Return the planner's input for the first samples."""
        notes, groups = self.notes[:size], self._groups[:size] if self._grouped else None
        prefixes = None
        if settings.share_prefixes:
            order = self.bounds[self._groups[:size]] + notes["order"]
            prefixes = Prefixes(order.astype(np.int32), notes["shared"].copy())
        return Job(Stretches(notes["length"].copy()), groups, settings, prefixes)

    def rows(self, size: int) -> int:
        """Count the rows that the first samples came from."""
        return len(np.unique(self.runs[:size] << 40 | self.notes["row"][:size]))

    def rename(self, message: str) -> str:
        """Have a message of the planner's name samples by their shards."""

        def name(match: re.Match[str]) -> str:
            key = self.keys[self.runs[sample := int(match[1])]]
            return f"sample {self.notes['row'][sample]} of {shard_of(self._mixer.stream, key).name}"

        return re.sub(r"\brow (\d+)", name, message)


def window_job(lineup: Lineup, sizing: Sizing, size: int, last: bool) -> Job:
    """Return the job of the first samples, which are the epoch's ``last`` or not."""
    job = lineup.job(size, replace(sizing.settings, drop_last=False))
    if not (last and sizing.settings.drop_last):
        return job
    # After a long run of dropped samples, the last window may have less than a step.
    served = served_lengths(job) > 0
    if served.all() or sizing.loads(lineup.notes[:size])[served].sum() >= sizing.step:
        return replace(job, settings=sizing.settings)
    return job


def plan_window(lineup: Lineup, sizing: Sizing, number: int, ended: bool) -> Epoch:
    """Plan all that is left of a stream that has ended, or else as much as fills whole steps.

    A window whose samples are all empty or dropped gets no plan.
    """
    loads = np.cumsum(sizing.loads(lineup.notes))[lineup.bounds[1:] - 1]
    last = ended and bool(loads[-1] < sizing.to_read)

    def plan(load: float) -> tuple[Epoch, int]:
        groups = max(int(np.searchsorted(loads, load, side="right")), 1)
        job = window_job(lineup, sizing, int(lineup.bounds[groups]), last)
        epoch = Epoch(job, number)
        if not served_lengths(job).any():
            return epoch, 0
        options = {**job.settings.options(), "Epoch": number}
        epoch.plan = Plan.of(job.ask("pack", options, kept=True))
        return epoch, epoch.steps

    if last:
        return plan(np.inf)[0]
    high = sizing.full * (1 - _SLACK / 2)
    best, steps = plan(high)
    if steps <= 1 or steps * sizing.step == sizing.full:
        return best

    # The last step is part empty. Bisect for the most samples that do without it.
    low, fewer = high * (steps - 1) / steps, None
    while high - low > _SLACK * high:
        trial, count = plan(middle := (low + high) / 2)
        low, high, fewer = (middle, high, trial) if count < steps else (low, middle, fewer)
    return fewer or best

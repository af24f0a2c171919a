"""An epoch's plan, read in terms of the dataset's rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from lockstep._data.arrays import Ints
from lockstep._data.plans.placement import NO_FILLER, Entry, Placement, Sample, place
from lockstep._data.plans.plan import Job, Plan
from lockstep._data.plans.spans import WHOLE, Consumed
from lockstep._data.rows.format import Layout


@dataclass(frozen=True)
class Piece:
    """Tokens ``start:stop`` of a truncated or split row.

    A piece is not an index, so that a dataset cannot mistake it for the whole row. Wrap the
    dataset in ``lockstep.PackedDataset`` to serve it.
    """

    row: int
    start: int
    stop: int

    def __index__(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self} is part of a row, not an index\n"
            "hint: wrap the dataset in lockstep.PackedDataset, or use lockstep.PackedLoader"
        )

    __lt__ = __gt__ = __index__  # datasets check an index's range first


class PackedBatch(list[int | Piece]):
    """One batch: a list of row numbers, with a ``Piece`` in place of each row that was cut.

    Attributes:
        filler: Whether the batch only keeps this rank in step. Its rows are also served
            elsewhere, so it must add nothing to the loss.
        lengths: The length that each whole row was planned with.
        align: The multiple that each sample's length was rounded up to.
        layout: Whether its samples were planned to be "packed" or "padded".
    """

    filler: bool
    lengths: list[int]
    align: int
    layout: Layout
    _placement: Placement | None = None

    def __int__(self) -> NoReturn:
        raise TypeError(
            "a PackedSampler yields whole batches, not indices\n"
            "hint: pass it to DataLoader as batch_sampler, not as sampler"
        )


class Epoch:
    """The plan for an epoch, or for what is left of it after ``history`` was consumed."""

    def __init__(self, job: Job, number: int, history: tuple[Consumed, ...] = ()) -> None:
        self.job, self.number, self.history = job, number, history
        self.stretches = job.rows
        for consumed in history:
            self.stretches = self.stretches.without(consumed)

    @cached_property
    def left(self) -> Job:
        """What is to be planned."""
        job, rows = self.job, self.stretches.rows
        if rows is None:
            return job
        return Job(
            self.stretches,
            None if job.groups is None else job.groups[rows],
            replace(job.settings, drop_last=False),  # the rest may not fill even one step
            job.prefixes.among(rows) if job.prefixes and len(rows) else None,
        )

    @cached_property
    def plan(self) -> Plan:
        return Plan.of_epoch(self.left, self.number)

    @cached_property
    def _ledger(self) -> "_Ledger":
        return _Ledger(self.left, self.plan)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the mapped plan, which pickling would copy. It is mapped again on use."""
        return {k: v for k, v in vars(self).items() if k not in ("plan", "_ledger")}

    @property
    def steps(self) -> int:
        return (len(self.plan.offsets) - 1) // self._batches_per_step

    @property
    def _batches_per_step(self) -> int:
        return self.job.settings.gradient_accumulation_steps * self.job.settings.num_replicas

    def _numbers(self, step: int) -> range:
        return range(step * self._batches_per_step, (step + 1) * self._batches_per_step)

    def batches(self, step: int, rank: int) -> list[PackedBatch]:
        """Return a rank's batches for a step."""
        return [self._batch(b) for b in self._numbers(step)[rank :: self.job.settings.num_replicas]]

    def fillers(self, step: int, rank: int) -> list[bool]:
        """Report which of those are filler."""
        numbers = self._numbers(step)[rank :: self.job.settings.num_replicas]
        return [number in self.plan.filler for number in numbers]

    def costs(self, step: int) -> NDArray[np.float64]:
        """Return each rank's modelled cost in a step, without padding or fetching."""
        numbers, cost = self._numbers(step), self.job.settings.cost
        offsets = self.plan.offsets[numbers.start : numbers.stop + 1]
        _, _, starts, stops = self._entries(numbers.start, numbers.stop)
        costs = cost(stops) - np.where(starts > 0, cost(starts), 0)
        batches = np.add.reduceat(costs, offsets[:-1] - offsets[0])
        return np.asarray(batches.reshape(-1, self.job.settings.num_replicas).sum(axis=0))

    def fullest(self) -> int:
        """Return the most tokens that a batch computes, without the padding of a rectangle."""
        offsets, align = self.plan.offsets, self.job.settings.align
        _, _, starts, stops = self._entries(0, len(offsets) - 1)
        return int(np.add.reduceat(-((starts - stops) // align) * align, offsets[:-1]).max())

    def samples(self, step: int) -> int:
        """Count a step's samples on all ranks, without filler."""
        numbers = self._numbers(step)
        rows, firsts, _, _ = self._entries(numbers.start, numbers.stop)
        sizes = np.diff(self.plan.offsets[numbers.start : numbers.stop + 1])
        real = np.repeat([number not in self.plan.filler for number in numbers], sizes)
        return len(np.unique((rows.astype(np.int64) << 32 | firsts)[real]))

    def _entries(self, start: int, stop: int) -> tuple[Ints, Ints, Ints, Ints]:
        """Return the planner's rows in some batches, and where in each row the sample begins.

        Then return the tokens of that sample which are computed there.
        """
        plan, settings = self.plan, self.job.settings
        entries = slice(plan.offsets[start], plan.offsets[stop])
        rows = plan.samples[entries]
        starts = np.zeros_like(rows) if plan.starts is None else plan.starts[entries]
        firsts = (starts - starts % settings.limit) * (settings.too_long == "split")
        if plan.stops is not None:
            return rows, firsts, starts - firsts, plan.stops[entries] - firsts
        lengths = np.minimum(self.stretches.lengths[rows] - firsts, settings.limit)
        return rows, firsts, starts - firsts, lengths

    def _batch(self, number: int) -> PackedBatch:
        rows, firsts, _, sizes = self._entries(number, number + 1)
        placement = None
        if self.job.settings.segmented:
            samples, placement = self._place(number)
            rows, firsts, sizes = np.array([(s.row, s.first, n) for s, n in samples.items()]).T
        order = self.left.order
        rows, starts = self.stretches.locate(rows if order is None else order[rows])
        starts = starts + firsts
        lengths = self.job.rows.lengths[rows]

        batch = PackedBatch(rows.tolist())
        for i in np.flatnonzero(sizes != lengths).tolist():
            batch[i] = Piece(int(rows[i]), int(starts[i]), int(starts[i] + sizes[i]))
        batch.filler = number in self.plan.filler
        batch.lengths = lengths.tolist()
        batch.align, batch.layout = self.job.settings.align, self.job.settings.layout
        batch._placement = placement
        return batch

    def _place(self, number: int) -> tuple[dict[Sample, int], Placement | None]:
        job, order = self.left, self.left.order
        ranks = job.settings.num_replicas if job.settings.context_parallel else 1
        start = number - number % ranks
        if job.groups is None and not self._entries(start, start + ranks)[2].any():
            start, ranks = number, 1  # nothing is cut

        def entries(batch: int) -> list[Entry]:
            filler = batch - start if batch in self.plan.filler else NO_FILLER
            columns = zip(*(c.tolist() for c in self._entries(batch, batch + 1)), strict=True)
            return [(Sample(filler, first, row), a, b) for row, first, a, b in columns]

        return place(
            [entries(batch) for batch in range(start, start + ranks)],
            number - start,
            lambda sample: sample.row if order is None else order[sample.row],
            None if job.groups is None else lambda sample: job.arrays[1][sample.row],
            whole_groups=not job.settings.divide_groups,
        )

    def consumed(self, steps: int) -> Consumed:
        """Return what all ranks together consume in the first ``steps`` steps."""
        return self._ledger.consumed(steps * self._batches_per_step)


class _Ledger:
    """Marks a plan's pieces as its batches go by.

    StatefulDataLoader asks for the state after every batch, so each call starts from the last.
    """

    def __init__(self, job: Job, plan: Plan) -> None:
        self._plan, self._order = plan, job.order
        splits = job.settings.too_long == "split" and plan.starts is not None
        self._piece_size = job.settings.limit if splits else WHOLE
        self._first = job.rows.first_pieces(self._piece_size) if splits else None
        pieces = len(job.rows.lengths) if self._first is None else self._first[-1]
        self._bits = np.zeros(-(-pieces // 8), np.uint8)
        self._marked = 0

    def consumed(self, batches: int) -> Consumed:
        if batches < self._marked:
            self._bits[:], self._marked = 0, 0
        for filler in sorted(b for b in self._plan.filler if self._marked <= b < batches):
            self._mark_until(filler)
            self._marked += 1
        self._mark_until(batches)
        return Consumed(self._piece_size, self._bits.tobytes())

    def _mark_until(self, batch: int) -> None:
        plan = self._plan
        entries = slice(plan.offsets[self._marked], plan.offsets[batch])
        pieces = plan.samples[entries]
        if self._order is not None:
            pieces = self._order[pieces]
        if self._first is not None and plan.starts is not None:
            pieces = self._first[pieces] + plan.starts[entries] // self._piece_size
        np.bitwise_or.at(self._bits, pieces >> 3, (1 << (pieces & 7)).astype(np.uint8))
        self._marked = batch

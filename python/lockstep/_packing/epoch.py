"""An epoch's plan, read in terms of the dataset's rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from lockstep._packing.arrays import Ints
from lockstep._packing.format import Layout
from lockstep._packing.plan import Plan, Settings
from lockstep._packing.segments import WHOLE, Consumed, Segments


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

    def __int__(self) -> NoReturn:
        raise TypeError(
            "a PackedSampler yields whole batches, not indices\n"
            "hint: pass it to DataLoader as batch_sampler, not as sampler"
        )


@dataclass(frozen=True, eq=False)
class Job:
    """What every epoch is planned from."""

    rows: Segments
    groups: Ints | None
    settings: Settings


class Epoch:
    """The plan for an epoch, or for what is left of it after ``history`` was consumed."""

    def __init__(self, job: Job, number: int, history: tuple[Consumed, ...] = ()) -> None:
        self.job, self.number, self.history = job, number, history
        self.segments = job.rows
        for consumed in history:
            self.segments = self.segments.without(consumed)

    @cached_property
    def plan(self) -> Plan:
        groups, settings = self.job.groups, self.job.settings
        if self.history:
            groups = None if groups is None else groups[self.segments.rows]
            settings = replace(settings, drop_last=False)  # the rest may not fill even one step
        return Plan(self.segments, groups, settings, self.number)

    @cached_property
    def _ledger(self) -> "_Ledger":
        return _Ledger(self.segments, self.plan)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the mapped plan, which pickling would copy. It is mapped again on use."""
        return {k: v for k, v in vars(self).items() if k not in ("plan", "_ledger")}

    @property
    def steps(self) -> int:
        return (len(self.plan.offsets) - 1) // self._batches_per_step

    @property
    def _batches_per_step(self) -> int:
        return self.job.settings.gradient_accumulation_steps * self.job.settings.num_replicas

    def batches(self, step: int, rank: int) -> list[PackedBatch]:
        """Return a rank's batches for a step."""
        numbers = range(step * self._batches_per_step, (step + 1) * self._batches_per_step)
        return [self._batch(b) for b in numbers[rank :: self.job.settings.num_replicas]]

    def costs(self, step: int) -> NDArray[np.float64]:
        """Return the modelled cost of each rank's batches for a step, without padding."""
        plan, settings = self.plan, self.job.settings
        offsets = plan.offsets[step * self._batches_per_step :][: self._batches_per_step + 1]
        entries = slice(offsets[0], offsets[-1])
        skipped = 0 if plan.starts is None else plan.starts[entries]
        sizes = np.minimum(self.segments.lengths[plan.samples[entries]] - skipped, plan.limit)
        batches = np.add.reduceat(settings.cost(sizes), offsets[:-1] - offsets[0])
        return np.asarray(batches.reshape(-1, settings.num_replicas).sum(axis=0))

    def samples(self, step: int) -> int:
        """Count a step's samples on all ranks, without filler."""
        first, offsets = step * self._batches_per_step, self.plan.offsets
        numbers = range(first, first + self._batches_per_step)
        filler = self.plan.filler.intersection(numbers)
        repeated = sum(offsets[b + 1] - offsets[b] for b in filler)
        return int(offsets[numbers.stop] - offsets[first] - repeated)

    def _batch(self, number: int) -> PackedBatch:
        plan = self.plan
        entries = slice(plan.offsets[number], plan.offsets[number + 1])
        samples = plan.samples[entries]
        skipped = 0 if plan.starts is None else plan.starts[entries]
        sizes = np.minimum(self.segments.lengths[samples] - skipped, plan.limit)
        rows, starts = self.segments.locate(samples)
        starts = starts + skipped
        lengths = self.job.rows.lengths[rows]

        batch = PackedBatch(rows.tolist())
        for i in np.flatnonzero(sizes != lengths).tolist():
            batch[i] = Piece(int(rows[i]), int(starts[i]), int(starts[i] + sizes[i]))
        batch.filler = number in plan.filler
        batch.lengths = lengths.tolist()
        batch.align, batch.layout = self.job.settings.align, self.job.settings.layout
        return batch

    def consumed(self, steps: int) -> Consumed:
        """Return what all ranks together consume in the first ``steps`` steps."""
        return self._ledger.consumed(steps * self._batches_per_step)


class _Ledger:
    """Marks a plan's pieces as its batches go by.

    StatefulDataLoader asks for the state after every batch, so each call starts from the last.
    """

    def __init__(self, segments: Segments, plan: Plan) -> None:
        self._plan = plan
        self._piece_size = WHOLE if plan.starts is None else plan.limit
        self._first = None if plan.starts is None else segments.first_pieces(plan.limit)
        pieces = len(segments.lengths) if self._first is None else self._first[-1]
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
        if self._first is not None and plan.starts is not None:
            pieces = self._first[pieces] + plan.starts[entries] // self._piece_size
        np.bitwise_or.at(self._bits, pieces >> 3, (1 << (pieces & 7)).astype(np.uint8))
        self._marked = batch

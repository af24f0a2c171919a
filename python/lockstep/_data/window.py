"""The central type: some rows, their lengths, and the plan that divides them into batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lockstep._data.arrays import Ints
from lockstep._data.plans.batch import PackedBatch, Piece
from lockstep._data.plans.ledger import Ledger
from lockstep._data.plans.placement import NO_FILLER, Entry, Placement, Sample, place
from lockstep._data.plans.plan import Entries, Plan
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import Consumed
from lockstep._data.rows.dataset import PackedDataset
from lockstep._data.rows.format import Format
from lockstep._data.rows.row import Row
from lockstep._data.settings import Settings


@dataclass(frozen=True, eq=False)
class Window:
    """Rows that are planned together. The plan is made when it is first needed.

    All ranks have the same window, and so each rank knows the batches of all the others.

    Attributes:
        problem: The lengths of the rows, and the settings.
        rows: Serves the rows by their numbers. It is empty if only the lengths are known.
        examples: For each column, the number of a row that has the column.
        number: Chooses the shuffle, together with the seed. A dataset's is the epoch.
        history: What earlier plans of these rows have served. The plan covers only what is left.
        is_last: Whether the epoch is known to end with this window.
        known_plan: The plan of all the rows, if the planner has made it already.
    """

    problem: Problem
    rows: PackedDataset = field(default_factory=lambda: PackedDataset(()))
    examples: Mapping[str, int] = field(default_factory=dict)
    number: int = 0
    history: tuple[Consumed, ...] = ()
    is_last: bool = True
    known_plan: Plan | None = None

    @property
    def settings(self) -> Settings:
        return self.problem.settings

    @property
    def format(self) -> Format:
        return self.rows._format

    def with_settings(self, settings: Settings) -> "Window":
        if settings == self.settings:
            return self
        return replace(self, problem=replace(self.problem, settings=settings), known_plan=None)

    def sharing(self, prefixes: Prefixes) -> "Window":
        """Return this window of one step, with samples that share the prefixes of a tree."""
        settings = replace(self.settings, share_prefixes=True)
        return replace(self, problem=replace(self.problem, settings=settings, prefixes=prefixes))

    def sample_rows(self) -> list[Row]:
        """Return a few rows to try a model on, from the shortest to the longest.

        Each row is as it will be served, or as much of it as one batch can hold.
        """
        return self.first_pieces(self.problem.sample_numbers(self.examples.values()))

    def first_pieces(self, numbers: list[int]) -> list[Row]:
        """Return as much of each of some rows as one sample and one batch can hold."""
        lengths = self.problem.spans.lengths
        limit = min(self.settings.limit, self.settings.max_tokens)
        return self.rows.__getitems__(
            [Piece(n, 0, limit) if lengths[n] > limit else n for n in numbers]
        )

    @cached_property
    def left(self) -> Problem:
        """What is still to be served after the history, and so what is planned."""
        problem, spans = self.problem, self.problem.spans
        for consumed in self.history:
            spans = spans.without(consumed)
        if spans.rows is None:
            return problem
        common = problem.common
        if common is not None:  # The rest of a row that was split may lack the prefix.
            common = np.minimum(common[spans.rows], spans.lengths) * (spans.starts == 0)
        images = problem.images
        if images is not None:  # A row with images is never split, unless it only has their tokens.
            images = (
                images[spans.rows] * (spans.lengths == problem.spans.lengths[spans.rows])[:, None]
            )
        return replace(
            problem,
            spans=spans,
            images=images,
            common=common,
            groups=None if problem.groups is None else problem.groups[spans.rows],
            settings=replace(self.settings, drop_last=False),  # The rest may not fill one step.
            prefixes=problem.prefixes.among(spans.rows)
            if problem.prefixes and spans.rows.size
            else None,
        )

    @cached_property
    def plan(self) -> Plan:
        if self.known_plan and not self.history:
            return self.known_plan
        if self.settings.is_one_step:
            return Plan.of(self.left.ask("step"))
        return Plan.of_epoch(self.left, self.number)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the mapped plan, which pickling would copy. It is mapped again on use."""
        return {k: v for k, v in vars(self).items() if k not in ("plan", "_ledger")}

    @property
    def steps(self) -> int:
        return (len(self.plan.offsets) - 1) // self._batches_per_step

    def batches(self, step: int, rank: int) -> list[PackedBatch]:
        """Return a rank's batches for a step."""
        prepared = self._prepared
        return [prepared.get(n) or self._batch(n) for n in self._own_numbers(step, rank)]

    def whole_samples(self, rank: int) -> list[PackedBatch]:
        """Return a rank's batches of a single step, without working out where their tokens lie.

        No sample may be spread across ranks. The samples of a group are adjacent and in order.
        """
        groups, order, batches = self.problem.groups, self.problem.order, []
        for number in self._own_numbers(0, rank):
            rows = self._entries(number, number + 1).rows
            rows = np.sort(rows if order is None else order[rows])
            rows = rows if groups is None else rows[np.argsort(groups[rows], kind="stable")]
            batches.append(self._batch_of_rows(number, rows))
        return batches

    def batches_from(self, step: int, rank: int) -> Iterator[PackedBatch]:
        """Yield a rank's batches, from a step until the end of the window."""
        for later in range(step, self.steps):
            yield from self.batches(later, rank)

    def prepare(self, step: int, rank: int) -> list[PackedBatch]:
        """Work out a rank's batches from a step on, and keep them for when they are served."""
        numbers = (n for later in range(step, self.steps) for n in self._own_numbers(later, rank))
        self._prepared.update((number, self._batch(number)) for number in numbers)
        return list(self._prepared.values())

    def fillers(self, step: int, rank: int) -> list[bool]:
        """Report which of a rank's batches for a step are filler."""
        return [number in self.plan.filler for number in self._own_numbers(step, rank)]

    def costs(self, step: int) -> list[int]:
        """Return each rank's modelled cost in a step."""
        numbers = self._numbers(step)
        costs, ranks = (
            self.plan.costs[numbers.start : numbers.stop].tolist(),
            self.settings.num_replicas,
        )
        return [sum(costs[rank::ranks]) for rank in range(ranks)]

    def count_samples(self, step: int) -> int:
        """Count a step's samples on all ranks, without filler."""
        numbers = self._numbers(step)
        entries = self._entries(numbers.start, numbers.stop)
        sizes = np.diff(self.plan.offsets[numbers.start : numbers.stop + 1])
        is_real = np.repeat([number not in self.plan.filler for number in numbers], sizes)
        # A sample that spans several ranks has several entries, which have one row and origin.
        return len(np.unique((entries.rows.astype(np.int64) << 32 | entries.origins)[is_real]))

    def consumed(self, steps: int) -> Consumed:
        """Return what all ranks together consume in the first ``steps`` steps."""
        return self._ledger.consumed(steps * self._batches_per_step)

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self.left, self.plan)

    @cached_property
    def _prepared(self) -> dict[int, PackedBatch]:
        return {}

    @property
    def _batches_per_step(self) -> int:
        return self.plan.accumulation * self.settings.num_replicas

    def _numbers(self, step: int) -> range:
        """Return the numbers of a step's batches in the plan."""
        return range(step * self._batches_per_step, (step + 1) * self._batches_per_step)

    def _own_numbers(self, step: int, rank: int) -> range:
        return self._numbers(step)[rank :: self.settings.num_replicas]

    def _entries(self, start: int, stop: int) -> Entries:
        return self.plan.entries(start, stop, self.left.arrays[0])

    def _batch(self, number: int) -> PackedBatch:
        """Turn one of the plan's batches into rows of the dataset, and pieces of rows."""
        placement = None
        if self.settings.context_parallel or self.left.order is not None:
            samples, placement = self._place(number)
            rows, origins, sizes = np.array([(s.row, s.origin, n) for s, n in samples.items()]).T
        else:
            rows, origins, _, sizes = self._entries(number, number + 1)
        order = self.left.order
        rows, starts = self.left.spans.locate(rows if order is None else order[rows])
        starts = starts + origins
        lengths = self.problem.spans.lengths[rows]

        batch = self._batch_of_rows(number, rows)
        for i in (sizes != lengths).nonzero()[0].tolist():
            batch[i] = Piece(int(rows[i]), int(starts[i]), int(starts[i] + sizes[i]))
        batch._placement = placement
        return batch

    def _batch_of_rows(self, number: int, rows: Ints) -> PackedBatch:
        batch = PackedBatch(rows.tolist())
        batch.filler = number in self.plan.filler
        batch.lengths = self.problem.spans.lengths[rows].tolist()
        batch.align, batch.layout = self.settings.align, self.settings.layout
        return batch

    def _place(self, number: int) -> tuple[dict[Sample, int], Placement | None]:
        """Find a batch's segments. With context parallelism they depend on the other ranks'."""
        problem, order = self.left, self.left.order
        ranks = self.settings.num_replicas if self.settings.context_parallel else 1
        start = number - number % ranks
        if problem.groups is None and not self._entries(start, start + ranks).starts.any():
            start, ranks = number, 1  # Every sample of the round is whole.

        def entries(batch: int) -> list[Entry]:
            filler = batch - start if batch in self.plan.filler else NO_FILLER
            columns = zip(*(c.tolist() for c in self._entries(batch, batch + 1)), strict=True)
            return [(Sample(filler, origin, row), a, b) for row, origin, a, b in columns]

        return place(
            [entries(batch) for batch in range(start, start + ranks)],
            number - start,
            lambda sample: sample.row if order is None else order[sample.row],
            None if problem.groups is None else lambda sample: problem.arrays[1][sample.row],
            whole_groups=not self.settings.divide_groups,
        )

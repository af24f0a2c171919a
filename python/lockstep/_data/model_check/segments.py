"""Checks that a model which can be packed also gives the right outputs in segments.

The segments all lie in one batch, out of order. Fetching only moves keys and values, so a model
that finds its ancestors there finds them on other ranks too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from lockstep._data.batches.segmenting import Segmenting
from lockstep._data.plans.placement import NO_FILLER, Sample, place
from lockstep._data.rows.format import Format
from lockstep._data.rows.row import Row, Rows, keep_tokens
from lockstep._model.check.batches import LONGEST_EAGER, CheckInputs, Comparison, check_outputs
from lockstep._model.check.compare import (
    SPAN_TOKENS,
    Fault,
    OutputPair,
    random_tokens,
    same_gradient,
    same_value,
    wrong_outputs,
)
from lockstep._model.check.runner import Batch, BatchRunner, SampleLocation

Pieces = list[tuple[int, int, int]]  # of rows: their number, start and stop

LABELS_BY_INDEX = Fault("has a loss that takes each token's label from the next place")


@dataclass(frozen=True)
class SegmentCheck:
    """The checks for ``find_fault``.

    Attributes:
        shares: Whether prefixes are to be shared.
        farthest: The length of the longest sample, if samples are to be spread across ranks.
    """

    collate: Segmenting
    format: Format
    shares: bool
    farthest: int | None

    def __call__(self, runner: BatchRunner, inputs: CheckInputs) -> Iterator[Comparison]:
        # In pieces of two, every token is at a boundary, where a convolution or a shift goes wrong.
        short = min(2 * SPAN_TOKENS, runner.model.context or 2 * SPAN_TOKENS)
        pairs = [(0, start, min(start + 2, short)) for start in range(0, short, 2)][::-1]
        yield partial(self._check_outputs, runner, inputs, short, pairs)
        yield partial(self._check_loss, runner, inputs, short)

        length = min(
            len(inputs.rows[-1]["input_ids"]),
            inputs.max_tokens - min(SPAN_TOKENS, inputs.max_tokens // 4),
        )
        if runner.model.attention == "eager":
            length = min(length, LONGEST_EAGER)
        length = max(length, short)
        yield partial(self._check_outputs, runner, inputs, length, self._tree(length))
        if self.farthest:
            yield partial(self._check_far, runner, inputs, min(SPAN_TOKENS, self.farthest))

    def _tree(self, length: int) -> Pieces:
        """Divide a row into three segments. If prefixes are shared, add a branch near its end."""
        one, two, fork = length // 3, 2 * length // 3, length - min(SPAN_TOKENS, length // 4)
        branches = [(1, fork, length)] if self.shares else []
        return [(0, two, length), (0, 0, one), *branches, (0, one, two)]

    def _row(self, runner: BatchRunner, inputs: CheckInputs, length: int, seed: int) -> Row:
        """Return random tokens, with the other columns of a real row."""
        real = inputs.rows[-1]
        row = keep_tokens(real, np.arange(length) % len(real["input_ids"]), self.format)
        tokens = random_tokens(runner.conditions, length, seed)
        kept = {k: v for k, v in row.items() if k not in ("position_ids", "seq_lengths")}
        return {**kept, "input_ids": tokens, "labels": tokens}

    def _lay_out(
        self, runner: BatchRunner, inputs: CheckInputs, length: int, pieces: Pieces
    ) -> tuple[list[Row], Batch, torch.Tensor]:
        """Return rows, their batch, and where each of their tokens is in the packed row."""
        rows = [self._row(runner, inputs, length, 0)]
        for fork in (start for number, start, _ in pieces if number):
            rows.append(self._row(runner, inputs, length, 1))
            rows[1]["input_ids"][:fork] = rows[0]["input_ids"][:fork]
        _, placement = place([[(Sample(NO_FILLER, 0, n), a, b) for n, a, b in pieces]], 0)
        assert placement
        batch = self.collate(Rows(map(dict, rows), self.format, placement))
        return rows, batch, torch.from_numpy(placement.row_indices).view(len(rows), length)

    def _check_outputs(
        self, runner: BatchRunner, inputs: CheckInputs, length: int, pieces: Pieces
    ) -> Fault | None:
        rows, batch, indices = self._lay_out(runner, inputs, length, pieces)

        def run() -> list[OutputPair]:
            together = runner.outputs(batch, [SampleLocation(0, 0, length, own) for own in indices])
            alone = [runner.outputs(*runner.collate([row], packed=True))[0] for row in rows]
            return list(zip(together, alone, strict=True))

        if any(wrong_outputs(runner.conditions, run)):
            return Fault("gives a sample other outputs when its tokens lie apart")
        return None

    def _check_loss(self, runner: BatchRunner, inputs: CheckInputs, length: int) -> Fault | None:
        rows, batch, _ = self._lay_out(runner, inputs, length, self._tree(length))
        whole = partial(runner.loss, runner.collate(rows, packed=True)[0], 3 * length)
        got, want, conditions = runner.loss(batch, 3 * length), whole(), runner.conditions
        if want is None:
            return None
        is_same_value = got is not None and same_value(conditions, got, want)
        if got and is_same_value and same_gradient(conditions, got, want, whole):
            return None
        if runner.has_other_losses and self.shares:
            return Fault("has an auxiliary loss that changes when samples share tokens")
        if is_same_value:
            return Fault("gives another gradient when tokens lie apart")
        return LABELS_BY_INDEX

    def _check_far(self, runner: BatchRunner, inputs: CheckInputs, length: int) -> Fault | None:
        """A rank that holds a sample's first tokens does not see how long it is."""
        assert self.farthest
        near = self._row(runner, inputs, length, 0)
        far = {**near, "position_ids": np.arange(self.farthest - length, self.farthest)}
        return check_outputs(runner, inputs, [near, far], [0])

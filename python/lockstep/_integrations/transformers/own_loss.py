"""Finds out whether a trainer's own loss means the same on the loader's batches.

The check takes one small step twice, on a copy of the trainer: once as Trainer would, on padded
micro-batches, and once as PackedTrainer would. Any teacher or reference runs as the loss calls it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep import PackedCollator
from lockstep._data.batches.shares import add_share
from lockstep._data.pipeline import Pipeline
from lockstep._data.rows.row import Row, Rows, attachments, piece_of
from lockstep._errors import in_one_line
from lockstep._integrations.transformers.row_reductions import RowReductions
from lockstep._integrations.transformers.silent import modules_of, silent_copy
from lockstep._model.check.compare import (
    ATTEMPTS,
    same_gradient,
    same_value,
)
from lockstep._model.check.conditions import Conditions, Measured
from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, LOOP_KEYS, PACKING_KEYS, Labels
from lockstep._model.sandbox import as_in_training, untouched
from lockstep._pack_model.padding import changing_padding

# The rows keep so many tokens before their first label, and these parts of so many from there on.
# A loss that weighs samples in another way than by their labels then gives another gradient.
_PROMPT, _LABELS, _PARTS = 128, 192, (1 / 8, 1, 1 / 3, 2 / 3)
# The student is moved this far, since a distillation loss has no gradient while it is its teacher.
_DISTORTION = 0.2
_NEGLIGIBLE = 1e-6  # of a loss, between two runs that differ only at padding

# Takes a step on a copy of the trainer, and yields the weight of each of its backward passes.
Step = Callable[[Any], Iterator[float]]


class ForPackedBatchesError(Exception):
    """The loss reads a key that only the loader's batches have, and so was written for them."""


def difference(
    trainer: Any, pipeline: Pipeline, count: Callable[..., Any], reads_padding: Callable[[], None]
) -> str | None:
    """Return why the trainer's loss must not get the loader's batches, or None if it may.

    Args:
        count: Trainer's own ``get_batch_samples``, which counts a step's labels.
        reads_padding: Is called if the loss depends on any model's outputs at padding.
    """
    model = ModelInfo(trainer.model)
    if not model.runs_on(trainer.args.device):
        return "cannot be checked before the model has been sharded or moved"
    conditions = Conditions(model, model.weight.device)
    conditions.distortion = _DISTORTION
    gradients = [(weight, weight.grad) for weight in model.module.parameters()]
    try:
        with (
            as_in_training(model),
            untouched(nn.ModuleList(modules_of(trainer))),
            conditions.applied(),
        ):
            steps = _Steps(trainer, pipeline, conditions, count)
            if steps.reads_padding():
                reads_padding()
                return "reads the outputs at padding"
            return steps.difference() or steps.difference_in_a_full_row()
    except (ForPackedBatchesError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"fails in the check ({in_one_line(error)})"
    finally:
        for weight, gradient in gradients:  # A training_step may call backward by itself.
            weight.grad = gradient


class _Steps:
    """One step of a few rows, in both ways. Every rank takes the same one."""

    def __init__(
        self, trainer: Any, pipeline: Pipeline, conditions: Conditions, count: Callable[..., Any]
    ) -> None:
        self._trainer, self._pipeline, self._conditions = trainer, pipeline, conditions
        self._count = count
        self._switches: set[str] = set()
        self._ranks = trainer.args.world_size // trainer.get_tp_size()
        rows = itertools.cycle(reversed(pipeline.preview.sample_rows()))
        self._rows = [self._shortened(row, part) for row, part in zip(rows, _PARTS, strict=False)]

    def reads_padding(self) -> bool:
        """Change every model's outputs at padding, and report whether the loss changes."""

        def loss() -> float:
            torch.manual_seed(0)  # for a collator or a teacher that draws random numbers
            return float(self._loss(self._padded, switched_on=True))

        before = loss()
        with changing_padding(modules_of(self._trainer)):
            return abs(loss() - before) > _NEGLIGIBLE * abs(before)

    def difference(self) -> str | None:
        conditions = self._conditions
        for attempt in range(ATTEMPTS):
            conditions.salt = 2 * attempt
            want = self._measure(self._padded)
            if self._switches:
                return f"reads {min(self._switches)}, and so may change after the check"
            if want.gradient is None or not want.gradient.norm() > 0:
                return "gives no gradient that could be checked"
            got, again = self._measure(self._packed), partial(self._measure, self._padded)
            if same_value(conditions, got, want) and same_gradient(conditions, got, want, again):
                return None
        return "gives another gradient on packed batches"

    def difference_in_a_full_row(self) -> str | None:
        """Put a row at the end of a full batch, after rows that have no labels."""
        preview, row = self._pipeline.preview, self._rows[1]
        most_tokens = min(preview.settings.max_tokens, int(preview.problem.sizes.sum()))
        copies = (most_tokens - 1) // len(row["input_ids"])
        if preview.settings.layout != "packed" or copies < 1:
            return None
        unlabelled = {**row, "labels": np.full_like(row["labels"], IGNORE_INDEX)}
        want = self._loss(partial(self._packed, parts=[[row]]))
        with (watch := RowReductions((copies + 1) * len(row["input_ids"]))).watching():
            got = self._loss(partial(self._packed, parts=[[unlabelled] * copies + [row]]))
        if watch.found:
            return f"calls {watch.found} along each row, and a packed row holds many samples"
        if not same_value(
            self._conditions, Measured(float(got), None), Measured(float(want), None)
        ):
            return "depends on a token's place in its row"
        return None

    def _shortened(self, row: Row, part: float) -> Row:
        format = self._pipeline.preview.format
        if attachments(row, format):
            return row
        by_token = format.labels.by_token and "labels" in row
        first = int(np.argmax(row["labels"] != IGNORE_INDEX)) if by_token else 0
        stop = first + max(round(part * min(len(row["input_ids"]) - first, _LABELS)), 3)
        row = piece_of(row, max(first - _PROMPT, 0), stop, "a row", format)
        if format.labels is Labels.NEXT:  # Some releases of Trainer would count the first label.
            row["labels"] = np.concatenate([[IGNORE_INDEX], row["labels"][1:]])
        return row

    def _measure(self, step: Step) -> Measured:
        measured = self._conditions.measure(partial(self._loss, step))
        assert measured
        return measured

    def _loss(self, step: Step, switched_on: bool = False) -> Tensor:
        """Add up the losses that a step passes to ``accelerator.backward``, with its weights."""

        def run() -> Tensor:
            silent = silent_copy(self._trainer, self._switches, switched_on)
            losses = (weight * silent.accelerator.take_loss() for weight in step(silent))
            return sum(losses, torch.zeros(()))

        return self._conditions.run(run)

    def _padded(self, silent: Any) -> Iterator[float]:
        """Take Trainer's own step. Two batches stand for several micro-batches, or ranks."""
        args, has_labels = silent.args, self._pipeline.preview.format.has_labels
        accumulates = args.gradient_accumulation_steps > 1
        collate = silent._get_collator_with_removed_columns(silent.data_collator, "training")
        if type(silent.data_collator) is PackedCollator:
            collate, has_labels = silent.data_collator, True
        rows = [_as_stored(row, has_labels) for row in self._rows]
        parts = [rows[:2], rows[2:]] if accumulates or self._ranks > 1 else [rows]
        batches = [collate(part) for part in parts]

        silent._own_batches = contextlib.nullcontext
        silent.current_gradient_accumulation_steps = len(batches) if accumulates else 1
        for batch in batches:
            counted = batches if accumulates or args.average_tokens_across_devices else [batch]
            _, count = self._count(iter(counted), len(counted), args.device)
            if count is not None and not accumulates:  # Each rank has only one of the batches.
                count = count / len(counted)
            try:
                type(silent).training_step(silent, silent.model, dict(batch), count)
            except KeyError as error:
                if error.args[:1] in [
                    (key,) for key in (*PACKING_KEYS, *LOOP_KEYS, "num_items_in_batch")
                ]:
                    raise ForPackedBatchesError from None
                raise
            yield 1 if accumulates else 1 / len(batches)

    def _packed(self, silent: Any, parts: list[list[Row]] | None = None) -> Iterator[float]:
        """Take PackedTrainer's step, by default in two batches that divide the rows anew."""
        pipeline = self._pipeline
        format = replace(pipeline.preview.format, layout=pipeline.settings.layout)
        parts = parts or [self._rows[:1], self._rows[1:]]
        batches = [dict(pipeline.collate(Rows(map(dict, part), format))) for part in parts]
        counts = [format.labels.count(batch) for batch in batches]
        total = (sum(counts, torch.tensor(0)) * self._ranks).clamp(min=1)
        silent._loss_is_checked = True
        for batch, count in zip(batches, counts, strict=True):
            batch["num_items_in_batch"] = total
            add_share(batch, count / total, False, len(self._rows) * self._ranks)
            type(silent).training_step(silent, silent.model, silent._prepare_input(batch), total)
            yield 1


def _as_stored(row: Row, has_labels: bool) -> Row:
    """Return a row as a collator expects it: with lists, and with no labels that it lacked."""
    kept = {name: value for name, value in row.items() if has_labels or name != "labels"}
    return {
        k: v.tolist() if isinstance(v, np.ndarray) and v.ndim == 1 else v for k, v in kept.items()
    }

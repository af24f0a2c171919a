"""Checks whether a custom loss means the same on the loader's batches as on Trainer's own.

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
from lockstep._integrations.steps.own_batches import modules_of
from lockstep._integrations.transformers.choice import BatchChoice
from lockstep._integrations.transformers.collators import with_lists
from lockstep._integrations.transformers.dry_run import dry_run_copy
from lockstep._integrations.transformers.row_reductions import RowReductions
from lockstep._model.bounds import PACKING_KEYS
from lockstep._model.check.compare import ATTEMPTS, same_gradient, same_value
from lockstep._model.check.conditions import Conditions, MeasuredLoss
from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, LOOP_KEYS, Labels
from lockstep._model.sandbox import as_in_training, preserving_state
from lockstep._pack_model.padding import changing_padding
from lockstep._upstream import UpstreamChanged
from lockstep._upstream import trainer as upstream

# The check's rows are real rows, shortened to keep the check cheap. Each keeps up to _PROMPT_TOKENS
# before its first label, and its own fraction of up to _COMPLETION_TOKENS from there on. The
# fractions differ, so a loss that does not weigh samples by their labels gives another gradient.
_PROMPT_TOKENS, _COMPLETION_TOKENS, _FEWEST_COMPLETION_TOKENS = 128, 192, 3
_FRACTIONS = 1 / 8, 1, 1 / 3, 2 / 3
# How far the model's weights are perturbed. A distillation loss has no gradient to compare while
# the student still equals its teacher.
_DISTORTION = 0.2
# The relative change of the loss that counts as none, between two runs that differ at padding only.
_NEGLIGIBLE_CHANGE = 1e-6

# The keys that only the loader's batches have.
_LOADER_KEYS = (*PACKING_KEYS, *LOOP_KEYS, "num_items_in_batch")

# A function that takes a step on a copy of the trainer. After each call of training_step, it yields
# the weight that the loss of that call has in the step.
Step = Callable[[Any], Iterator[float]]


class ForPackedBatchesError(Exception):
    """The loss reads a key that only the loader's batches have, so it was written for those."""


def difference(
    trainer: Any,
    pipeline: Pipeline,
    get_batch_samples: Callable[..., Any],
    on_reading_padding: Callable[[], None],
) -> str | None:
    """Return why the trainer's loss must not get the loader's batches, or None if it may.

    The reason continues a sentence whose subject is the loss.

    Args:
        trainer: The PackedTrainer.
        pipeline: The part of the loader that knows its rows and their layout.
        get_batch_samples: The method that PackedTrainer overrides, which counts a step's labels.
        on_reading_padding: Is called if the loss depends on any model's outputs at padding.

    Raises:
        ForPackedBatchesError: If the loss cannot run on Trainer's own batches at all.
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
            preserving_state(nn.ModuleList(modules_of(trainer))),
            conditions.applied(),
        ):
            check = _LossCheck(trainer, pipeline, conditions, get_batch_samples)
            if check.reads_padding():
                on_reading_padding()
                return "reads the outputs at padding"
            return check.difference_in_a_step() or check.difference_in_a_full_row()
    except (ForPackedBatchesError, UpstreamChanged, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"fails in the check ({in_one_line(error)})"
    finally:
        for weight, gradient in gradients:  # A custom training_step may call backward by itself.
            weight.grad = gradient


class _LossCheck:
    """Takes one step of a few rows in both ways. Every rank takes the same step."""

    def __init__(
        self,
        trainer: Any,
        pipeline: Pipeline,
        conditions: Conditions,
        get_batch_samples: Callable[..., Any],
    ) -> None:
        self._trainer, self._pipeline, self._conditions = trainer, pipeline, conditions
        self._get_batch_samples = get_batch_samples
        self._switches: set[str] = set()  # as dry_run_copy defines them
        self._ranks = trainer._num_replicas
        longest_first = itertools.cycle(reversed(pipeline.preview.sample_rows()))
        self._rows = [self._shortened(next(longest_first), part) for part in _FRACTIONS]

    def reads_padding(self) -> bool:
        """Change every model's outputs at padding, and return whether the loss changes."""

        def loss() -> float:
            torch.manual_seed(0)  # A collator or a teacher may draw random numbers.
            return float(self._loss(self._padded_step, switched_on=True))

        before = loss()
        with changing_padding(modules_of(self._trainer)):
            return abs(loss() - before) > _NEGLIGIBLE_CHANGE * abs(before)

    def difference_in_a_step(self) -> str | None:
        """Compare the loss and the gradient of the two steps."""
        conditions = self._conditions
        measure_padded = partial(self._measure, self._padded_step)
        for attempt in range(ATTEMPTS):
            conditions.begin_attempt(attempt)
            padded = measure_padded()
            if self._switches:
                return f"reads {min(self._switches)}, and so may change after the check"
            if padded.gradient is None or not padded.gradient.norm() > 0:
                return "gives no gradient that could be checked"
            packed = self._measure(self._packed_step)
            if same_value(conditions, packed, padded) and same_gradient(
                conditions, packed, padded, measure_padded
            ):
                return None
        return "gives another gradient on packed batches"

    def difference_in_a_full_row(self) -> str | None:
        """Compare a sample's loss alone with its loss at the end of a full packed row.

        The samples before it have no labels, so a loss that goes by tokens is the same both times.
        """
        preview, row = self._pipeline.preview, self._rows[1]
        most_tokens = min(preview.settings.max_tokens, int(preview.problem.sizes.sum()))
        copies = (most_tokens - 1) // len(row["input_ids"])
        if preview.settings.layout != "packed" or copies < 1:
            return None
        unlabelled = {**row, "labels": np.full_like(row["labels"], IGNORE_INDEX)}
        alone = self._loss(partial(self._packed_step, parts=[[row]]))
        reductions = RowReductions((copies + 1) * len(row["input_ids"]))
        with reductions.watching():
            at_the_end = self._loss(
                partial(self._packed_step, parts=[[unlabelled] * copies + [row]])
            )
        if reductions.found:
            return f"calls {reductions.found} along each row, and a packed row holds many samples"
        if not same_value(
            self._conditions,
            MeasuredLoss(float(at_the_end), None),
            MeasuredLoss(float(alone), None),
        ):
            return "depends on a token's index in its row"
        return None

    def _shortened(self, row: Row, fraction: float) -> Row:
        format = self._pipeline.preview.format
        if attachments(row, format):  # Inputs such as images could not be shortened to match.
            return row
        has_token_labels = format.labels.by_token and "labels" in row
        first_label = int(np.argmax(row["labels"] != IGNORE_INDEX)) if has_token_labels else 0
        completion = min(len(row["input_ids"]) - first_label, _COMPLETION_TOKENS)
        stop = first_label + max(round(fraction * completion), _FEWEST_COMPLETION_TOKENS)
        row = piece_of(row, max(first_label - _PROMPT_TOKENS, 0), stop, "a row", format)
        if format.labels is Labels.NEXT:  # Some releases of Trainer would count the first label.
            row["labels"] = np.concatenate([[IGNORE_INDEX], row["labels"][1:]])
        return row

    def _measure(self, step: Step) -> MeasuredLoss:
        measured = self._conditions.measure(partial(self._loss, step))
        assert measured
        return measured

    def _loss(self, step: Step, switched_on: bool = False) -> Tensor:
        """Return the weighted sum of the losses that a step passes to ``accelerator.backward``."""

        def run() -> Tensor:
            trainer = dry_run_copy(self._trainer, self._switches, switched_on)
            losses = (weight * trainer.accelerator.take_loss() for weight in step(trainer))
            return sum(losses, torch.zeros(()))

        return self._conditions.run(run)

    def _padded_step(self, trainer: Any) -> Iterator[float]:
        """Take Trainer's own step. Two batches represent several micro-batches or several ranks."""
        args = trainer.args
        accumulates = args.gradient_accumulation_steps > 1
        batches = self._padded_batches(trainer, in_two=accumulates or self._ranks > 1)
        trainer._choice = BatchChoice(own_batches=contextlib.nullcontext)
        upstream.set_micro_batches_in_step(trainer, len(batches) if accumulates else 1)
        for batch in batches:
            counted = batches if accumulates or args.average_tokens_across_devices else [batch]
            _, labels = self._get_batch_samples(iter(counted), len(counted), args.device)
            if labels is not None and not accumulates:  # Each rank has only one of the batches.
                labels = labels / len(counted)
            try:
                # A method that was set on the object would be bound to the original trainer.
                type(trainer).training_step(trainer, trainer.model, dict(batch), labels)
            except KeyError as error:
                if error.args and error.args[0] in _LOADER_KEYS:
                    raise ForPackedBatchesError from None
                raise
            yield 1 if accumulates else 1 / len(batches)

    def _padded_batches(self, trainer: Any, in_two: bool) -> list[Any]:
        """Collate the rows as Trainer would, in one batch or in two."""
        rows = [with_lists(row) for row in self._rows]
        if type(trainer.data_collator) is PackedCollator:
            collate: Any = trainer.data_collator
        else:
            collate = upstream.training_collator(trainer)
            if not self._pipeline.preview.format.has_labels:  # The loader has added them.
                rows = [{name: row[name] for name in row if name != "labels"} for row in rows]
        return [collate(part) for part in ([rows[:2], rows[2:]] if in_two else [rows])]

    def _packed_step(self, trainer: Any, parts: list[list[Row]] | None = None) -> Iterator[float]:
        """Take PackedTrainer's step, with a batch for each list of rows in ``parts``.

        By default there are two batches, which divide the rows differently from the padded step.
        """
        pipeline = self._pipeline
        format = replace(pipeline.preview.format, layout=pipeline.settings.layout)
        parts = parts or [self._rows[:1], self._rows[1:]]
        batches = [dict(pipeline.collate(Rows(map(dict, part), format))) for part in parts]
        counts = [format.labels.count(batch) for batch in batches]
        total = (sum(counts, torch.tensor(0)) * self._ranks).clamp(min=1)
        trainer._choice = BatchChoice(loss_is_checked=True)
        for batch, count in zip(batches, counts, strict=True):
            batch["num_items_in_batch"] = total
            add_share(batch, count / total, False, len(self._rows) * self._ranks)
            inputs = upstream.to_device(trainer, batch)
            type(trainer).training_step(trainer, trainer.model, inputs, total)
            yield 1

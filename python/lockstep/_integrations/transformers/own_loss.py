"""Finds out whether a trainer's own loss means the same on the loader's batches.

The check takes one small step twice, on a copy of the trainer: once as Trainer would, on padded
micro-batches, and once as PackedTrainer would. Any teacher or reference runs as the loss calls it.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep import PackedCollator
from lockstep._model.check.compare import (
    ATTEMPTS,
    in_one_line,
    same_gradient,
    same_value,
)
from lockstep._model.check.conditions import Conditions, Measured
from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, LOOP_KEYS, PACKING_KEYS, Labels
from lockstep._model.sandbox import as_in_training
from lockstep._packing.adapter import Adapter
from lockstep._packing.fitting import mark
from lockstep._packing.rows import Row, Rows, attachments, cut

# The rows keep so many tokens before their first label, and these parts of so many from there on.
# A loss that weighs samples in another way than by their labels then gives another gradient.
_PROMPT, _LABELS, _PARTS = 128, 192, (1 / 8, 1, 1 / 3, 2 / 3)
# The student is moved this far, since a distillation loss has no gradient while it is its teacher.
_DISTORTION = 0.2
_LATE_STEP = 100_000  # stands for the end of a run, since a loss may add a term after a warm-up


class _ForPackedBatchesError(Exception):
    """The loss reads a key that only the loader's batches have, and so was written for them."""


def difference(trainer: Any, adapter: Adapter, count: Callable[..., Any]) -> str | None:
    """Return why the trainer's loss must not get the loader's batches, or None if it may.

    Args:
        count: Trainer's own ``get_batch_samples``, which counts a step's labels.
    """
    model = ModelInfo(trainer.model)
    if not model.runs_on(trainer.args.device):
        return "cannot be checked before the model has been sharded or moved"
    conditions = Conditions(model, model.weight.device)
    conditions.distortion = _DISTORTION
    gradients = [(weight, weight.grad) for weight in model.module.parameters()]
    try:
        with as_in_training(model), conditions.applied():
            steps = _Steps(trainer, adapter, conditions, count)
            return steps.difference(0) or steps.difference(_LATE_STEP)
    except _ForPackedBatchesError:
        return None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"fails in the check ({in_one_line(error)})"
    finally:
        for weight, gradient in gradients:  # A training_step may call backward by itself.
            weight.grad = gradient


class _Steps:
    """One step of a few rows, in both ways. Every rank takes the same one."""

    def __init__(
        self, trainer: Any, adapter: Adapter, conditions: Conditions, count: Callable[..., Any]
    ) -> None:
        self._trainer, self._adapter, self._conditions = trainer, adapter, conditions
        self._count = count
        self._ranks = trainer.args.world_size // trainer.get_tp_size()
        rows = itertools.cycle(reversed(adapter.sample_rows()))
        self._rows = [self._shortened(row, part) for row, part in zip(rows, _PARTS, strict=False)]

    def difference(self, global_step: int) -> str | None:
        conditions = self._conditions
        for attempt in range(ATTEMPTS):
            conditions.salt = 2 * attempt
            want = self._measure(self._padded, global_step)
            got = self._measure(self._packed, global_step)
            if want.gradient is None or not want.gradient.norm() > 0:
                return "gives no gradient that could be checked"
            if same_value(conditions, got, want) and same_gradient(
                conditions, got, want, lambda: self._measure(self._padded, global_step)
            ):
                return None
        return "gives another gradient on packed batches"

    def _shortened(self, row: Row, part: float) -> Row:
        format = self._adapter.source.format
        if attachments(row, format):
            return row
        by_token = format.labels.by_token and "labels" in row
        first = int(np.argmax(row["labels"] != IGNORE_INDEX)) if by_token else 0
        stop = first + max(round(part * min(len(row["input_ids"]) - first, _LABELS)), 3)
        row = cut(row, max(first - _PROMPT, 0), stop, "a row", format)
        if format.labels is Labels.NEXT:  # Some releases of Trainer would count the first label.
            row["labels"] = np.concatenate([[IGNORE_INDEX], row["labels"][1:]])
        return row

    def _measure(self, step: Callable[[Any], Iterator[float]], global_step: int) -> Measured:
        """Add up the losses that a step passes to ``accelerator.backward``, with its weights."""

        def loss() -> Tensor:
            silent, total = _silent_copy(self._trainer, global_step), torch.zeros(())
            for weight in step(silent):
                total = total + weight * sum(silent.accelerator.take_losses(), torch.zeros(()))
            return total

        measured = self._conditions.measure(lambda: self._conditions.run(loss))
        assert measured
        return measured

    def _padded(self, silent: Any) -> Iterator[float]:
        """Take Trainer's own step. Two batches stand for several micro-batches, or ranks."""
        args, has_labels = silent.args, self._adapter.source.has_labels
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
                if error.args[:1] in [(key,) for key in (*PACKING_KEYS, *LOOP_KEYS)]:
                    raise _ForPackedBatchesError from None
                raise
            yield 1 if accumulates else 1 / len(batches)

    def _packed(self, silent: Any) -> Iterator[float]:
        """Take PackedTrainer's step, in two batches that divide the rows in another way."""
        adapter = self._adapter
        format = replace(adapter.source.format, layout=adapter.layout)
        parts = self._rows[:1], self._rows[1:]
        batches = [dict(adapter.collate(Rows(map(dict, part), format))) for part in parts]
        counts = [format.labels.count(batch) for batch in batches]
        total = (sum(counts, torch.tensor(0)) * self._ranks).clamp(min=1)
        for batch, count in zip(batches, counts, strict=True):
            batch["num_items_in_batch"] = total
            mark(batch, count / total, False, len(self._rows) * self._ranks)
            type(silent).training_step(silent, silent.model, silent._prepare_input(batch), total)
            yield 1


def _as_stored(row: Row, has_labels: bool) -> Row:
    """Return a row as a collator expects it: with lists, and with no labels that it lacked."""
    kept = {name: value for name, value in row.items() if has_labels or name != "labels"}
    return {
        k: v.tolist() if isinstance(v, np.ndarray) and v.ndim == 1 else v for k, v in kept.items()
    }


def _silent_copy(trainer: Any, global_step: int) -> Any:
    """Return a copy of a trainer that logs nothing, updates nothing, and keeps its own metrics."""
    silent = copy.copy(trainer)
    vars(silent).update({name: _copied(value) for name, value in vars(trainer).items()})
    last = trainer.args.max_steps if trainer.args.max_steps > 0 else _LATE_STEP
    step = min(global_step, last - 1)
    epoch = trainer.args.num_train_epochs * step / last
    silent.state = replace(trainer.state, global_step=step, max_steps=last, epoch=epoch)
    silent.accelerator, silent.log = _KeepsLosses(trainer.accelerator), lambda *_, **__: None
    silent.current_gradient_accumulation_steps = 1
    silent.optimizer = silent._noise_alpha = silent._own_batches = None
    return silent


def _copied(value: Any) -> Any:
    """Copy the containers in which a loss may keep its metrics."""
    if isinstance(value, dict):
        value = copy.copy(value)
        dict.update(value, {name: _copied(item) for name, item in value.items()})
    return copy.copy(value) if isinstance(value, list | set) else value


class _KeepsLosses:
    """An accelerator that keeps each loss, in place of running its backward pass."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._losses: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def backward(self, loss: Tensor, **_: Any) -> None:
        self._losses.append(loss.float().cpu())

    def take_losses(self) -> list[Tensor]:
        losses, self._losses = self._losses, []
        return losses

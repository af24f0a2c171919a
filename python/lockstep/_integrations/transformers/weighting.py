"""Weights the loader's batches, so that the loss of a step is the mean over all of its labels.

A batch's loss is computed as if the batch were a whole step on one device, where every trainer,
model and loss function gives the mean over the labels. That mean is then multiplied by the batch's
share of the step's labels.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep import Targets
from lockstep._integrations.steps.passes import Passes
from lockstep._integrations.transformers.neftune import noisy_embeddings
from lockstep._model.check.conditions import is_checking
from lockstep._upstream import trainer as upstream
from lockstep._upstream.attributes import temporarily


def run_weighted(
    trainer: Any, model: Any, batch: dict[str, Any], training_step: Callable[..., Tensor]
) -> Tensor:
    """Run the passes of one of the loader's batches, and return the weighted loss, detached.

    Args:
        trainer: The PackedTrainer.
        model: The model, with any wrapper such as DDP.
        training_step: The method that PackedTrainer overrides, which runs the passes of a loss.
    """
    with (
        temporarily(trainer.args, average_tokens_across_devices=False),
        upstream.one_micro_batch_in_step(trainer),
    ):
        spreads = trainer.packing_kwargs.get("context_parallel")
        if not (spreads or is_checking()) and trainer._shares_loads():
            return _run_step_together(trainer, model, batch, training_step)
        with (
            _weighting(trainer, batch) as (inputs, labels_in_batch, weighted_loss),
            temporarily(trainer, compute_loss=weighted_loss),
        ):
            return training_step(model, inputs, labels_in_batch)


def _run_step_together(
    trainer: Any, model: Any, batch: dict[str, Any], training_step: Callable[..., Tensor]
) -> Tensor:
    """Wait for a step's last batch, so that all its batches share an offloaded model's loads."""
    if not (batches := trainer._collect_step(batch)):
        return torch.zeros((), device=trainer.args.device)

    def loss_of(batch: dict[str, Any]) -> Tensor:
        with _weighting(trainer, batch) as (inputs, labels_in_batch, weighted_loss):
            return weighted_loss(model, inputs, num_items_in_batch=labels_in_batch)

    passes = Passes(trainer, model, None, training_step, trainer._known_loss.around_passes)
    losses = [partial(loss_of, batch) for batch in batches]
    return passes.run_together(losses, trainer._own_batches.groups(batches))[0]


@contextlib.contextmanager
def _weighting(
    trainer: Any, batch: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], Tensor, Callable[..., Tensor]]]:
    """Yield the inputs of a batch's loss, its number of labels, and a weighted ``compute_loss``."""
    share, labels_in_step = batch["loss_share"], batch["num_items_in_batch"]
    loss_inputs: contextlib.AbstractContextManager[Any] = contextlib.nullcontext(batch)
    if "past_key_values" in batch:  # The batch's samples are shared, or cut across ranks.
        # This rank computes the labels that its tokens predict, which may be another rank's.
        targets = Targets(batch)
        share = len(targets.labels) / labels_in_step
        loss_inputs = trainer._support.inputs_for_targets(batch, targets)
    labels_in_batch = (share * labels_in_step).round().long().clamp(min=1)
    compute_loss = trainer.compute_loss

    def weighted_loss(*args: Any, **kwargs: Any) -> Tensor:
        # DDP divides the gradient by the number of ranks. A batch without labels may give NaN.
        loss = compute_loss(*args, **kwargs) * share * trainer._num_replicas
        return torch.where(share > 0, loss, 0)

    with noisy_embeddings(trainer.model, trainer._neftune_alpha, batch), loss_inputs as inputs:
        inputs = {**inputs, "num_items_in_batch": labels_in_batch}
        if trainer._choice.loss_is_checked:
            # The loss was written for Trainer's batches, so it may add this key itself.
            del inputs["num_items_in_batch"]
        yield inputs, labels_in_batch, weighted_loss

"""Runs the forward and backward passes of many batches, and loads each layer once for all."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._offload.training.parameter import TrainedTensor, find_training_source
from lockstep._offload.training.source import TrainingSource
from lockstep._offload.training.turns import take_turns
from lockstep._upstream.torch.autograd import edges_into_leaves
from lockstep._upstream.torch.tensors import has_gradient_hooks


def accumulate(
    model: nn.Module, batches: Iterable[Any], function: Callable[[Any, Any], Tensor] | None = None
) -> list[Tensor]:
    """Add the gradients of several batches to a model's, loading each offloaded layer once for all.

    The effect is that of ``function(model, batch).backward()`` for each batch. The batches go
    through a model that was offloaded with ``train=True`` together, one layer at a time, so the
    bytes that a step moves do not grow with the number of batches. The activations of all batches
    exist at once, so turn gradient checkpointing on. Any other model runs one batch after another.

    Each batch runs on its own thread, as under ``score``, and has random numbers of its own.

    Args:
        model: Any module, usually one that ``offload_pretrained`` returned.
        batches: The micro-batches of one optimizer step.
        function: Takes the model and a batch, and returns that batch's loss, scaled as it should
            count in the step. The default returns ``model(**batch).loss / len(batches)``.

    Returns:
        The loss of each batch, detached.

    Raises:
        TypeError: If ``batches`` is a single mapping or tensor.
    """
    if isinstance(batches, Mapping | Tensor):
        raise TypeError("batches is a single batch\nhint: pass a list of them")
    batches = list(batches)
    loss_of = function or (lambda model, batch: model(**batch).loss / len(batches))
    source = find_training_source(model)
    if source is None or len(batches) < 2:
        return [_differentiate(loss_of(model, batch)) for batch in batches]

    def run(source: TrainingSource, batch: Any) -> Tensor:
        with source.saving_activations():
            loss = loss_of(model, batch)
        _hand_on_each_use(loss)
        return _differentiate(loss)

    with source.interleaving():
        return take_turns([partial(run, source, batch) for batch in batches], model, source.device)


def _differentiate(loss: Tensor) -> Tensor:
    torch.autograd.backward(loss)
    return loss.detach()


def _hand_on_each_use(loss: Tensor) -> None:
    """Send each part of a tied weight's gradient to the training state as soon as it is computed.

    Autograd would keep the head's part until the embedding's part arrives, once for every batch.
    A weight with a hook is left to autograd, because the hook must see the whole gradient.
    """
    for leaf, edges in edges_into_leaves(loss).items():
        if isinstance(leaf, TrainedTensor) and len(edges) > 1 and not has_gradient_hooks(leaf):
            for node, position in edges:
                node.register_hook(partial(_hand_on, leaf, position))


def _hand_on(
    parameter: TrainedTensor, position: int, gradients: tuple[Tensor | None, ...], _: Any
) -> tuple[Tensor | None, ...]:
    if (gradient := gradients[position]) is not None:
        parameter.source.take_gradient(parameter.weight, gradient, is_shared=True)
    return (*gradients[:position], None, *gradients[position + 1 :])

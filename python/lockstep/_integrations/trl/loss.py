"""Runs a TRL trainer's ``compute_loss`` with a plain function in place of the model."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from lockstep._errors import InputError
from lockstep._integrations.trl.scores import ModelCall, ScoresByRow
from lockstep._upstream.attributes import temporarily
from lockstep._upstream.trl.losses import discard_metrics


def record_model_call(trainer: Any, micro_batch: dict[str, Any]) -> ModelCall:
    """Return the call that the loss makes of the model for a micro-batch, without running it."""

    def stop_at_the_call(**arguments: Any) -> None:
        raise _ModelCalledError(ModelCall.from_arguments(**arguments))

    try:
        dry_run_copy(trainer).compute_loss(stop_at_the_call, micro_batch)
    except _ModelCalledError as called:
        return called.call
    raise InputError(
        "the loss does not call the model that it is given",
        "have compute_loss call its model argument, and not self.model",
    )


def loss_and_gradients(
    trainer: Any,
    micro_batch: dict[str, Any],
    call: ModelCall,
    policy: ScoresByRow,
    reference: ScoresByRow,
    router_loss: Tensor,
) -> tuple[Tensor, dict[int, Tensor]]:
    """Compute a micro-batch's loss from scores that are already known.

    Args:
        trainer: The trainer whose ``compute_loss`` runs.
        micro_batch: The inputs of that method.
        call: What ``record_model_call`` returned for the micro-batch.
        policy: The trained model's scores. Rows that are missing get zeros.
        reference: The reference model's scores, likewise.
        router_loss: The auxiliary loss that both models are to report.

    Returns:
        The loss, and its gradient with respect to each tensor of ``policy``.

    Raises:
        InputError: If the loss also has a gradient for something other than those scores.
    """
    leaves = {row: scores.detach().requires_grad_() for row, scores in policy.items()}
    with temporarily(trainer, ref_model=lambda **_: call.output(reference, router_loss)):
        loss = trainer.compute_loss(lambda **_: call.output(leaves, router_loss), micro_batch)
    if not _leaf_nodes(loss) <= {get_gradient_edge(leaf).node for leaf in leaves.values()}:
        raise InputError(
            "the loss trains weights in another way than through its one call of the model",
            "use TRL's own trainer",
        )
    gradients = torch.autograd.grad(loss, list(leaves.values())) if leaves else ()
    return loss.detach(), dict(zip(leaves, gradients, strict=True))


def dry_run_copy(trainer: Any) -> Any:
    """Return a copy of a trainer whose loss logs no metrics and waits for no other rank."""
    copied = copy.copy(trainer)
    discard_metrics(copied)
    copied.accelerator = _SingleRankAccelerator(trainer.accelerator)
    return copied


def _leaf_nodes(loss: Tensor) -> set[Node]:
    """Return the nodes of the autograd graph at which a backward pass would store gradients."""
    seen: set[Node] = set()
    to_visit = [loss.grad_fn]
    while to_visit:
        if (node := to_visit.pop()) is not None and node not in seen:
            seen.add(node)
            to_visit += [following for following, _ in node.next_functions]
    return {node for node in seen if not node.next_functions}


class _ModelCalledError(Exception):
    """Ends ``compute_loss`` as soon as it calls the model."""

    def __init__(self, call: ModelCall) -> None:
        self.call = call


class _SingleRankAccelerator:
    """An accelerator whose collectives return this rank's own tensor at once."""

    sync_gradients = False  # GRPOTrainer updates its adaptive entropy weight when this is true.

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return tensor.detach()

    gather_for_metrics = reduce = gather

"""Runs a trainer's own loss with a stand-in for the model."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep._integrations.setting import setting
from lockstep._integrations.trl.trainers.scores import Call

Lines = Mapping[int, Tensor]  # the scores of some samples of a micro-batch


def record(trainer: Any, micro_batch: dict[str, Any]) -> Call:
    """Return what the loss asks of the model."""

    def model(**inputs: Any) -> None:
        raise _AskedError(Call.of(**inputs))

    try:
        silenced(trainer).compute_loss(model, micro_batch)
    except _AskedError as asked:
        call: Call = asked.args[0]
        return call
    raise ValueError("the loss does not call the model that it is given\nhint: have it do so")


def differentiate(
    trainer: Any,
    micro_batch: dict[str, Any],
    call: Call,
    policy: Lines,
    reference: Lines,
    aux_loss: Tensor,
) -> tuple[Tensor, dict[int, Tensor]]:
    """Return the loss under some scores, and its gradient for those of the policy."""
    leaves = {line: scores.detach().requires_grad_() for line, scores in policy.items()}
    with setting(trainer, ref_model=lambda **_: call.answer(reference, aux_loss)):
        loss = trainer.compute_loss(lambda **_: call.answer(leaves, aux_loss), micro_batch)
    if not set(map(id, _leaves(loss))) <= set(map(id, leaves.values())):
        raise ValueError(
            "the loss trains weights in another way than through its one call of the model\n"
            "hint: use TRL's own trainer"
        )
    gradients = torch.autograd.grad(loss, [*leaves.values()]) if leaves else ()
    return loss.detach(), dict(zip(leaves, gradients, strict=True))


def silenced(trainer: Any) -> Any:
    """Return a copy of a trainer whose loss records nothing, and waits for no other rank."""
    silent = copy.copy(trainer)
    silent._metrics = defaultdict(lambda: defaultdict(list))
    silent.accelerator = _Alone(trainer.accelerator)
    return silent


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, *nodes}
    for node in filter(None, nodes):
        if hasattr(node, "variable"):
            yield node.variable
        nodes += (found := {following for following, _ in node.next_functions} - seen)
        seen |= found


class _AskedError(Exception):
    """Ends a loss once it has said what it needs."""


class _Alone:
    """An accelerator for which the other ranks have nothing to add."""

    sync_gradients = False

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return tensor.detach()

    gather_for_metrics = reduce = gather

"""Runs a trainer's ``compute_loss`` with plain functions in place of its models."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from lockstep._integrations.steps.calls import ModelCall, Role, unpackable
from lockstep._integrations.steps.heads import Head
from lockstep._integrations.steps.losses import KnownLoss
from lockstep._integrations.steps.samples import Scores
from lockstep._model.sandbox import separate_autograd
from lockstep._upstream.torch.autograd import leaves_of

# Takes the role and the keyword arguments of a call, and returns the model's output.
Answer = Callable[[Role, Mapping[str, Any]], Any]


@dataclass
class MicroBatch:
    """One of the trainer's micro-batches, with all that another rank needs to compute its loss.

    Attributes:
        inputs: The inputs of ``compute_loss``.
        num_items: The count that Trainer passes as ``num_items_in_batch``.
        calls: The calls that the loss makes, in order.
        gradients: The gradient of the loss with respect to the trained scores, if those are zeros.
        exchanged: What each of the loss's collectives returns, if that has been recorded.
    """

    inputs: Mapping[str, Any]
    num_items: Any
    calls: list[ModelCall] = field(default_factory=list)
    gradients: Scores = field(default_factory=dict)
    exchanged: list[Tensor] = field(default_factory=list)


def run_loss(loss: KnownLoss, trainer: Any, answer: Answer, compute: Callable[[Any], Any]) -> Any:
    """Return ``compute(model)`` for a model, and a reference, whose calls ``answer`` answers."""

    def model(**arguments: Any) -> Any:
        return answer(Role.TRAINED if torch.is_grad_enabled() else Role.POLICY, arguments)

    vars(model)["training"] = trainer.model.training  # A loss may ask whether it is evaluating.
    with loss.replacing_reference(trainer, lambda **arguments: answer(Role.REFERENCE, arguments)):
        return compute(model)


class Replay:
    """Computes the losses of one step's micro-batches from scores, without running a model.

    Only ``final`` uses the trainer itself. The other methods use a copy that logs nothing.
    """

    def __init__(self, loss: KnownLoss, head: Head) -> None:
        self._known, self._head, self._device = loss, head, loss.trainer.args.device
        self._copy = copy.copy(loss.trainer)
        loss.silence(self._copy)

    def record(self, inputs: Mapping[str, Any], num_items: Any) -> MicroBatch:
        """Find the calls that a micro-batch's loss makes. This waits for no other rank.

        Raises:
            InputError, InexactError: If a call cannot be packed.
        """
        micro_batch = MicroBatch(inputs, num_items)

        def describe(role: Role, arguments: Mapping[str, Any]) -> tuple[ModelCall, Scores]:
            micro_batch.calls.append(call := self._head.describe(role, arguments))
            return call, self._head.zeros(call)

        self._collectives_return(Tensor.detach)
        _, micro_batch.gradients = self._run(self._copy, micro_batch, describe)
        micro_batch.inputs = self._known.without_images(inputs)
        return micro_batch

    def record_collectives(self, micro_batch: MicroBatch, scores: Sequence[Scores]) -> None:
        """Note what the loss gets from other ranks. All ranks must call this together.

        KTO's loss, for example, averages a term without gradients over all ranks.
        """

        def note(collective: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            micro_batch.exchanged.append(result := collective(*args, **kwargs).detach())
            return result

        self._copy.accelerator = _Accelerator(self._known.trainer.accelerator, note)
        self._run(self._copy, micro_batch, _in_order(micro_batch, scores))

    def gradients(self, micro_batch: MicroBatch, scores: Sequence[Scores]) -> Scores:
        """Return the gradient for the trained scores, given the scores of each call."""
        exchanged = iter(micro_batch.exchanged)
        self._collectives_return(lambda own: next(exchanged, own).detach().to(own.device))
        return self._run(self._copy, micro_batch, _in_order(micro_batch, scores))[1]

    def final(self, micro_batch: MicroBatch, scores: Sequence[Scores]) -> tuple[Tensor, Scores]:
        """Return the loss and its gradient, and let the trainer log its metrics."""
        return self._run(self._known.trainer, micro_batch, _in_order(micro_batch, scores))

    def _collectives_return(self, result: Callable[[Tensor], Tensor]) -> None:
        accelerator = self._known.trainer.accelerator
        self._copy.accelerator = _Accelerator(accelerator, lambda _, own, *__, **___: result(own))

    @separate_autograd()  # Offloading would take this backward pass for the model's.
    def _run(
        self,
        trainer: Any,
        micro_batch: MicroBatch,
        scores_for: Callable[[Role, Mapping[str, Any]], tuple[ModelCall, Scores]],
    ) -> tuple[Tensor, Scores]:
        trained: list[Scores] = []

        def answer(role: Role, arguments: Mapping[str, Any]) -> Any:
            call, scores = scores_for(role, arguments)
            if role is Role.TRAINED:
                scores = {name: values.detach().requires_grad_() for name, values in scores.items()}
                trained.append(scores)
            return self._head.output(call, scores, arguments)

        inputs, count = send_to_device((micro_batch.inputs, micro_batch.num_items), self._device)
        compute = partial(trainer.compute_loss, num_items_in_batch=count)
        with trainer.compute_loss_context_manager():
            loss = run_loss(self._known, trainer, answer, lambda model: compute(model, {**inputs}))
        leaves = [leaf for scores in trained for leaf in scores.values()]
        if len(trained) != 1 or not set(leaves_of(loss)) <= set(leaves):
            raise unpackable(
                "the loss trains weights in another way than through one call of the model that it "
                "is given"
            )
        gradients = zip(
            trained[0], torch.autograd.grad(loss, leaves, allow_unused=True), strict=True
        )
        return loss.detach(), {name: values for name, values in gradients if values is not None}


def _in_order(
    micro_batch: MicroBatch, scores: Sequence[Scores]
) -> Callable[[Role, Mapping[str, Any]], tuple[ModelCall, Scores]]:
    answers: Iterator[tuple[ModelCall, Scores]] = zip(micro_batch.calls, scores, strict=True)
    return lambda *_: next(answers)


class _Accelerator:
    """An accelerator that hands each collective, and its arguments, to a function."""

    sync_gradients = False  # GRPOTrainer updates its adaptive entropy weight when this is true.

    def __init__(self, accelerator: Any, run_collective: Callable[..., Tensor]) -> None:
        self._accelerator, self._run_collective = accelerator, run_collective

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._accelerator, name)
        is_collective = name in ("gather", "gather_for_metrics", "reduce")
        return partial(self._run_collective, value) if is_collective else value

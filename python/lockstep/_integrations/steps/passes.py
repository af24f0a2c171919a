"""Runs forward and backward passes with all that the trainer does around them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep import accumulate
from lockstep._memory import Group
from lockstep._upstream import trainer as upstream
from lockstep._upstream.accelerate import syncs_each_batch
from lockstep._upstream.attributes import temporarily


@dataclass(frozen=True)
class Passes:
    """The passes of one optimizer step.

    Attributes:
        model: The model, with any wrapper such as DDP.
        num_items: The count that Trainer passes as ``num_items_in_batch``.
        training_step: Trainer's own method, which scales a loss and runs its backward pass.
        around: Returns the context that a subclass of Trainer has around that method.
    """

    trainer: Any
    model: Any
    num_items: Any
    training_step: Callable[..., Tensor]
    around: Callable[[], contextlib.AbstractContextManager[Any]]

    def run(self, compute_loss: Callable[[], Tensor], is_last: bool) -> Tensor:
        """Run the passes of a loss, and return the factor that the trainer multiplied it by."""

        def with_value_of_one(*_: Any, **__: Any) -> Tensor:
            loss = compute_loss()
            return loss - loss.detach() + 1

        with temporarily(self.trainer, compute_loss=with_value_of_one):
            return self.run_micro_batch({}, is_last)

    def run_together(
        self, losses: Sequence[Callable[[], Tensor]], groups: Iterable[Group]
    ) -> tuple[Tensor, Tensor]:
        """Run the passes of a step's losses, so that each group shares an offloaded model's loads.

        The losses of a group take turns, so none may set an attribute of the trainer for itself.

        Returns:
            The sum of the losses, and the factor that the trainer multiplies a loss by.
        """
        # The trainer runs its passes on a constant, to show how it would scale the real losses.
        one = torch.ones((), device=self.trainer.args.device, requires_grad=True)
        scale, total = self.run(lambda: one, is_last=True), torch.zeros_like(one)
        gradient_scale = one.grad  # This also includes what the accelerator does to a loss.
        assert gradient_scale is not None

        def scaled_loss(_: Any, compute_loss: Callable[[], Tensor]) -> Tensor:
            with self.trainer.compute_loss_context_manager():
                loss = compute_loss()
            total.add_(loss.detach())
            return loss * gradient_scale

        for batches, context in groups:
            with context:
                accumulate(self.trainer.model, losses[batches], scaled_loss)
        return total, scale

    def run_micro_batch(self, inputs: Mapping[str, Any], is_last: bool) -> Tensor:
        """Run the passes of the trainer's loss on inputs that it has prepared already.

        The gradients are reduced over the ranks after the step's last batch only, where that pays.
        Sharded models reduce after every batch, because FSDP would otherwise keep the gradients of
        the whole model on every rank.
        """
        trainer, accelerator = self.trainer, self.trainer.accelerator
        is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        reduces = is_last or is_sharded or syncs_each_batch(accelerator)
        with (
            self.marking_last(is_last),
            contextlib.nullcontext() if reduces else accelerator.no_sync(self.model),
            upstream.inputs_already_prepared(trainer),
            self.around(),
        ):
            return self.training_step(self.model, inputs, self.num_items)

    @contextlib.contextmanager
    def marking_last(self, is_last: bool) -> Iterator[None]:
        """Tell the loss and DeepSpeed whether the step ends with the present batch."""
        accelerator = self.trainer.accelerator
        before, accelerator.sync_gradients = accelerator.sync_gradients, is_last
        try:
            yield
        finally:
            accelerator.sync_gradients = before

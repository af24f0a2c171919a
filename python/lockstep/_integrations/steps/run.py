"""What the packed steps and evaluations of one run have in common."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor

from lockstep._errors import InexactError, InputError
from lockstep._integrations.steps.calls import ModelCall, Role, unpackable
from lockstep._integrations.steps.heads import Batch
from lockstep._integrations.steps.longest import longest_micro_batches
from lockstep._integrations.steps.losses import KnownLoss
from lockstep._integrations.steps.packer import Limits, PackedBatches, Packer
from lockstep._integrations.steps.passes import Passes
from lockstep._integrations.steps.replay import MicroBatch, Replay, run_loss
from lockstep._integrations.steps.samples import REWARD
from lockstep._integrations.steps.savings import Savings
from lockstep._integrations.steps.scoring import samples_of, scores_without_gradients
from lockstep._integrations.steps.step import Step

Value = TypeVar("Value")

log = logging.getLogger("lockstep")


class NotPackedError(Exception):
    """A step or a pass cannot be packed, and nothing of it has had any effect on any rank."""

    def __init__(self, cause: InputError | InexactError) -> None:
        self.cause = cause


class PackedRun:
    """Runs a trainer's steps, and its passes without gradients, on packed batches.

    All ranks must construct this object and call its methods together. Each method raises a
    ``NotPackedError`` on all ranks if any rank's samples cannot be packed.

    Attributes:
        savings: The tokens of all steps so far.
    """

    def __init__(self, loss: KnownLoss, limits: Limits) -> None:
        self._loss, self._trainer = loss, loss.trainer
        self._head, *_ = _on_all_ranks(loss.new_head, shared=lambda _: None)
        self._packer = Packer(self._trainer, self._head, limits)
        # The head needs one matrix product less if it knows its gradient in the forward pass.
        self._expects_constant_gradient = loss.is_linear
        self.savings = Savings()

    def take_step(self, passes: Passes, own_inputs: Sequence[Mapping[str, Any]]) -> Tensor:
        """Take the step of this rank's micro-batches, and return this rank's loss."""
        replay = Replay(self._loss, self._head)
        step = self._record(replay, own_inputs, passes.num_items)
        with _unless_inexact():
            if self._packer.must_measure(step.samples):
                self._prepare(step, passes, replay)
            self._packer.measure_images(step.samples, self._weightless_passes(step, passes))
            packed = self._pack(step)
            step.score_without_gradients(passes.model, self._packer, packed)
        step.share_collectives(replay)
        scale = step.train(passes, replay, self._packer, packed, self._expects_constant_gradient)
        loss = step.log_and_check(passes, replay) * scale
        self._expects_constant_gradient = self._loss.is_linear or (
            step.had_constant_gradient and self._head.scores_labels
        )
        is_first = not self.savings.computed
        self.savings += step.savings(packed)
        if is_first and self._trainer.is_world_process_zero():
            log.warning("lockstep: the first step had %s", self.savings)
        return loss

    def without_gradients(self, model: Any, compute: Callable[[Any], Value]) -> Value:
        """Return ``compute(model)``, with each call of the model or the reference packed."""
        head, accelerator = self._head, self._trainer.accelerator

        def answer(role: Role, arguments: Mapping[str, Any]) -> Any:
            with head.describing():
                describe = partial(head.describe, role, arguments)
                call, *calls = _on_all_ranks(describe, shared=ModelCall.for_other_ranks)
            calls[accelerator.process_index] = call
            samples = samples_of(calls, head)
            with _unless_inexact():
                batches = self._packer.pack(samples).batches
            with self._loss.model_for(role, model, head.reference) as chosen:
                scores = scores_without_gradients(head, chosen, samples, batches, accelerator)
            return head.output(call, samples.of_call(scores, accelerator.process_index), arguments)

        result: Value = run_loss(self._loss, self._trainer, answer, compute)
        return result

    def _record(
        self, replay: Replay, own_inputs: Sequence[Mapping[str, Any]], num_items: Any
    ) -> Step:
        """Run stage 1 of a step."""

        def for_other_ranks(micro_batch: MicroBatch) -> MicroBatch:
            needs_inputs = not self._loss.is_linear or any(
                call.has_router_loss for call in micro_batch.calls
            )
            parts = micro_batch.inputs if needs_inputs else {}, num_items, micro_batch.gradients
            inputs, count, gradients = send_to_device(parts, "cpu")
            calls = [call.for_other_ranks() for call in micro_batch.calls]
            return MicroBatch(inputs, count, calls, gradients)

        with self._head.describing():
            own, *by_rank = _on_all_ranks(
                lambda: [replay.record(inputs, num_items) for inputs in own_inputs],
                shared=lambda own: list(map(for_other_ranks, own)),
            )
        rank = self._trainer.accelerator.process_index
        by_rank[rank], first = own, sum(map(len, by_rank[:rank]))
        micro_batches = [micro_batch for of_rank in by_rank for micro_batch in of_rank]
        if len({tuple(call.role for call in each.calls) for each in micro_batches}) > 1:
            raise NotPackedError(unpackable("the loss makes other calls for some micro-batches"))
        return Step(self._loss, self._head, micro_batches, range(first, first + len(own)))

    def _pack(self, step: Step) -> PackedBatches:
        groups = step.groups(self._packer.sizes.max_tokens)
        return self._packer.pack_for_training(step.samples, groups, not self._loss.generates)

    def _prepare(self, step: Step, passes: Passes, replay: Replay) -> None:
        """Measure and check the model for the longest rows that the run is known to have.

        A row that fits in no way is then an error at once, and later steps need no further check.
        """
        for inputs in [] if self._loss.generates else longest_micro_batches(self._trainer):
            # If such a row cannot be packed, its own step will say why.
            with contextlib.suppress(InputError, InexactError), self._head.describing():
                extra = replay.record(inputs, passes.num_items)
                if not any(call.images for call in extra.calls):  # Each rank numbers its own.
                    step = step.with_micro_batch(extra)
        self._packer.measure(step.samples, self._weightless_passes(step, passes))
        if self._trainer.is_world_process_zero():
            log.warning("lockstep: %s", self._packer.plan)
        with contextlib.suppress(InexactError):  # Steps without such long rows may yet be exact.
            self._pack(step)

    def _weightless_passes(self, step: Step, passes: Passes) -> Callable[[Batch], None]:
        """Return a function that runs both passes of a batch, and adds zero to the gradients."""

        def weightless_loss(batch: Batch) -> Tensor:
            labels = int((batch["labels"] >= 0).sum()) if self._expects_constant_gradient else 0
            expected = {"log_probs": torch.ones(labels)} if labels else {}
            scores = self._head.score(passes.model, step.samples.calls[0], batch, expected)
            trained: Tensor = scores["log_probs" if self._head.scores_labels else REWARD]
            return trained.sum() * 0

        def run(batch: Batch) -> None:
            passes.run(partial(weightless_loss, batch), is_last=False)

        return run


def _on_all_ranks(
    compute: Callable[[], Any], shared: Callable[[Any], Any] = lambda value: value
) -> list[Any]:
    """Return this rank's result, followed by the ``shared`` part of each rank's result."""
    try:
        own = compute()
        outcome = shared(own)
    except (InputError, InexactError) as error:
        own = outcome = error
    outcomes = gather_object([outcome])
    for outcome in outcomes:
        if isinstance(outcome, InputError | InexactError):
            raise NotPackedError(outcome)
    return [own, *outcomes]


@contextlib.contextmanager
def _unless_inexact() -> Iterator[None]:
    """Turn the verdict of the model's check, which all ranks get, into a ``NotPackedError``."""
    try:
        yield
    except InexactError as error:
        raise NotPackedError(error) from None

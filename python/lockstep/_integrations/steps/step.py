"""One optimizer step on packed batches. It has these stages:

1. The loss of each micro-batch runs on scores of zero, which shows the calls that the loss makes.
   Every rank learns the calls of all ranks.
2. The calls that need no gradients, such as those of a reference model, are packed and computed.
3. The trained model runs on each packed batch. The loss of every micro-batch with samples in that
   batch is computed from the real scores of those samples. A sample's gradient does not depend on
   the scores of other samples, so it is exactly the trainer's gradient, and the backward pass can
   run at once. A linear loss needs none of this, since stage 1 has found its gradient already.
4. Each micro-batch's loss is computed once more, from all of its real scores. That gives the
   trainer's own loss and metrics. It also checks that the gradients of stage 3 were right.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from lockstep._errors import InputError
from lockstep._integrations.steps.calls import Role
from lockstep._integrations.steps.heads import Batch, Head
from lockstep._integrations.steps.losses import KnownLoss
from lockstep._integrations.steps.packer import PackedBatches, Packer
from lockstep._integrations.steps.passes import Passes
from lockstep._integrations.steps.replay import MicroBatch, Replay
from lockstep._integrations.steps.samples import EXPERT_COUNTS, Scores, sample_numbers
from lockstep._integrations.steps.savings import Savings
from lockstep._integrations.steps.scoring import (
    samples_of,
    scores_without_gradients,
    summed_over_ranks,
)
from lockstep._model.segments import Indices

# The relative difference within which two gradients of a loss count as equal. Both come from the
# same float32 operations, so this leaves ample room for rounding.
_GRADIENT_TOLERANCE = 1e-3


class Step:
    """The micro-batches of all ranks for one optimizer step, and what has been computed of them.

    Args:
        micro_batches: The recorded micro-batches of all ranks, in the order of the ranks.
        own: The numbers of this rank's micro-batches.

    Attributes:
        samples: The samples of the trained model. Its call with a given number belongs to the
            micro-batch with that number.
        had_constant_gradient: Whether stage 1 turned out to have found the real gradient.
    """

    def __init__(
        self, loss: KnownLoss, head: Head, micro_batches: Sequence[MicroBatch], own: range
    ) -> None:
        self._loss, self._head, self._accelerator = loss, head, loss.trainer.accelerator
        self._micro_batches, self._own = micro_batches, own
        # Each of these lists has an entry for each call that one micro-batch makes.
        self._roles = [call.role for call in micro_batches[0].calls]
        by_order = zip(*(micro_batch.calls for micro_batch in micro_batches), strict=True)
        self._samples = [samples_of(calls, head) for calls in by_order]
        self._scores = [Scores() for _ in self._roles]
        self._trained = self._roles.index(Role.TRAINED)
        self.samples = self._samples[self._trained]
        # The trained model's scores that all ranks have computed ahead, without gradients.
        self._ahead: Scores = {}
        self._used_gradients: Scores = {}
        self.had_constant_gradient = False

    def with_micro_batch(self, extra: MicroBatch) -> "Step":
        """Return a step that has one more micro-batch, which belongs to no rank."""
        return Step(self._loss, self._head, [*self._micro_batches, extra], self._own)

    def groups(self, max_tokens: int) -> Indices | None:
        """Return a number for each sample that is equal for samples which must share a batch.

        A router's loss couples all samples of a micro-batch. They stay together if they fit.
        """
        if self.samples.calls[0].has_router_loss and not self._splits_router_loss(max_tokens):
            return self.samples.call_numbers
        return self.samples.pairs() if self._loss.compares_pairs else None

    def score_without_gradients(self, model: Any, packer: Packer, packed: PackedBatches) -> None:
        """Run stage 2. The experts that a divided micro-batch chooses are also counted here.

        Calls on the same samples get the same batches. A reference that still equals the policy
        then has the same rounding errors, so their difference is exactly zero, as it is unpacked.
        """
        head, known = self._head, [(self.samples, packed)]
        for order, (role, wanted) in enumerate(zip(self._roles, self._samples, strict=True)):
            if role is Role.TRAINED:
                continue
            if not any(wanted.equals(samples) for samples, _ in known):
                known.append((wanted, packer.pack(wanted)))
            batches = next(each.batches for samples, each in known if wanted.equals(samples))
            with self._loss.model_for(role, model, head.reference) as chosen:
                self._scores[order] = scores_without_gradients(
                    head, chosen, wanted, batches, self._accelerator
                )
        if self._splits_router_loss(packer.sizes.max_tokens):
            scores = scores_without_gradients(
                head, model, self.samples, packed.batches, self._accelerator
            )
            self._ahead = {EXPERT_COUNTS: scores[EXPERT_COUNTS]}

    def share_collectives(self, replay: Replay) -> None:
        """Tell all ranks what each loss gets from other ranks, given the scores of stage 2."""
        if self._accelerator.num_processes == 1 or len(self._roles) == 1:
            return
        own = [self._micro_batches[number] for number in self._own]
        for number, micro_batch in zip(self._own, own, strict=True):
            replay.record_collectives(micro_batch, self._scores_of_calls(number))
        exchanged = gather_object([[result.cpu() for result in each.exchanged] for each in own])
        for micro_batch, results in zip(self._micro_batches, exchanged, strict=True):
            micro_batch.exchanged = results

    def train(
        self,
        passes: Passes,
        replay: Replay,
        packer: Packer,
        packed: PackedBatches,
        expects_constant_gradient: bool,
    ) -> Tensor:
        """Run stage 3, and return the factor by which the trainer multiplies each loss."""
        first = self._first_gradients()
        by_label = self.samples.by_label()
        if expects_constant_gradient:
            by_label["log_probs"] = first["log_probs"]

        def surrogate_loss(batch: Batch) -> Tensor:
            """Return a sum whose gradient is the part of the loss's that flows through a batch."""
            numbers = sample_numbers(batch)
            own = self.samples.pick(by_label, numbers)
            scores = self._head.score(passes.model, self.samples.calls[0], batch, own)
            self.samples.store(self._scores[self._trained], numbers, scores)
            of_all = first if self.is_linear else self._gradients(replay, numbers, first)
            gradients = self.samples.pick(of_all, numbers)
            self.samples.store(self._used_gradients, numbers, gradients)
            # A filler batch gives empty sums, but other ranks still wait for its backward pass.
            return torch.stack([(scores[n] * gradients[n]).sum() for n in gradients]).sum()

        # Spread samples need their collectives in one order on all ranks, and cannot take turns.
        if passes.trainer._is_offloaded and not packed.are_spread:
            losses = [partial(surrogate_loss, batch) for batch in packed.batches]
            with self._head.scoring_together():
                return passes.run_together(losses, packer.groups(packed.batches))[1]
        for batch in packed.batches:
            with packer.recomputing(batch, packed.are_spread):
                scale = passes.run(partial(surrogate_loss, batch), batch is packed.batches[-1])
        return scale

    def log_and_check(self, passes: Passes, replay: Replay) -> Tensor:
        """Run stage 4, and return the sum of the losses of this rank's micro-batches."""
        self._scores[self._trained], used = summed_over_ranks(
            [self._scores[self._trained], self._used_gradients], self._accelerator
        )
        losses, differences = [], []
        for number in self._own:
            micro_batch = self._micro_batches[number]
            with passes.marking_last(number == self._own[-1]):
                loss, exact = replay.final(micro_batch, self._scores_of_calls(number))
            others = self.samples.of_call(used, number), micro_batch.gradients
            losses.append(loss)
            differences.append(torch.stack([_differs(exact, other) for other in others]))
        is_wrong, has_changed = self._accelerator.reduce(sum(differences), "sum").tolist()
        if is_wrong:
            raise InputError(
                "a sample's gradient depends on the scores of other samples, which were computed "
                "in another batch",
                "leave out max_tokens",
                ["max_tokens"],
            )
        self.had_constant_gradient = not has_changed
        return torch.stack(losses).sum()

    def savings(self, packed: PackedBatches) -> Savings:
        """Count the trained model's tokens on all ranks."""
        batches = (batch for batch in packed.batches if not batch["is_filler"])
        computed = torch.tensor(sum(map(self._head.computed_tokens, batches)))
        return Savings(
            padded=sum(call.shape[0] * call.shape[1] for call in self.samples.calls),
            real=sum(len(call.tokens) - call.copied_tokens for call in self.samples.calls),
            computed=int(self._accelerator.reduce(computed.to(self._accelerator.device), "sum")),
        )

    @property
    def is_linear(self) -> bool:
        """Whether stage 1 is known to have found the real gradient."""
        return self._loss.is_linear and not self.samples.calls[0].has_router_loss

    def _splits_router_loss(self, max_tokens: int) -> bool:
        calls = self.samples.calls
        return calls[0].has_router_loss and max(c.shape[0] * c.shape[1] for c in calls) > max_tokens

    def _first_gradients(self) -> Scores:
        """Return the gradients that stage 1 found, for all samples."""
        parts, device = [each.gradients for each in self._micro_batches], self._accelerator.device
        return {name: torch.cat([part[name].to(device) for part in parts]) for name in parts[0]}

    def _gradients(self, replay: Replay, numbers: Indices, names: Scores) -> Scores:
        """Return gradients for all samples, which are right for the samples with these numbers."""
        gradients = {name: torch.empty_like(self._scores[self._trained][name]) for name in names}
        for number in np.unique(self.samples.call_numbers[numbers]).tolist():
            found = replay.gradients(self._micro_batches[number], self._scores_of_calls(number))
            for name, values in self.samples.of_call(gradients, number).items():
                values.copy_(found[name])
        return gradients

    def _scores_of_calls(self, number: int) -> list[Scores]:
        """Return the scores that are known of each call of a micro-batch, and zeros elsewhere."""
        calls, known = self._micro_batches[number].calls, list(self._scores)
        known[self._trained] = known[self._trained] | self._ahead
        return [
            self._head.zeros(call) | samples.of_call(scores, number)
            for call, samples, scores in zip(calls, self._samples, known, strict=True)
        ]


def _differs(exact: Scores, other: Scores) -> Tensor:
    """Return 1 if a gradient differs from the exact one by more than rounding, and 0 otherwise."""
    errors = [(exact[n] - other[n].to(exact[n])).norm() for n in exact]
    # On scores of zero, a ratio of probabilities may overflow and leave a gradient of NaN.
    error = torch.stack(errors).nan_to_num(torch.inf)
    sizes = [values.norm() for values in exact.values()]
    return (error > _GRADIENT_TOLERANCE * torch.stack(sizes)).any().float()

"""Runs the model on packed batches, and verl's loss on verl's own micro-batches.

A forward pass scores one round after another, and the scores return to their owners. Once all have
arrived, each micro-batch gets its loss and its metrics.

An update cannot wait that long, because a round's backward pass must follow its forward pass:

1. After a round's forward pass, each owner computes the loss of just its samples in that round. The
   gradient of their scores goes back to the ranks that computed them, for the backward pass. With
   most losses that is the right gradient, since verl divides by counts of the whole mini-batch.
2. After the last round, the loss runs on verl's own micro-batches. That gives verl's own loss and
   metrics, and the exact gradient of the scores.
3. If stage 1 used another gradient, the loss is *coupled*: a sample's gradient depends on its
   micro-batch. All rounds then run again, and their backward passes add the difference. In later
   updates, stage 1 runs only the forward passes.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from verl.utils.device import get_torch_device

from lockstep.verl._mini_batch import Evaluation, Loss, MiniBatch
from lockstep.verl._refusals import refusal
from lockstep.verl._rounds import PackedRow, Round

# The relative difference within which two gradients of the scores count as equal. Both come from
# the same scores, by float32 operations that differ at most in the order of a sum.
_GRADIENT_TOLERANCE = 1e-5

_RandomState = tuple[Tensor, Tensor]


@dataclass
class Passes:
    """The passes of one mini-batch. All ranks must call the same method together.

    Attributes:
        score: Runs the model, and returns the scores of a row's labels as [labels, fields].
        gradient_sync: Returns the context for a round's passes, given whether it is the last.
    """

    mini_batch: MiniBatch
    rounds: Sequence[Round]
    loss: Loss
    score: Callable[[PackedRow], Tensor]
    gradient_sync: Callable[[bool], AbstractContextManager[Any]]
    group: dist.ProcessGroup
    _scores: list[Tensor] = field(default_factory=list)

    @torch.no_grad()
    def infer(self) -> list[dict[str, Any]]:
        """Return the output of each micro-batch."""
        self._forward_only()
        return [evaluation.output for evaluation in self._evaluate()]

    def update(self, is_coupled: bool) -> tuple[list[dict[str, Any]], bool]:
        """Add the gradient of the loss to the model's.

        Returns:
            The output of each micro-batch, and whether the loss is now known to be coupled.
        """
        start, used = _random_state(), dict[int, Tensor]()

        def provisional_gradients(round: Round, scores: Tensor) -> Sequence[Tensor]:
            self._keep(round, scores)
            # A rank that owns nothing in this round runs the loss too, which may have collectives.
            micro_batch = self.mini_batch.select(round.rows or [0])
            with _drawing_from(_random_state()):
                found = self.loss.evaluate(micro_batch, self._scores).gradients
            # Stage 3 could not take an infinite gradient back.
            gradients = [each.nan_to_num(0, 0, 0) for each in found[: len(round.rows)]]
            used.update(zip(round.rows, gradients, strict=True))
            return gradients

        if is_coupled:
            self._forward_only()
        else:
            self._forward_and_backward(provisional_gradients)

        # A loss can also read other tokens without a gradient, for example to weigh its samples.
        with _drawing_from(_random_state()):
            disturbed = self._evaluate(disturbs=True)
        evaluations, exact = self._evaluate(), dict[int, Tensor]()
        for micro_batch, evaluation in zip(self.mini_batch.micro_batches, evaluations, strict=True):
            exact.update(zip(micro_batch.rows, evaluation.gradients, strict=True))
        missing = {row: gradient - used.get(row, 0) for row, gradient in exact.items()}
        error, size = (torch.cat([*each.values()]).double().norm() for each in (missing, exact))
        reads_other_tokens, differs, overflows = self._on_any_rank(
            any(map(_reads_other_tokens, evaluations, disturbed)),
            bool(error > _GRADIENT_TOLERANCE * size),
            not error.isfinite(),
        )
        if reads_other_tokens:
            raise refusal(
                "the loss function reads the model's outputs outside the responses or the "
                "loss_mask, where they are not computed"
            )
        if is_coupled or differs or overflows:  # verl must see an overflow, to skip the update.
            with _drawing_from(start):  # Dropout must be the same as in the first forward passes.
                self._forward_and_backward(lambda round, _: [missing[row] for row in round.rows])
        is_coupled |= differs and not overflows
        return [evaluation.output for evaluation in evaluations], is_coupled

    @torch.no_grad()
    def _forward_only(self) -> None:
        for round in self.rounds:
            self._keep(round, self.score(round.packed_row(self.mini_batch.samples)))

    def _forward_and_backward(self, gradients: Callable[[Round, Tensor], Sequence[Tensor]]) -> None:
        """Run all rounds. ``gradients`` returns those of this rank's own samples in a round."""
        for round in self.rounds:
            with self.gradient_sync(round is self.rounds[-1]):
                scores = self.score(round.packed_row(self.mini_batch.samples))
                scores.backward(round.from_owners(gradients(round, scores), scores))

    def _keep(self, round: Round, scores: Tensor) -> None:
        """Give the scores of a round to their owners. A sample's scores are zeros until then."""
        samples = self.mini_batch.samples
        if not self._scores:
            shapes = ((sample.label_count, scores.shape[1]) for sample in samples)
            self._scores = [torch.zeros(shape, dtype=scores.dtype) for shape in shapes]
        for row, own in zip(round.rows, round.to_owners(scores, samples), strict=True):
            self._scores[row] = own

    def _evaluate(self, disturbs: bool = False) -> list[Evaluation]:
        micro_batches = self.mini_batch.micro_batches
        return [self.loss.evaluate(each, self._scores, disturbs) for each in micro_batches]

    def _on_any_rank(self, *facts: bool) -> list[bool]:
        counts = torch.tensor(facts, dtype=torch.int32)
        dist.all_reduce(counts, group=self.group)
        return counts.bool().tolist()


def _reads_other_tokens(evaluation: Evaluation, disturbed: Evaluation) -> bool:
    """Report whether the gradient of a loss depends on the tokens that were not scored."""
    exact, other = (torch.cat(each.gradients).double() for each in (evaluation, disturbed))
    differs = (exact - other).norm() > _GRADIENT_TOLERANCE * exact.norm()
    return evaluation.reads_other_tokens or bool(differs)


def _random_state() -> _RandomState:
    return torch.get_rng_state(), get_torch_device().get_rng_state()


@contextlib.contextmanager
def _drawing_from(state: _RandomState) -> Iterator[None]:
    """Let a block draw random numbers from some state, and restore the present state afterwards."""

    def restore(of_host: Tensor, of_device: Tensor) -> None:
        torch.set_rng_state(of_host)
        get_torch_device().set_rng_state(of_device)

    present = _random_state()
    restore(*state)
    try:
        yield
    finally:
        restore(*present)

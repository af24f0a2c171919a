"""Takes the same optimizer step as one of TRL's trainers, but runs the model on packed batches.

The loss stays TRL's own code, and it runs on TRL's own micro-batches. Only the model is replaced,
by a function that returns scores which were computed elsewhere. A step has three stages:

1. The model call of each micro-batch is recorded. The samples of all calls on all ranks are packed.
2. The model runs on each packed batch. The loss of every micro-batch with samples in that batch is
   computed from the real scores of those samples, and zeros for its other samples. A sample's
   gradient does not depend on the scores of other samples, so it is exactly TRL's gradient, and
   the backward pass can run at once.
3. Each micro-batch's loss is computed once more, from all of its real scores. That gives TRL's
   loss and metrics. It also checks that the gradients of stage 2 were right.
"""

import contextlib
import inspect
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from transformers import Trainer

from lockstep import pack_model, pack_step, score
from lockstep._errors import InexactError, InputError
from lockstep._integrations.trl.loss import dry_run_copy, loss_and_gradients, record_model_call
from lockstep._integrations.trl.scores import (
    SAMPLE_COLUMN,
    BatchScores,
    ModelCall,
    SampleIndex,
    Samples,
    Scores,
    on_cpu,
    scores_of_call,
)
from lockstep._model.info import ModelInfo
from lockstep._upstream import trainer as upstream
from lockstep._upstream.accelerate import syncs_each_batch
from lockstep._upstream.attributes import temporarily
from lockstep._upstream.trl.losses import router_loss_weight

# The relative difference that is allowed between the gradients of stages 2 and 3. Both come from
# the same float32 operations, so this leaves ample room for rounding.
_GRADIENT_TOLERANCE = 1e-3

# How many batches go through an offloaded model together. They share each load of a weight, but
# their activations are all in memory at once. The number is a compromise, and was not measured.
_BATCHES_PER_LOAD = 8

# The arguments of pack_step that the trainer decides. The others are left to the user.
_TRAINERS_ARGUMENTS = {"rows", "max_tokens", "model", "groups", "group_size", "fallback"}
_TRAINERS_ARGUMENTS |= {"columns", "ignore_columns", "device", "process_group", "device_mesh"}

log = logging.getLogger("lockstep")

Batch = dict[str, Any]


@dataclass
class _Results:
    """What stage 2 has computed, on the CPU.

    Attributes:
        policy: The trained model's scores.
        reference: The reference model's scores, if the loss asks for them.
        gradients: The gradients with respect to ``policy`` that the backward passes were given.
        router_losses: The router's auxiliary loss on each packed batch that is not filler.
    """

    policy: Scores = field(default_factory=dict)
    reference: Scores = field(default_factory=dict)
    gradients: Scores = field(default_factory=dict)
    router_losses: list[float] = field(default_factory=list)

    def gathered(self) -> "_Results":
        """Return the results of all ranks. All ranks must call this together."""
        joined = _Results()
        for part in gather_object([self]):
            joined.policy |= part.policy
            joined.reference |= part.reference
            joined.gradients |= part.gradients
            joined.router_losses += part.router_losses
        return joined


@dataclass
class _Step:
    """One optimizer step.

    Attributes:
        micro_batches: The micro-batches of all ranks, in the order of the ranks, on the CPU.
        samples: Their samples. The model call with a given number belongs to that micro-batch.
        results: What this rank has computed so far.
    """

    micro_batches: Sequence[Batch]
    samples: Samples
    results: _Results = field(default_factory=_Results)


class PackedStepTrainer(Trainer):
    """Replaces Trainer's ``training_step`` underneath one of TRL's trainers.

    A subclass lists TRL's trainer first and this class second, so that TRL's own ``training_step``
    still runs around this one. It calls ``_set_up_packing`` at the end of its constructor, and
    defines ``_group_key``.
    """

    args: Any
    model: Any
    ref_model: Any

    def _set_up_packing(self, max_tokens: int, packing_kwargs: Mapping[str, Any]) -> None:
        allowed = inspect.signature(pack_step).parameters.keys() - _TRAINERS_ARGUMENTS
        if unknown := sorted(packing_kwargs.keys() - allowed):
            raise TypeError(
                f"packing_kwargs cannot have {unknown[0]!r}, since TRL chooses and shortens the "
                f"samples\nhint: it takes {', '.join(sorted(allowed))}"
            )
        self.max_tokens, self.packing_kwargs = max_tokens, dict(packing_kwargs)
        self._pending_micro_batches: list[Batch] = []
        self._has_fallen_back = False
        parallelism = self.accelerator.parallelism_config
        if self.get_tp_size() > 1 or (parallelism and parallelism.non_data_parallel_size > 1):
            raise self._unsupported(
                "tensor, context or sequence parallelism", "ranks exchange samples"
            )
        if self.args.neftune_noise_alpha:
            raise self._unsupported("neftune_noise_alpha", "samples share tokens")

    def _unsupported(self, setting: str, reason: str) -> InputError:
        return InputError(
            f"{type(self).__name__} cannot honour {setting}, since {reason}",
            "leave it out, or use TRL's own trainer",
        )

    def _group_key(self, call: ModelCall, index: SampleIndex) -> Hashable:
        """Return a key that is equal for samples which should be in one packed batch."""
        raise NotImplementedError

    def _reference_scores(self, samples: Samples, batches: list[Batch]) -> list[Scores]:
        """Return the reference's scores for each packed batch, if ``compute_loss`` needs them."""
        return [{} for _ in batches]

    def _max_tokens_for(self, samples: Samples) -> int:
        """Return the most tokens in one packed batch of these samples."""
        return self.max_tokens

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        # A callback may have stopped the previous step before its last micro-batch.
        self._pending_micro_batches = []
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Keep a micro-batch for later, and take the whole step when the last one arrives.

        Args:
            model: The model, with any wrapper such as DDP.
            inputs: One of TRL's micro-batches.
            num_items_in_batch: Trainer's count of the step's labels.

        Returns:
            This rank's loss of the whole step for the last micro-batch, and 0 for the others.
        """
        model.train()
        self._pending_micro_batches.append(upstream.prepare_inputs(self, inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        local, self._pending_micro_batches = self._pending_micro_batches, []

        step = self._record_step(local)
        if (batches := self._pack_if_exact(step.samples)) is None:
            return self._train_on_micro_batches(model, local, num_items_in_batch)
        self._train_on_packed_batches(model, step, batches)
        return self._log_and_check_losses(local, step)

    def _record_step(self, local_micro_batches: list[Batch]) -> _Step:
        recorded = [
            (send_to_device(micro_batch, "cpu"), record_model_call(self, micro_batch))
            for micro_batch in local_micro_batches
        ]
        micro_batches, calls = zip(*gather_object(recorded), strict=True)
        return _Step(micro_batches, Samples(calls))

    def _pack(self, samples: Samples) -> list[Batch]:
        """Return this rank's packed batches. All ranks must call this with the same samples."""
        keys = [self._group_key(samples.calls[index.call], index) for index in samples.indices]
        group_numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        policy = self.model_wrapped if self.is_deepspeed_enabled else self.model
        try:
            with self.accelerator.autocast():  # The check must run the same kernels as training.
                return pack_step(
                    samples.rows(),
                    self._max_tokens_for(samples),
                    model=[policy] if self.ref_model is None else [policy, self.ref_model],
                    groups=[group_numbers[key] for key in keys],
                    columns=[SAMPLE_COLUMN],
                    device=self.args.device,
                    fallback=False,
                    **self.packing_kwargs,
                )
        except InputError as error:
            # The numbers count the samples of this step, and would be taken for the dataset's rows.
            raise error.with_row_names(lambda _: "a sample") from None

    def _pack_if_exact(self, samples: Samples) -> list[Batch] | None:
        """Return the packed batches, or None if the model would give other scores on them.

        That can first happen far into a run, for example when a completion outgrows LongRoPE's
        original context. The caller then runs TRL's micro-batches, which ``pack_model`` speeds up.
        """
        width = max(call.input_ids.shape[1] for call in samples.calls)
        rope_limit = ModelInfo(self.model).rope_limit
        if rope_limit and width > rope_limit:
            reason = "the model chooses its rotary frequencies by the width of TRL's batches"
        else:
            try:
                return self._pack(samples)
            except InexactError as error:
                reason = error.problem
        if not self._has_fallen_back:
            self._has_fallen_back = True
            pack_model(self.model)
            if self.ref_model is not None:
                pack_model(self.ref_model)
            if self.is_world_process_zero():
                log.warning(
                    f"lockstep: some steps run TRL's own batches over pack_model, since {reason}"
                )
        return None

    def _train_on_micro_batches(
        self, model: Any, micro_batches: list[Batch], num_items_in_batch: Any
    ) -> Tensor:
        """Take the step as TRL would, and return this rank's loss."""
        total = torch.zeros((), device=self.args.device)
        for micro_batch in micro_batches:
            with (
                self._reducing_gradients(model, is_last=micro_batch is micro_batches[-1]),
                upstream.inputs_already_prepared(self),
            ):
                total += super().training_step(model, micro_batch, num_items_in_batch)
        return total

    def _train_on_packed_batches(self, model: Any, step: _Step, batches: list[Batch]) -> None:
        """Run stage 2: the forward and backward passes of this rank's packed batches."""
        # The router losses of the packed batches together weigh as much as TRL's would.
        real_batches = sum(gather_object([sum(not batch["is_filler"] for batch in batches)]))
        router_share = len(step.micro_batches) / real_batches
        references = self._reference_scores(step.samples, batches)
        for batch, reference in zip(batches, references, strict=True):
            share = 0 if batch["is_filler"] else router_share
            # The copy is made before _backward replaces compute_loss, so it keeps TRL's method.
            trainer = dry_run_copy(self)
            loss = partial(self._surrogate_loss, trainer, model, step, batch, reference, share)
            with self._reducing_gradients(model, is_last=batch is batches[-1]):
                self._backward(model, loss)

    def _backward(self, model: Any, compute_loss: Callable[[], Tensor]) -> None:
        """Have Trainer do all that it does around a loss, such as scaling it for float16."""
        with (
            temporarily(self, compute_loss=lambda *_, **__: compute_loss()),
            upstream.inputs_already_prepared(self),
        ):
            super().training_step(model, {})

    def _surrogate_loss(
        self,
        trainer: Any,
        model: Any,
        step: _Step,
        batch: Batch,
        reference: Scores,
        router_share: float,
    ) -> Tensor:
        """Return a scalar whose gradient is the part of TRL's that flows through one packed batch.

        Args:
            trainer: A copy of this trainer on which TRL's loss has no side effects.
            model: The model, with any wrapper such as DDP.
            step: The step, whose results get this batch's scores and gradients.
            batch: The packed batch.
            reference: The reference's scores for the batch.
            router_share: How many micro-batches this batch's router loss counts for.
        """
        router_weight = router_loss_weight(self)
        options = {"output_router_logits": True} if router_weight else {}
        scores, joined, router_loss = self._score(model, step.samples, batch, **options)
        gradients: Scores = {}
        for number in sorted({index.call for index in scores}):
            _, by_row = loss_and_gradients(
                trainer,
                send_to_device(step.micro_batches[number], self.args.device),
                step.samples.calls[number],
                scores_of_call(scores, number),
                scores_of_call(reference, number),
                router_loss=joined.new_zeros(()),
            )
            gradients |= {SampleIndex(number, row): values for row, values in by_row.items()}
        step.results.policy |= on_cpu(scores)
        step.results.reference |= on_cpu(reference)
        step.results.gradients |= on_cpu(gradients)

        # A filler batch gives an empty sum, but other ranks still wait for its backward pass.
        weights = torch.cat([joined[:0].detach(), *(gradients[index] for index in scores)])
        loss = (joined * weights).sum()
        if router_loss is None:
            return loss
        if router_share:
            step.results.router_losses.append(router_loss.item())
        per_micro_batch = router_weight / upstream.micro_batches_in_step(self)
        return loss + router_loss * router_share * per_micro_batch / self._accumulation_scale

    def _log_and_check_losses(self, local_micro_batches: list[Batch], step: _Step) -> Tensor:
        """Run stage 3 on this rank's micro-batches, and return the rank's loss."""
        results, device = step.results.gathered(), self.args.device
        router_loss = torch.tensor(results.router_losses or [0.0], device=device).mean()
        first_number = self.accelerator.process_index * len(local_micro_batches)
        total, differs = torch.zeros((), device=device), False
        for number, micro_batch in enumerate(local_micro_batches, first_number):
            is_last = micro_batch is local_micro_batches[-1]
            with self._marking_last_batch(is_last), self.compute_loss_context_manager():
                loss, gradients = loss_and_gradients(
                    self,
                    micro_batch,
                    step.samples.calls[number],
                    scores_of_call(results.policy, number),
                    scores_of_call(results.reference, number),
                    router_loss,
                )
            total += loss * self._accumulation_scale
            if gradients:
                exact = torch.cat(list(gradients.values()))
                used = torch.cat([results.gradients[SampleIndex(number, r)] for r in gradients])
                differs |= bool((exact - used).norm() > _GRADIENT_TOLERANCE * exact.norm())
        if any(gather_object([differs])):
            raise self._unsupported(
                "its loss", "a sample's gradient depends on the scores of other samples"
            )
        return total

    def _score(self, model: Any, samples: Samples, batch: Batch, **options: Any) -> BatchScores:
        with self.accelerator.autocast():
            return samples.score(model, self.accelerator.unwrap_model(model), batch, **options)

    def _score_without_gradients(
        self, model: Any, samples: Samples, batches: list[Batch]
    ) -> list[Scores]:
        """Return each packed batch's scores. An offloaded model runs several batches together."""

        def score_batch(model: Any, batch: Batch) -> Scores:
            return self._score(model, samples, batch).by_sample

        scores: list[Scores] = []
        for first in range(0, len(batches), _BATCHES_PER_LOAD):
            scores += score(model, batches[first : first + _BATCHES_PER_LOAD], score_batch)
        return scores

    @property
    def _accumulation_scale(self) -> float:
        """The factor by which Trainer multiplies the loss of a micro-batch."""
        return 1 if self.loss_is_scaled_for_ga else 1 / upstream.micro_batches_in_step(self)

    @contextlib.contextmanager
    def _marking_last_batch(self, is_last: bool) -> Iterator[None]:
        """Tell TRL's loss and DeepSpeed whether the step ends with the present batch."""
        self.accelerator.sync_gradients = is_last
        try:
            yield
        finally:
            self.accelerator.sync_gradients = True

    @contextlib.contextmanager
    def _reducing_gradients(self, model: Any, is_last: bool) -> Iterator[None]:
        """Reduce the gradients over the ranks after the step's last batch only, where that pays.

        Sharded models reduce after every batch, because FSDP would otherwise keep the gradients of
        the whole model on every rank.
        """
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        reduces = is_last or is_sharded or syncs_each_batch(self.accelerator)
        with (
            self._marking_last_batch(is_last),
            contextlib.nullcontext() if reduces else self.accelerator.no_sync(model),
        ):
            yield

"""Takes the step that one of TRL's trainers would, without computing its padded micro-batches.

The loss stays TRL's own code, run on TRL's own micro-batches, with a stand-in for the model:

1. The stand-in records what each micro-batch of the step asks for. All ranks' samples are packed.
2. For each packed batch, the loss of each micro-batch that has samples in it is computed from their
   real scores, and zeros for the rest. A sample's gradient does not depend on the others' scores,
   so the backward pass gives it exactly TRL's, with TRL's weights.
3. The loss is computed once more from all scores, which gives TRL's metrics, and shows whether
   step 2 was right to ignore the others.
"""

import contextlib
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from transformers import Trainer

from lockstep import pack_model, pack_step, score
from lockstep._errors import InexactError
from lockstep._integrations.setting import setting
from lockstep._integrations.trl.trainers.scores import Call, Samples, Scores, lines_of, on_host
from lockstep._integrations.trl.trainers.stand_in import differentiate, record, silenced
from lockstep._model.info import ModelInfo

# How far two computations of one gradient may differ. They are the same float32 operations.
_TOLERANCE = 1e-3

_SIDE_BY_SIDE = 8  # batches that share an offloaded model's loads, and are in memory at once

_OURS = {"rows", "max_tokens", "model", "groups", "group_size", "columns", "ignore_columns"}
_OURS |= {"device", "process_group", "device_mesh", "fallback"}
_PACKING_KWARGS = sorted(inspect.signature(pack_step).parameters.keys() - _OURS)

log = logging.getLogger("lockstep")


@dataclass
class _Results:
    """What a rank has found in its packed batches, on the host."""

    scores: Scores = field(default_factory=dict)
    reference: Scores = field(default_factory=dict)
    gradients: Scores = field(default_factory=dict)
    aux_losses: list[float] = field(default_factory=list)

    @classmethod
    def of_all_ranks(cls, own: "_Results") -> "_Results":
        joined = cls()
        for part in gather_object([own]):
            joined.scores |= part.scores
            joined.reference |= part.reference
            joined.gradients |= part.gradients
            joined.aux_losses += part.aux_losses
        return joined


class ReplayingTrainer(Trainer):
    """Goes between one of TRL's trainers and Trainer, whose ``training_step`` it replaces."""

    # Set by TRL.
    args: Any
    model: Any
    ref_model: Any
    router_aux_loss_coef: float
    aux_loss_enabled: bool

    def _configure(self, max_tokens: int, packing_kwargs: Mapping[str, Any]) -> None:
        for name in packing_kwargs.keys() - _PACKING_KWARGS:
            raise TypeError(
                f"packing_kwargs cannot have {name!r}, since TRL chooses and shortens the samples\n"
                f"hint: it takes {', '.join(_PACKING_KWARGS)}"
            )
        self.max_tokens, self.packing_kwargs = max_tokens, dict(packing_kwargs)
        self._waiting: list[dict[str, Any]] = []
        self._has_fallen_back = False
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        self._refuse(self.get_tp_size() > 1, "tensor parallelism", "ranks exchange samples")
        for name in "tp_size", "cp_size", "sp_size":
            self._refuse(getattr(parallelism, name, 1) > 1, name, "ranks exchange samples")
        self._refuse(self.neftune_noise_alpha, "neftune_noise_alpha", "samples share tokens")

    def _refuse(self, when: object, name: str, reason: str) -> None:
        if when:
            raise ValueError(
                f"{type(self).__name__} cannot honour {name}, since {reason}\n"
                "hint: leave it out, or use TRL's own trainer"
            )

    def _group(self, call: Call, number: int, line: int) -> object:
        """Return a key that is equal for samples which are to share a batch."""
        raise NotImplementedError

    def _score_reference(self, samples: Samples, batches: list[dict[str, Any]]) -> list[Scores]:
        """Return the reference model's scores, if the loss itself asks for them."""
        return [{} for _ in batches]

    def _budget(self, samples: Samples) -> int:
        return self.max_tokens

    def _pack(self, samples: Samples) -> list[dict[str, Any]]:
        keys: dict[object, int] = {}
        groups = (self._group(samples.calls[n], n, line) for n, line in samples.places)
        policy = self.model_wrapped if self.is_deepspeed_enabled else self.model
        models = [policy] if self.ref_model is None else [policy, self.ref_model]
        try:
            with self.accelerator.autocast():  # so that the check runs the kernels of training
                return pack_step(
                    samples.rows(),
                    self._budget(samples),
                    model=models,
                    groups=[keys.setdefault(key, len(keys)) for key in groups],
                    columns=["sample"],
                    device=self.args.device,
                    fallback=False,
                    **self.packing_kwargs,
                )
        except ValueError as error:  # whose rows are none of the dataset's
            raise ValueError(re.sub(r"row \d+: ", "", str(error))) from None

    def _pack_if_exact(self, samples: Samples) -> list[dict[str, Any]] | None:
        """Return None if the model would give the samples other scores in Lockstep's batches.

        That may first happen far into a run, as when a rollout outgrows LongRoPE's first context.
        """
        width = max(call.input_ids.shape[1] for call in samples.calls)
        if width > (ModelInfo(self.model).rope_limit or width):
            reason = "the model chooses its rotary frequencies by the width of TRL's batches"
        else:
            try:
                return self._pack(samples)
            except InexactError as error:
                reason = str(error).partition("\n")[0]
        if not self._has_fallen_back:
            self._has_fallen_back = True
            for model in filter(None, (self.model, self.ref_model)):
                pack_model(model)
            if self.is_world_process_zero():
                log.warning(
                    f"lockstep: some steps run TRL's own batches over pack_model, since {reason}"
                )
        return None

    def _take_own_step(self, model: Any, micro_batches: list[Any], count: Any) -> Tensor:
        total = torch.zeros((), device=self.args.device)
        for inputs in micro_batches:
            with (
                self._syncing(model, inputs is micro_batches[-1]),
                setting(self, _prepare_inputs=dict),  # which has been done
            ):
                total += super().training_step(model, inputs, count)
        return total

    def _score(
        self, model: Any, samples: Samples, batch: Mapping[str, Any], **options: Any
    ) -> tuple[Scores, Tensor, Tensor | None]:
        with self.accelerator.autocast():
            return samples.score(model, self.accelerator.unwrap_model(model), batch, **options)

    def _score_frozen(
        self, model: Any, samples: Samples, batches: list[dict[str, Any]]
    ) -> list[Scores]:
        """Return each batch's scores, without gradients."""

        def one(model: Any, batch: dict[str, Any]) -> Scores:
            return self._score(model, samples, batch)[0]

        found: list[Scores] = []
        for first in range(0, len(batches), _SIDE_BY_SIDE):
            found += score(model, batches[first : first + _SIDE_BY_SIDE], one)
        return found

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._waiting = []  # of a step that was stopped halfway
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Put each micro-batch by, and take the whole step with the last."""
        model.train()
        self._waiting.append(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        own, self._waiting = self._waiting, []

        asked = gather_object([(send_to_device(each, "cpu"), record(self, each)) for each in own])
        micro_batches, calls = zip(*asked, strict=True)
        samples, results = Samples(calls), _Results()
        if (batches := self._pack_if_exact(samples)) is None:
            return self._take_own_step(model, own, num_items_in_batch)
        # The real batches' router losses together weigh as much as the micro-batches' would.
        real = sum(gather_object([sum(not batch["is_filler"] for batch in batches)]))
        for batch, reference in zip(batches, self._score_reference(samples, batches), strict=True):
            aux_weight = 0 if batch["is_filler"] else len(calls) / real
            loss = partial(
                self._loss, model, batch, reference, samples, micro_batches, aux_weight, results
            )
            with self._syncing(model, batch is batches[-1]):
                self._backward(model, loss)
        return self._replay(own, calls, _Results.of_all_ranks(results))

    def _backward(self, model: Any, loss: Callable[[Any], Tensor]) -> None:
        """Have Trainer do all that it does around a loss, such as scaling it for float16."""
        silent = silenced(self)
        with setting(self, compute_loss=lambda *_, **__: loss(silent), _prepare_inputs=dict):
            super().training_step(model, {})

    def _loss(
        self,
        model: Any,
        batch: dict[str, Any],
        reference: Scores,
        samples: Samples,
        micro_batches: Sequence[dict[str, Any]],
        aux_weight: float,
        results: _Results,
        silent: Any,
    ) -> Tensor:
        """Return a number that has the gradient which TRL's loss has through a batch's samples."""
        options = {"output_router_logits": True} if self.aux_loss_enabled else {}
        scores, everything, aux_loss = self._score(model, samples, batch, **options)
        gradients: Scores = {}
        for number in sorted({call for call, _ in scores}):
            inputs = send_to_device(micro_batches[number], self.args.device)
            known = lines_of(scores, number), lines_of(reference, number), everything.new_zeros(())
            _, lines = differentiate(silent, inputs, samples.calls[number], *known)
            gradients |= {(number, line): values for line, values in lines.items()}
        results.scores |= on_host(scores)
        results.reference |= on_host(reference)
        results.gradients |= on_host(gradients)

        # With no sample of its own the sum is empty, but other ranks wait for its backward pass.
        weights = torch.cat([everything[:0].detach(), *(gradients[place] for place in scores)])
        loss = (everything * weights).sum()
        if aux_loss is None:
            return loss
        results.aux_losses += [aux_loss.item()] if aux_weight else []
        each = self.router_aux_loss_coef / self.current_gradient_accumulation_steps
        return loss + aux_loss * aux_weight * each / self._accumulation_scale

    def _replay(
        self, own: list[dict[str, Any]], calls: Sequence[Call], results: _Results
    ) -> Tensor:
        """Compute this rank's micro-batches as TRL would, and return their part of the loss."""
        device, first = self.args.device, self.accelerator.process_index * len(own)
        aux_loss = torch.tensor(results.aux_losses or [0.0], device=device).mean()
        total, differs = torch.zeros((), device=device), False
        for number, inputs in enumerate(own, first):
            known = lines_of(results.scores, number), lines_of(results.reference, number), aux_loss
            with self._last_of_step(inputs is own[-1]), self.compute_loss_context_manager():
                loss, gradients = differentiate(self, inputs, calls[number], *known)
            total += loss * self._accumulation_scale
            if gradients:
                right = torch.cat([*gradients.values()])
                taken = torch.cat([results.gradients[number, line] for line in gradients])
                differs |= bool((right - taken).norm() > _TOLERANCE * right.norm())
        reason = "a sample's gradient depends on the scores of other samples"
        self._refuse(any(gather_object([differs])), "its loss", reason)
        return total

    @property
    def _accumulation_scale(self) -> float:
        """What Trainer multiplies a micro-batch's loss by."""
        return 1 if self.loss_is_scaled_for_ga else 1 / self.current_gradient_accumulation_steps

    @contextlib.contextmanager
    def _last_of_step(self, last: bool) -> Iterator[None]:
        self.accelerator.sync_gradients = last
        try:
            yield
        finally:
            self.accelerator.sync_gradients = True

    @contextlib.contextmanager
    def _syncing(self, model: Any, last: bool) -> Iterator[None]:
        """Reduce gradients after the last batch only, unless they are sharded.

        Until it reduces them, FSDP keeps the whole model's gradients on every rank.
        """
        each = self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        with self._last_of_step(last), contextlib.ExitStack() as stack:
            if not (last or each or self.is_deepspeed_enabled or self.is_fsdp_enabled):
                stack.enter_context(self.accelerator.no_sync(model))
            yield

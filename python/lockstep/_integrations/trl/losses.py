"""What the losses of TRL's trainers have in common, and the fused head that they call."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import Targets
from lockstep._integrations.steps.calls import ModelCall, Role, unpackable
from lockstep._integrations.steps.heads import Batch, Head, LabelHead
from lockstep._integrations.steps.losses import KnownLoss
from lockstep._integrations.steps.router import capturing_router_logits, router_loss, router_sums
from lockstep._integrations.steps.samples import (
    EXPERT_COUNTS,
    EXPERT_PROBABILITIES,
    Scores,
)
from lockstep._integrations.trl.head import head_on_targets
from lockstep._integrations.trl.sharded_head import gather_head_after_backbone
from lockstep._model.info import ModelInfo
from lockstep._pack_model.fused_head import FUSED_HEAD
from lockstep._upstream.trl import losses as upstream

# What the fused head can return for a label, beside its log-probability.
_FIELDS = "entropy", "mean_logits", "is_top1", "log_sum_sq_probs"
# For each token, the tokens that top-k or top-p sampling chose it among, padded with -1.
_SUPPORT = "support_ids"


class TRLLoss(KnownLoss):
    """The loss of one of TRL's trainers."""

    is_supervised = False

    def new_head(self) -> Head:
        if not upstream.has_fused_head():
            raise unpackable("this release of TRL reads the logits of a padded batch")
        return FusedHead(self.trainer)

    def prepare_model(self) -> None:
        if self.trainer.is_fsdp_enabled and (model := ModelInfo(self.trainer.model).core):
            gather_head_after_backbone(model)

    def around_passes(self) -> AbstractContextManager[Any]:
        # The trainers that sample their completions cannot offload activations.
        return super().around_passes() if self.generates else upstream.offloading(self.trainer)

    def silence(self, copied: Any) -> None:
        upstream.discard_metrics(copied)


class FusedHead(LabelHead):
    """The head as TRL's losses call it.

    On a GPU, TRL's own head computes the scores, since its Triton kernels save more time than a
    fourth matrix product takes. Elsewhere Lockstep's head does, which is much quicker there.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        _, output = self.probe(**{FUSED_HEAD: True})
        self.fields = tuple(name for name in _FIELDS if name in output)
        # Only the trainers that sample their completions have these settings.
        self.temperature = getattr(trainer.args, "temperature", 1.0)
        in_float32 = getattr(trainer.args, "cast_lm_head_to_fp32", False)
        self._prefers_trls_head = in_float32 or upstream.has_fused_kernel(self._device)

    def describe(self, role: Role, arguments: Mapping[str, Any]) -> ModelCall:
        if not arguments.get(FUSED_HEAD):
            raise unpackable("the loss asks for the logits of a padded batch")
        call = super().describe(role, {**arguments, FUSED_HEAD: None, _SUPPORT: None})
        if (support := arguments.get(_SUPPORT)) is None:
            return call
        return replace(call, by_label={_SUPPORT: support.flatten(0, 1).cpu()[call.label_indices]})

    def zeros(self, call: ModelCall) -> Scores:
        sums = torch.zeros(len(call.lengths), 1, device=self._device)
        names = (EXPERT_COUNTS, EXPERT_PROBABILITIES) if call.has_router_loss else ()
        return super().zeros(call) | dict.fromkeys(names, sums)

    def output(self, call: ModelCall, scores: Scores, arguments: Mapping[str, Any]) -> Any:
        indices = torch.from_numpy(call.label_indices).to(self._device)

        def padded(values: Tensor) -> Tensor:
            flat = values.new_zeros(call.shape[0] * call.shape[1]).index_copy(0, indices, values)
            return flat.view(call.shape)[:, 1:]

        fields = {name: padded(scores[name]) for name in ("log_probs", *self.fields_for(call.role))}
        fields["label_mask"] = padded(torch.ones_like(indices, dtype=torch.bool))
        if "is_top1" in fields:
            fields["is_top1"] = fields["is_top1"] > 0
        if call.has_router_loss:
            fields["aux_loss"] = router_loss(scores, len(call.tokens))
        return upstream.fused_output(**fields)

    def score(self, model: Any, call: ModelCall, batch: Batch, by_label: Scores) -> Scores:
        if not call.has_router_loss:
            return super().score(model, call, batch, by_label)
        with capturing_router_logits(self._model.backbone) as layers:
            scores = super().score(model, call, batch | {"output_router_logits": True}, by_label)
        return scores | router_sums(layers, self._model.config.num_experts_per_tok, batch)

    def score_targets(
        self, model: Any, role: Role, inputs: Batch, targets: Targets, by_target: Scores
    ) -> Scores:
        if not (self._prefers_trls_head or _SUPPORT in by_target):
            return super().score_targets(model, role, inputs, targets, by_target)
        options: dict[str, Any] = {FUSED_HEAD: True}
        if _SUPPORT in by_target:  # head_on_targets adds one target, which needs a row here too.
            options[_SUPPORT] = nn.functional.pad(by_target[_SUPPORT], (0, 0, 0, 1), value=-1)[None]
        with head_on_targets(
            ModelInfo(model).core, targets, inputs["input_ids"].shape[1]
        ) as labels:
            output = model(**inputs, **options, shift_labels=labels)
        zeros = torch.zeros_like(output.log_probs)  # A reference's head has fewer fields.
        return {n: output.get(n, zeros)[0, :-1] for n in ("log_probs", *self.fields_for(role))}

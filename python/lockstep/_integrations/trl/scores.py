"""Computes, on packed batches, the scores that TRL asks a model for on padded ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep import Targets
from lockstep._errors import InputError
from lockstep._integrations.trl.head import head_on_targets
from lockstep._model.loss import IGNORE_INDEX
from lockstep._upstream.trl.losses import FusedCausalLMOutput

# The values that the fused head can return for a label. A tensor of scores has a column for each,
# which holds zeros if the trainer did not ask for that value.
_FIELDS = "log_probs", "entropy", "mean_logits", "is_top1", "log_sum_sq_probs"
# The arguments of a model call that do not describe its samples.
_IGNORED_ARGUMENTS = {"use_cache", "output_router_logits"}
# The padding in ``support_ids``.
_NO_TOKEN = -1

# The column in which a packed batch lists the numbers of its samples.
SAMPLE_COLUMN = "sample"


class SampleIndex(NamedTuple):
    """Identifies a sample by the number of its model call, and by its row in that call's batch."""

    call: int
    row: int


# Each sample's tensor has a row for each label and a column for each field.
Scores = dict[SampleIndex, Tensor]
# The same for the samples of one call, which are identified by their row alone.
ScoresByRow = Mapping[int, Tensor]


@dataclass(frozen=True)
class ModelCall:
    """One call that TRL makes of a model, for the scores of a padded batch.

    Attributes:
        input_ids: The padded tokens.
        is_token: False at padding.
        is_label: True at the tokens that get scores.
        support_ids: For each token, the tokens that top-k or top-p sampling chose it among.
    """

    input_ids: Tensor
    is_token: Tensor
    is_label: Tensor
    support_ids: Tensor | None

    @classmethod
    def from_arguments(
        cls,
        *,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor | None = None,
        support_ids: Tensor | None = None,
        fused_lm_head: bool = False,
        **others: Any,
    ) -> "ModelCall":
        """Describe a call by its keyword arguments, with all tensors on the CPU.

        Raises:
            InputError: If the call has inputs that cannot be packed, or asks for logits.
        """
        if names := sorted(others.keys() - _IGNORED_ARGUMENTS):
            raise InputError(
                f"the samples have {names[0]}, which cannot be packed", "use TRL's own trainer"
            )
        if labels is None or not fused_lm_head:
            raise InputError(
                "the loss asks for the logits of a padded batch, which are never computed",
                "use the fields of TRL's fused head, or lockstep.pack_step in a loop",
            )
        is_token = attention_mask.bool().cpu()
        is_predicted = is_token & (is_token.cumsum(1) > 1)  # Nothing predicts a first token.
        is_label = is_predicted & (labels.cpu() != IGNORE_INDEX)
        support = None if support_ids is None else support_ids.cpu()
        return cls(input_ids.cpu(), is_token, is_label, support)

    def prompt(self, row: int) -> bytes:
        """Return the tokens before a row's first label, in a form that can be hashed."""
        in_prompt = self.is_token[row] & (self.is_label[row].cumsum(0) == 0)
        return self.input_ids[row, in_prompt].numpy().tobytes()

    def unpadded(self, row: int) -> dict[str, Any]:
        """Return a row's tokens and labels without padding."""
        keep = self.is_token[row]
        tokens, is_label = self.input_ids[row, keep], self.is_label[row, keep]
        return {"input_ids": tokens, "labels": tokens.masked_fill(~is_label, IGNORE_INDEX)}

    def output(self, scores: ScoresByRow, router_loss: Tensor) -> FusedCausalLMOutput:
        """Return the output that the model would give for this call, on the router loss's device.

        Rows that are missing from ``scores`` get zeros.
        """
        device = router_loss.device
        has_scores = torch.zeros(len(self.is_label), 1, dtype=torch.bool)
        has_scores[list(scores)] = True
        padded = torch.zeros(*self.is_label.shape, len(_FIELDS), device=device)
        if scores:
            values = torch.cat([scores[row] for row in sorted(scores)]).to(device)
            padded[(self.is_label & has_scores).to(device)] = values
        fields = dict(zip(_FIELDS, padded[:, 1:].unbind(-1), strict=True))
        fields.update(is_top1=fields["is_top1"] > 0, label_mask=self.is_label[:, 1:].to(device))
        return FusedCausalLMOutput(**fields, aux_loss=router_loss)


class BatchScores(NamedTuple):
    """The result of running a model on one packed batch.

    Attributes:
        by_sample: The scores of the batch's samples. It is empty for a filler batch.
        joined: The same scores in one tensor, which is part of the autograd graph even if empty.
        router_loss: The auxiliary loss of a mixture of experts, if that was asked for.
    """

    by_sample: Scores
    joined: Tensor
    router_loss: Tensor | None


class Samples:
    """The samples of several model calls, which are packed together.

    Attributes:
        calls: The calls, in the same order on every rank.
        indices: The samples that have labels. The others need no computation.
    """

    def __init__(self, calls: Sequence[ModelCall]) -> None:
        self.calls = calls
        self.indices = [
            SampleIndex(number, row)
            for number, call in enumerate(calls)
            for row in call.is_label.any(1).nonzero().flatten().tolist()
        ]
        if not self.indices:  # One sample still runs, so that the gradients are zeros, as in TRL.
            self.indices = [SampleIndex(0, 0)]

    def rows(self) -> list[dict[str, Any]]:
        """Return the samples as rows for ``pack_step``."""
        return [
            {**self.calls[call].unpadded(row), SAMPLE_COLUMN: number}
            for number, (call, row) in enumerate(self.indices)
        ]

    def longest(self) -> int:
        """Return the token count of the longest sample."""
        return max(int(self.calls[call].is_token[row].sum()) for call, row in self.indices)

    def score(
        self, model: Any, unwrapped: Any, batch: Mapping[str, Any], **options: Any
    ) -> BatchScores:
        """Run a model on a packed batch of these samples.

        Args:
            model: The model to call, with any wrapper such as DDP.
            unwrapped: The same model without that wrapper.
            batch: One of the batches that ``pack_step`` made from ``rows()``.
            **options: Further arguments of the model.
        """
        numbers = [] if batch["is_filler"] else batch[SAMPLE_COLUMN].tolist()
        indices = [self.indices[number] for number in numbers]
        targets, is_label = Targets(batch), batch["labels"] != IGNORE_INDEX
        if self.calls[0].support_ids is not None:
            support = targets.take(self._support_ids(indices, is_label))
            # head_on_targets adds one target, which needs a row here too.
            options["support_ids"] = nn.functional.pad(support, (0, 0, 0, 1), value=_NO_TOKEN)[None]

        inputs = {name: batch[name] for name in batch if name not in ("labels", SAMPLE_COLUMN)}
        with head_on_targets(unwrapped, targets, batch["input_ids"].shape[1]) as labels:
            output = model(**inputs, **options, shift_labels=labels, fused_lm_head=True)
        zeros = torch.zeros_like(output.log_probs)
        columns = [output.get(name, zeros)[0, :-1].float() for name in _FIELDS]
        joined = targets.put(torch.stack(columns, dim=1).to(is_label.device))[is_label]
        counts = [int(self.calls[call].is_label[row].sum()) for call, row in indices]
        by_sample = dict(zip(indices, joined.split(counts), strict=True)) if indices else {}
        return BatchScores(by_sample, joined, output.aux_loss)

    def _support_ids(self, indices: list[SampleIndex], is_label: Tensor) -> Tensor:
        """Return the ``support_ids`` of some samples, lined up with their packed batch's labels."""
        supports = [call.support_ids for call in self.calls if call.support_ids is not None]
        width = max(support.shape[-1] for support in supports)
        packed = torch.full((*is_label.shape, width), _NO_TOKEN)
        parts = [supports[call][row, self.calls[call].is_label[row]] for call, row in indices]
        if parts:
            packed[is_label.cpu()] = torch.cat(
                [nn.functional.pad(p, (0, width - p.shape[-1]), value=_NO_TOKEN) for p in parts]
            )
        return packed.to(is_label.device)


def on_cpu(scores: Scores) -> Scores:
    """Return copies on the CPU, since pickling a view would send its whole storage."""
    return {index: values.detach().to("cpu", copy=True) for index, values in scores.items()}


def scores_of_call(scores: Scores, number: int) -> dict[int, Tensor]:
    """Return the scores of one call's samples, by their row."""
    return {row: values for (call, row), values in scores.items() if call == number}

"""Answers the padded calls that TRL makes of a model, from Lockstep's batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from lockstep import Targets
from lockstep._integrations.trl.head import IGNORE_INDEX, only_targets

# What the head may return for each label. Scores have a column for each, with 0 if it is not asked.
_FIELDS = "log_probs", "entropy", "mean_logits", "is_top1", "log_sum_sq_probs"
_PASSED_OVER = {"use_cache", "output_router_logits"}

Place = tuple[int, int]  # of a sample: the number of its call, and its line there
Scores = dict[Place, Tensor]  # by label and field


@dataclass(frozen=True)
class Call:
    """What TRL asks of a model: the scores of some padded samples' labels."""

    input_ids: Tensor
    attended: Tensor
    labelled: Tensor
    support_ids: Tensor | None

    @classmethod
    def of(
        cls,
        *,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor | None = None,
        support_ids: Tensor | None = None,
        fused_lm_head: bool = False,
        **others: Any,
    ) -> "Call":
        if names := sorted(others.keys() - _PASSED_OVER):
            raise ValueError(
                f"the samples have {names[0]}, which cannot be packed\nhint: use TRL's own trainer"
            )
        if labels is None or not fused_lm_head:
            raise ValueError(
                "the loss asks for the logits of a padded batch, which are never computed\n"
                "hint: use the fields of TRL's fused head, or lockstep.pack_step in a loop"
            )
        attended = attention_mask.bool().cpu()
        predicted = attended & (attended.cumsum(1) > 1)
        support = None if support_ids is None else support_ids.cpu()
        return cls(input_ids.cpu(), attended, predicted & (labels.cpu() != IGNORE_INDEX), support)

    def prompt(self, line: int) -> bytes:
        before = self.attended[line] & (self.labelled[line].cumsum(0) == 0)
        return self.input_ids[line, before].numpy().tobytes()

    def row(self, line: int) -> dict[str, Any]:
        tokens, labelled = (t[line, self.attended[line]] for t in (self.input_ids, self.labelled))
        return {"input_ids": tokens, "labels": tokens.masked_fill(~labelled, IGNORE_INDEX)}

    def answer(self, lines: Mapping[int, Tensor], aux_loss: Tensor) -> FusedCausalLMOutput:
        """Return what the model would have, given the scores of some lines. Others get zeros."""
        device = aux_loss.device
        known = torch.zeros(len(self.labelled), 1, dtype=torch.bool)
        known[list(lines)] = True
        values = torch.zeros(*self.labelled.shape, len(_FIELDS), device=device)
        if lines:
            scores = torch.cat([lines[line] for line in sorted(lines)]).to(device)
            values[(self.labelled & known).to(device)] = scores
        fields = dict(zip(_FIELDS, values[:, 1:].unbind(-1), strict=True))
        fields.update(is_top1=fields["is_top1"] > 0, label_mask=self.labelled[:, 1:].to(device))
        return FusedCausalLMOutput(**fields, aux_loss=aux_loss)


class Samples:
    """The samples of some calls, as rows for ``pack_step``. Those without labels are left out."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.places = [
            (number, line)
            for number, call in enumerate(calls)
            for line in call.labelled.any(1).nonzero().flatten().tolist()
        ] or [(0, 0)]  # or the step would have no gradient at all, where TRL's has zeros

    def rows(self) -> list[dict[str, Any]]:
        return [
            {**self.calls[call].row(line), "sample": number}
            for number, (call, line) in enumerate(self.places)
        ]

    def score(
        self, model: Any, unwrapped: Any, batch: Mapping[str, Any], **options: Any
    ) -> tuple[Scores, Tensor, Tensor | None]:
        """Return the scores of each of a batch's own samples, all of them, and any router loss."""
        own = [] if batch["is_filler"] else [self.places[n] for n in batch["sample"].tolist()]
        targets, labelled = Targets(batch), batch["labels"] != IGNORE_INDEX
        if self.calls[0].support_ids is not None:
            support = targets.take(self._support(own, labelled))
            options["support_ids"] = nn.functional.pad(support, (0, 0, 0, 1), value=-1)[None]

        inputs = {name: value for name, value in batch.items() if name not in ("labels", "sample")}
        with only_targets(unwrapped, targets, batch["input_ids"].shape[1]) as labels:
            output = model(**inputs, **options, shift_labels=labels, fused_lm_head=True)
        zeros = torch.zeros_like(output.log_probs)
        fields = [output.get(name, zeros)[0, :-1].float() for name in _FIELDS]
        scores = targets.put(torch.stack(fields, dim=1).to(labelled.device))[labelled]
        counts = [int(self.calls[call].labelled[line].sum()) for call, line in own]
        return (
            dict(zip(own, scores.split(counts), strict=True)) if own else {},
            scores,
            output.aux_loss,
        )

    def _support(self, own: list[Place], labelled: Tensor) -> Tensor:
        """Line up the tokens among which each label was sampled with a batch's labels."""
        supports = [call.support_ids for call in self.calls if call.support_ids is not None]
        column = torch.full((*labelled.shape, max(s.shape[-1] for s in supports)), -1)
        parts = [supports[call][line, self.calls[call].labelled[line]] for call, line in own]
        padded = [
            nn.functional.pad(p, (0, column.shape[-1] - p.shape[-1]), value=-1) for p in parts
        ]
        if padded:
            column[labelled.cpu()] = torch.cat(padded)
        return column.to(labelled.device)


def on_host(scores: Scores) -> Scores:
    """Return copies, since a view would be pickled with all that it views."""
    return {place: values.detach().to("cpu", copy=True) for place, values in scores.items()}


def lines_of(scores: Scores, number: int) -> dict[int, Tensor]:
    return {line: values for (call, line), values in scores.items() if call == number}

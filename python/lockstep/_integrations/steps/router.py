"""A mixture of experts' auxiliary loss, computed from two sums over each sample's tokens.

The loss (Fedus et al., 2021) multiplies, for each expert, the fraction of a micro-batch's tokens
that chose the expert by the expert's mean probability. Both are sums over tokens, so they can be
added up from samples that were computed in any batches. A token that several samples share is in
the sums of each of them.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._integrations.steps.samples import (
    EXPERT_COUNTS,
    EXPERT_PROBABILITIES,
    SAMPLE_COLUMN,
    Scores,
)
from lockstep._model.call_state import CallState, install_once
from lockstep._model.compiling import not_compiled
from lockstep._model.segments import segments_in

_captured = CallState[list[Tensor]]()


@contextlib.contextmanager
def capturing_router_logits(backbone: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets each layer's router logits, which TRL's fused head does not return."""
    captured: list[Tensor] = []
    install_once(backbone, _after_backbone, before=False)
    with _captured.holding(captured):
        yield captured


def _after_backbone(backbone: nn.Module, args: Any, output: Any) -> None:
    if _captured.in_use:
        _capture(output)


@not_compiled
def _capture(output: Any) -> None:
    if (captured := _captured.get()) is not None:
        captured.extend(output.get("router_logits") or ())


def router_sums(layers: Sequence[Tensor], chosen: int, batch: Mapping[str, Any]) -> Scores:
    """Return how often each sample's tokens chose each expert, and the sum of its probabilities.

    Args:
        layers: The router logits of each layer, over which the sums are averaged.
        chosen: How many experts each token chooses.
        batch: The packed batch that the logits belong to.
    """
    owners = batch["seq_idx"].flatten().long()
    totals = torch.zeros(batch["input_ids"].numel(), 2, 1, device=owners.device)
    for logits in layers:
        probabilities = logits.flatten(0, -2).to(owners.device).softmax(-1).float()
        counts = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(chosen).indices, 1)
        totals = totals + torch.stack([counts, probabilities], dim=1) / len(layers)
    if segments := segments_in(batch):
        totals = segments.collect(totals[segments.row_indices.to(totals.device)])
    elif (mask := batch.get("attention_mask")) is not None:
        totals = totals * mask.view(-1, 1, 1)
    sums = totals.new_zeros(len(batch[SAMPLE_COLUMN]), *totals.shape[1:])
    sums = sums.index_add(0, owners, totals)[: 0 if batch["is_filler"] else None]
    return {EXPERT_COUNTS: sums[:, 0], EXPERT_PROBABILITIES: sums[:, 1]}


def router_loss(scores: Scores, tokens: int) -> Tensor:
    """Return the auxiliary loss of a call that has these scores, and so many tokens."""
    fractions = scores[EXPERT_COUNTS].detach().sum(0) / tokens
    probabilities = scores[EXPERT_PROBABILITIES].sum(0) / tokens
    return len(fractions) * (fractions * probabilities).sum()

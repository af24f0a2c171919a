"""The scores that a label can be given, computed with ordinary differentiable operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Scores = dict[str, Tensor]
Statistics = Callable[[Tensor], Tensor]

FIELDS = "log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs"
# The scores that have a gradient.
DIFFERENTIABLE = "log_probs", "entropy", "statistics"


@dataclass(frozen=True)
class Request:
    """The scores to compute besides ``log_probs``.

    Attributes:
        fields: Some of ``FIELDS``.
        temperature: The number by which the logits are divided first.
        statistics: A function of logits of the shape [tokens, vocabulary]. Its result for each
            token is the score ``statistics``.
    """

    fields: frozenset[str] = frozenset()
    temperature: float = 1.0
    statistics: Statistics | None = None

    def __post_init__(self) -> None:
        if unknown := self.fields - {*FIELDS}:
            raise ValueError(f"there is no field {min(unknown)}\nhint: choose among {FIELDS}")
        if not self.temperature > 0:
            raise ValueError(f"temperature is {self.temperature}\nhint: pass a positive number")

    def scaled(self, logits: Tensor) -> Tensor:
        """Return logits in at least float32, divided by the temperature."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits if self.temperature == 1 else logits / self.temperature

    def scores(self, logits: Tensor, labels: Tensor) -> Scores:
        """Score one label for each row of some logits."""
        logits = self.scaled(logits)
        all_log_probs = logits.log_softmax(-1)
        scores = {"log_probs": all_log_probs.gather(1, labels[:, None])[:, 0]}
        if "entropy" in self.fields:
            finite = all_log_probs.clamp(min=torch.finfo(logits.dtype).min)
            scores["entropy"] = -(finite.exp() * finite).sum(-1)
        if self.statistics:
            scores["statistics"] = self.statistics(logits)
        with torch.no_grad():
            if "is_top1" in self.fields:
                scores["is_top1"] = (first_maximum(logits) == labels).to(logits.dtype)
            if "mean_logits" in self.fields:
                scores["mean_logits"] = logits.mean(-1)
            if "log_sum_sq_probs" in self.fields:
                scores["log_sum_sq_probs"] = (2 * all_log_probs).logsumexp(-1)
        return scores


def with_gradients(
    scores: Scores, gradients: Mapping[str, Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return ``log_probs`` and the other scores that have a gradient, and those gradients."""
    given = {"log_probs": torch.zeros_like(scores["log_probs"]), **gradients}
    names = [name for name in given if scores[name].requires_grad]
    return [scores[name] for name in names], [given[name] for name in names]


def first_maximum(logits: Tensor) -> Tensor:
    """Return the column of each row's first maximum."""
    if logits.is_cpu and logits.dtype == torch.float32:  # NumPy is several times as fast here.
        return torch.from_numpy(logits.detach().numpy().argmax(-1))
    return logits.argmax(-1)

"""Private and undocumented names that DPOTrainer and GRPOTrainer share, tested with TRL 1.21.

The losses of both trainers call the model with TRL's *fused head*. It returns a few numbers for
each label, such as the label's log-probability, and never holds the logits of a whole batch.
"""

from collections import defaultdict
from typing import Any

from transformers.utils.versions import require_version

from lockstep._upstream import require

require_version("trl>=1.20", "hint: install Lockstep with its trl extra")

from trl.trainer.utils import FusedCausalLMOutput  # noqa: E402

__all__ = ["FusedCausalLMOutput", "discard_metrics", "router_loss_weight"]


def discard_metrics(trainer: Any) -> None:
    """Give a shallow copy of a trainer metrics of its own, so that its loss logs nothing."""
    require(trainer, "_metrics")
    trainer._metrics = defaultdict(lambda: defaultdict(list))


def router_loss_weight(trainer: Any) -> float:
    """Return the weight that the loss gives to a router's auxiliary loss, which may be 0."""
    require(trainer, "aux_loss_enabled", "router_aux_loss_coef")
    return float(trainer.router_aux_loss_coef) if trainer.aux_loss_enabled else 0.0

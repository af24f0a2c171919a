"""Private and undocumented names that TRL's trainers share, tested with TRL 1.21.

Their losses call a causal model with TRL's *fused head*. It returns a few numbers for each label,
such as the label's log-probability, and never holds the logits of a whole batch.
"""

from collections import defaultdict
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate.utils import compare_versions
from trl.trainer import utils

from lockstep._upstream import require
from lockstep._upstream.trainer import LOSS_METHODS

# The first release whose trainers all use the fused head.
_OLDEST = "1.20"


def has_fused_head() -> bool:
    """Report whether the installed trainers read scores. Older releases read the logits."""
    return bool(compare_versions("trl", ">=", _OLDEST))


def loss_methods(trainer: type, *others: str) -> tuple[str, ...]:
    """Return the methods through which a subclass changes the loss of one of TRL's trainers."""
    if has_fused_head():  # The loss of an older release is never replayed.
        require(trainer, "_compute_loss", *others)
    return (*LOSS_METHODS, "_compute_loss", *others)


def fused_output(**fields: Any) -> Any:
    """Return an output of the fused head."""
    require(utils, "FusedCausalLMOutput")
    return utils.FusedCausalLMOutput(**fields)


def has_fused_kernel(device: torch.device) -> bool:
    """Report whether the fused head runs Triton kernels on a device, and not plain PyTorch."""
    require(utils, "_use_triton")
    return bool(utils._use_triton(device))  # type: ignore[attr-defined]


def discard_metrics(trainer: Any) -> None:
    """Give a shallow copy of a trainer metrics of its own, so that its loss logs nothing."""
    require(trainer, "_metrics")
    trainer._metrics = defaultdict(lambda: defaultdict(list))


def offloading(trainer: Any) -> AbstractContextManager[Any]:
    """Return the context of ``activation_offloading``, which may be entered inside itself.

    It expects one forward and one backward pass. After any further pass, it keeps the activations
    that it has fetched on the GPU until the context ends.
    """
    require(trainer, "maybe_activation_offload_context")
    context: AbstractContextManager[Any] = trainer.maybe_activation_offload_context
    return context

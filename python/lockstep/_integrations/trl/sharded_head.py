"""Makes FSDP2 average the gradient of a head that TRL's fused head reads without calling it.

If the head is still sharded when the backbone returns, TRL 1.21 gathers the head's weight with
``full_tensor``. The backward pass of that method takes all ranks' gradients to be equal, so each
shard would learn from one rank's samples alone. That happens wherever accelerate has not grouped
the head with the final norm, as in models that take images. If FSDP2 gathers the weight instead, it
also averages the gradient when the backward pass ends.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from lockstep._model.call_state import install_once
from lockstep._model.compiling import not_compiled


def gather_head_after_backbone(model: Any) -> None:
    """Give a transformers model the hook that gathers its head, if FSDP2 shards the head apart."""
    head = model.get_output_embeddings()
    is_trained = head is not None and any(p.requires_grad for p in head.parameters())
    if is_trained and isinstance(head, FSDPModule):
        install_once(model.base_model, _GatherHead(head), before=False)


@dataclass(frozen=True)
class _GatherHead:
    head: FSDPModule

    @not_compiled
    def __call__(self, *_: object) -> None:
        if torch.is_grad_enabled():  # Only a backward pass would free the weight again.
            self.head.unshard()

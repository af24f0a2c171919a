"""Private names of FSDP and DeepSpeed.

Tested with torch 2.6 to 2.16, and DeepSpeed 0.20.
"""

import sys
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor


def is_sharded(model: nn.Module) -> bool:
    """Report whether FSDP, DeepSpeed or tensor parallelism has other ranks join each pass.

    The model may be a part of what was wrapped, so the wrappers themselves may be out of sight.
    """
    if _is_deepspeed_engine(model):
        return True
    if any("_is_fsdp_managed_module" in vars(module) for module in model.modules()):
        return True
    return any(isinstance(p, DTensor) or hasattr(p, "ds_id") for p in model.parameters())


def forget_order_of_calls(model: Any) -> None:
    """Have ZeRO-3 learn anew in which order a model's modules run, if the model is its engine.

    ZeRO-3 prefetches weights in the order that it saw last. After a check, it would prefetch the
    head's weight for a trainer that gathers that weight itself, and the trainer would then fail.
    """
    if _is_deepspeed_engine(model) and model.zero_optimization_partition_weights():
        # An engine for inference has no optimizer around the object that moves the weights.
        offload = getattr(model.optimizer, "parameter_offload", model.optimizer)
        if not (coordinator := offload.get_param_coordinator()).is_invalid_trace():
            coordinator._invalidate_trace()


def _is_deepspeed_engine(model: nn.Module) -> bool:
    library = sys.modules.get("deepspeed.runtime.engine")  # without importing it
    return library is not None and isinstance(model, library.DeepSpeedEngine)

"""What Lockstep reads from the layers that PEFT puts into a model. Tested with PEFT 0.22.

``pack_model``'s hooks sit below the PeftModel, and so cannot use its public methods.
"""

import sys
from functools import partial

from torch import nn

from lockstep._upstream.torch.modules import forward_pre_hooks


def active_adapters(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the adapters that a model's layers apply at this moment."""
    if not sys.modules.get("peft"):
        return ()
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            return () if layer.disable_adapters else tuple(layer.active_adapters)
    return ()


def passes_arguments_by_row(model: nn.Module) -> bool:
    """Report whether PEFT is giving a model's layers an adapter, or an offset, for each row.

    PEFT does so for ``adapter_names`` and for activated LoRA. For the length of one call, it puts
    hooks on the layers that are partial applications of its own functions.
    """
    hooks = (hook for module in model.modules() for hook in forward_pre_hooks(module))
    return any(isinstance(h, partial) and h.func.__module__.startswith("peft.") for h in hooks)

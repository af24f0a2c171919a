"""The conversion that transformers applies to weights when it saves them. Tested with 5.27.

Since release 5, a model's weights may have other names and shapes than its checkpoint's. The only
public way to get the checkpoint's is ``save_pretrained``, which writes whole weights to disk.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module


def as_saved(model: Module, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return a model's state dict as ``save_pretrained`` would write it."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not hasattr(model, "save_pretrained"):
        return state
    if int(transformers.__version__.partition(".")[0]) < 5:
        return state
    from transformers.core_model_loading import revert_weight_conversion

    # transformers looks some conversions up by the name of a module's class. FSDP2 gives a module
    # a new class with another name, whose last base is the original class.
    sharded = {module: type(module) for module in model.modules() if isinstance(module, FSDPModule)}
    try:
        for module, kind in sharded.items():
            module.__class__ = kind.__bases__[-1]
        return dict(revert_weight_conversion(model, state))  # type: ignore[arg-type]
    finally:
        for module, kind in sharded.items():
            module.__class__ = kind


def saves_only_adapters(model: Module) -> bool:
    """Report whether ``save_pretrained`` would write the model's PEFT adapters and nothing else."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def tensors_to_save(model: Any, state: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the entries of a model's state dict that ``save_pretrained`` would keep.

    transformers finds tied weights by their addresses, which offloaded weights do not have.

    Args:
        state: The state dict to choose from. The default is the model's own.
    """
    own = model.state_dict(keep_vars=True)
    state = own if state is None else state
    left_out = set(model._keys_to_ignore_on_save or ())
    for alias, original in model.all_tied_weights_keys.items():
        if original in state and own.get(alias) is own.get(original):
            left_out.add(alias)
    return {name: tensor for name, tensor in state.items() if name not in left_out}

"""The conversion that transformers applies to weights when it saves them. Tested with 5.27.

Since release 5, a model's weights may have other names and shapes than its checkpoint's. The only
public way to get the checkpoint's is ``save_pretrained``, which writes whole weights to disk.
"""

import sys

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

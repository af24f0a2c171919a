"""Private names of torch.compile. Tested with torch 2.6 to 2.16."""

import sys

from torch import nn


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that was passed to ``torch.compile``, or else the module itself."""
    dynamo = sys.modules.get("torch._dynamo")  # Nothing has been compiled unless it is imported.
    if dynamo and isinstance(module, dynamo.OptimizedModule):
        original: nn.Module = module._orig_mod
        return original
    return module

"""Private names by which torch relates modules, their tensors and their state dicts.

Tested with torch 2.6 to 2.16.
"""

import gc
import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from lockstep._upstream import require

# torch.compile, activation checkpointing and the first FSDP each keep the module that they wrap
# as a child of one of these names. If a name changes, weights no longer match and a sync refuses.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


def without_wrappers(path: str) -> str:
    """Return the path that a module or weight would have if the model had not been wrapped."""
    return _WRAPPERS.sub("", path).rstrip(".")


def is_from_state_dict_method(state: Mapping[str, Any]) -> bool:
    """Report whether ``Module.state_dict()`` made this dict, which it marks with ``_metadata``."""
    require(Module().state_dict(), "_metadata")
    return hasattr(state, "_metadata")


def own_tensors(module: Module) -> list[tuple[str, Any]]:
    """Return a module's own parameters and buffers, without running any code of its class."""
    return [*module._parameters.items(), *module._buffers.items()]


def version(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been changed in place. Inference tensors do not count that."""
    return 0 if tensor.is_inference() else tensor._version


def live_modules() -> list[Module]:
    """Return every module in this process, by asking the garbage collector.

    torch keeps no reference from a tensor to its module, and no list of modules. Its registration
    hooks miss the modules that were built earlier, copied or unpickled. So this search is the only
    way to find the model behind a bare state dict. It runs once for each such dict.
    """
    require(Module(), "_modules")
    was_frozen = gc.get_freeze_count() > 0  # vLLM freezes its objects, which hides them.
    gc.unfreeze()
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Module)}
    modules = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    return [module for module in modules if "_modules" in vars(module)]  # __init__ has run.

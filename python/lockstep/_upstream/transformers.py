"""Patches of transformers, tested with 4.57, 5.16 and 5.27.

A transformers model chooses its attention by a name in its config, which all calls and threads
share. To choose for one call only, Lockstep wraps the functions that the name stands for. A wrapper
passes each call on unchanged, unless the call's ``attention_mask`` is of one of Lockstep's types.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Function = Callable[..., Any]

# Eager attention is in no registry. Each model's source file defines a function of this name.
_EAGER = "eager_attention_forward"
_MASK_ARGUMENT = 4  # after the layer, the queries, the keys and the values


def eager_sources(model: nn.Module) -> list[str]:
    """Return the names of the Python modules that define the eager attention of a model."""
    return sorted({name for kind in set(map(type, model.modules())) for name in _sources(kind)})


def eager_attention(layer: nn.Module) -> Function:
    """Return the eager attention that is defined beside a layer's class."""
    for name in _sources(type(layer)):
        attend: Function = getattr(sys.modules[name], _EAGER)
        return attend
    raise NotImplementedError(f"{type(layer).__name__} has no {_EAGER}")


def registered_attention(implementation: str) -> Function:
    attend: Function = ALL_ATTENTION_FUNCTIONS[implementation]
    return attend


def divert_attention(
    implementation: str, sources: Iterable[str], mask_type: type, attend: Function
) -> None:
    """Have layers call ``attend`` whenever their mask is a ``mask_type``. This may be repeated."""
    if implementation != "eager":
        _divert(ALL_ATTENTION_FUNCTIONS, implementation, mask_type, attend)
        return
    for name in sources:
        _divert(vars(sys.modules[name]), _EAGER, mask_type, attend)


def divert_masks(implementation: str, mask_type: type, make_mask: Function) -> None:
    """Have models call ``make_mask`` whenever they are given a ``mask_type``."""
    _divert(ALL_MASK_ATTENTION_FUNCTIONS, implementation, mask_type, make_mask)


def _sources(kind: type) -> list[str]:
    names = (base.__module__ for base in kind.__mro__)
    return [name for name in names if name in sys.modules and _EAGER in vars(sys.modules[name])]


def _divert(functions: Any, name: str, mask_type: type, ours: Function) -> None:
    own = functions[name]
    if getattr(own, "diverts_to", None) is ours:
        return

    @functools.wraps(own)
    def diverting(*args: Any, **kwargs: Any) -> Any:
        mask = args[_MASK_ARGUMENT] if len(args) > _MASK_ARGUMENT else kwargs.get("attention_mask")
        return ours(*args, **kwargs) if isinstance(mask, mask_type) else own(*args, **kwargs)

    vars(diverting)["diverts_to"] = ours
    if name in getattr(functions, "_local_mapping", (name,)):
        functions[name] = diverting
    else:  # A local entry would hide whatever the user registers under this name later.
        functions.register(name, diverting)

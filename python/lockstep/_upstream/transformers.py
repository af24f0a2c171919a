"""Private names and patches of transformers' models, tested with 4.57, 5.16 and 5.27.

A transformers model chooses its attention by a name in its config, which all calls and threads
share. To choose for one call only, Lockstep wraps the functions that the name stands for. A wrapper
passes each call on unchanged, unless the call's ``attention_mask`` is of one of Lockstep's types.

The loader also serves models that do not use transformers, so each function here imports the
library only when it is called.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

from lockstep._upstream import require
from lockstep._upstream.attributes import temporarily
from lockstep._upstream.torch.modules import all_modules, forward_hooks

Function = Callable[..., Any]

# Eager attention is in no registry. Each model's source file defines a function of this name.
_EAGER = "eager_attention_forward"
# The mask follows the layer, the queries, the keys and the values in an attention's arguments.
_MASK_ARGUMENT = 4
# The attribute that says whether a module recomputes its activations in the backward pass.
_CHECKPOINTS = "gradient_checkpointing"
# The attribute that holds the checkpoint which such a module then calls.
_CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


def attention_implementation(config: Any) -> str:
    """Return the name of the attention that a model was loaded with, such as "sdpa".

    transformers has a public way to set this name, but none to read it.
    """
    name: str | None = config._attn_implementation
    return name or "eager"


def eager_sources(model: nn.Module) -> list[str]:
    """Return the names of the Python modules that define the eager attention of a model."""
    return sorted({name for kind in set(map(type, model.modules())) for name in _sources(kind)})


def eager_attention(layer: nn.Module) -> Function:
    """Return the eager attention function that is defined in the same file as a layer's class."""
    for name in _sources(type(layer)):
        attend: Function = getattr(sys.modules[name], _EAGER)
        return attend
    raise NotImplementedError(f"{type(layer).__name__} has no {_EAGER}")


def registered_attention(implementation: str) -> Function:
    """Return the attention function that transformers has registered under a name."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    attend: Function = ALL_ATTENTION_FUNCTIONS[implementation]
    return attend


def divert_attention(
    implementation: str, sources: Iterable[str], mask_type: type, attend: Function
) -> None:
    """Make layers call ``attend`` whenever their mask is a ``mask_type``.

    Calling this function again changes nothing.

    Args:
        implementation: The name of the attention that the layers would otherwise call.
        sources: The result of ``eager_sources``, which is needed only for eager attention.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if implementation != "eager":
        _divert_registered(ALL_ATTENTION_FUNCTIONS, implementation, mask_type, attend)
        return
    for name in sources:
        if wrapper := _wrap(getattr(sys.modules[name], _EAGER), mask_type, attend):
            setattr(sys.modules[name], _EAGER, wrapper)


def divert_masks(implementation: str, mask_type: type, make_mask: Function) -> None:
    """Make models build their layers' masks with ``make_mask`` when given a ``mask_type``."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    _divert_registered(ALL_MASK_ATTENTION_FUNCTIONS, implementation, mask_type, make_mask)


def plain_mask(implementation: str, request: dict[str, Any], rows: int, width: int) -> Any:
    """Answer a model's request for a layer's mask, but for a batch of another shape.

    Some mask functions index a tensor by the row, so the mask is made for one row and expanded.
    """
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    changes = {"batch_size": 1, "q_length": width, "kv_length": width, "attention_mask": None}
    if "cache_position" in request:  # Releases before 5 give the queries in this form.
        changes["cache_position"] = request["cache_position"][:width]
    mask = ALL_MASK_ATTENTION_FUNCTIONS[implementation](**request | changes)
    return mask.expand(rows, -1, -1, -1) if isinstance(mask, Tensor) else mask


def checkpoint_attributes(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return each module that holds a checkpoint function, with the name of that attribute.

    Such a function is called with the function to recompute, and then with the arguments for that.
    """
    modules = all_modules(model)
    return [
        *((m, _CHECKPOINT_FUNCTION) for m in modules if _CHECKPOINT_FUNCTION in vars(m)),
        *((m, "checkpoint_fn") for m in modules if isinstance(m, CheckpointWrapper)),
    ]


def checkpointed_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules for which transformers' activation checkpointing is turned on."""
    if layers := sys.modules.get("transformers.modeling_layers"):
        require(layers.GradientCheckpointingLayer, _CHECKPOINTS)
    return [module for module in all_modules(model) if vars(module).get(_CHECKPOINTS)]


def checkpointable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that each decide for themselves whether they recompute activations."""
    layers = sys.modules.get("transformers.modeling_layers")
    kinds = (layers.GradientCheckpointingLayer,) if layers else ()
    return [module for module in model.modules() if isinstance(module, kinds)]


def wrapping_checkpointed(
    layer: nn.Module, wrap: Callable[[Function], Function]
) -> contextlib.AbstractContextManager[None]:
    """Have a layer hand its checkpoint ``wrap(forward)`` in place of ``forward``, for a block.

    Hooks would not do, because some releases run them outside the checkpoint.
    """
    require(layer, _CHECKPOINT_FUNCTION)
    checkpoint = getattr(layer, _CHECKPOINT_FUNCTION)

    def wrapping(forward: Function, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(wrap(forward), *args, **kwargs)

    return temporarily(layer, **{_CHECKPOINT_FUNCTION: wrapping})


def without_checkpointing(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Turn transformers' activation checkpointing off for the length of a block."""
    return keeping_activations(checkpointed_modules(model))


@contextlib.contextmanager
def keeping_activations(modules: list[nn.Module]) -> Iterator[None]:
    """Turn checkpointing off in some of the ``checkpointed_modules`` for the length of a block.

    The public methods would not do, because turning it on again would lose the user's settings.
    """
    try:
        for module in modules:
            setattr(module, _CHECKPOINTS, False)
        yield
    finally:
        for module in modules:
            setattr(module, _CHECKPOINTS, True)


def has_neftune(embedding: nn.Module) -> bool:
    """Report whether a trainer has set an embedding up to add NEFTune's noise.

    Trainer keeps the size of the noise in this attribute, and adds the noise in a hook. Such a hook
    without the attribute means that the attribute has been renamed.
    """
    if any("neftune" in getattr(hook, "__name__", "") for hook in forward_hooks(embedding)):
        require(embedding, "neftune_noise_alpha")
    return "neftune_noise_alpha" in vars(embedding)


def _sources(kind: type) -> list[str]:
    names = (base.__module__ for base in kind.__mro__)
    return [name for name in names if name in sys.modules and _EAGER in vars(sys.modules[name])]


def _divert_registered(registry: Any, name: str, mask_type: type, ours: Function) -> None:
    """Replace an entry of a registry, in whichever of its two tables the entry is.

    A registry's local table hides its global one. A wrapper that was always put in the local table
    would therefore hide any function that the user registers under this name later.
    """
    if wrapper := _wrap(registry[name], mask_type, ours):
        if name in registry._local_mapping:
            registry[name] = wrapper
        else:
            registry.register(name, wrapper)


def _wrap(original: Function, mask_type: type, ours: Function) -> Function | None:
    """Return a function that chooses by the mask's type, or None if ``original`` does already."""
    if getattr(original, "diverts_to", None) is ours:
        return None

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        mask = args[_MASK_ARGUMENT] if len(args) > _MASK_ARGUMENT else kwargs.get("attention_mask")
        return ours(*args, **kwargs) if isinstance(mask, mask_type) else original(*args, **kwargs)

    vars(wrapper)["diverts_to"] = ours
    return wrapper

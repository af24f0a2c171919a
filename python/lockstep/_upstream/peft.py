"""How PEFT's layers keep their adapters. Tested with PEFT 0.22.

PEFT's public way to get merged weights is to merge them into the model. That changes the model's
weights by rounding, and needs each weight whole on one rank. So weight sync reads the adapters
from the layers. ``pack_model`` reads the layers too, because its hooks sit below the PeftModel.
PEFT is imported only if the program has imported it already.
"""

import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from lockstep._upstream.torch.modules import all_modules, forward_pre_hooks

BASE_LAYER = "base_layer"
"""The child of an adapter layer that is the adapted layer."""

ORIGINAL_MODULE = "original_module"
"""The child of a wrapper, such as that of ``modules_to_save``, that is the frozen module."""

_OWN_NAMES = re.compile(r"\b(base_layer|base_model|lora_\w+)\.")


class CannotMergeError(ValueError):
    """A layer applies an adapter in a way that is not a low-rank change to its weights."""


class Lora(NamedTuple):
    """One LoRA adapter of one layer.

    Attributes:
        rows, columns: Two factors that broadcast to the weight's shape plus a last dimension for
            the rank. Their product, summed over that dimension, is added to the weight.
        bias: What is added to the layer's bias, if anything.
        norms: Under DoRA, the norm to which the weights of each output are then scaled.
        output_dim: The dimension of the weight that counts the outputs.
    """

    rows: torch.Tensor
    columns: torch.Tensor
    bias: torch.Tensor | None
    norms: torch.Tensor | None
    output_dim: int


def is_imported() -> bool:
    return sys.modules.get("peft") is not None


def is_peft_name(name: str) -> bool:
    """Report whether a weight's name has a part that only a PEFT model has."""
    return _OWN_NAMES.search(name) is not None


def is_adapter_layer(module: object) -> bool:
    """Report whether a module wraps a layer to add adapters, such as LoRA's, to it."""
    if not is_imported():
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer

    return isinstance(module, BaseTunerLayer)


def has_adapters(module: object) -> bool:
    """Report whether a module is an adapter layer, or a wrapper as for ``modules_to_save``."""
    if not is_imported():
        return False
    from peft.utils import AuxiliaryTrainingWrapper

    return is_adapter_layer(module) or isinstance(module, AuxiliaryTrainingWrapper)


def base_model(model: Any) -> Any:
    """Return the model inside a PeftModel, or any other model as it is."""
    return model.get_base_model() if _is_peft_model(model) else model


def base_model_prefix(model: Any) -> str:
    """Return what a PeftModel puts before the names of its base model's weights."""
    if not _is_peft_model(model):
        return ""
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("a learned prompt is no change to weights, so it cannot be merged")
    return "base_model.model."


def _is_peft_model(model: Any) -> bool:
    return is_imported() and isinstance(model, sys.modules["peft"].PeftModel)


def child_after_merging(module: Any) -> str:
    """Return the path of the child that replaces a module with adapters when they are merged."""
    from peft.utils import ModulesToSaveWrapper

    if isinstance(module, ModulesToSaveWrapper):
        active = [] if module.disable_adapters else module.active_adapters
        return f"modules_to_save.{active[0]}" if active else ORIGINAL_MODULE
    if is_adapter_layer(module):
        return BASE_LAYER
    raise CannotMergeError(f"a {type(module).__name__} cannot be merged here")


def is_merged(module: Any) -> bool:
    return is_adapter_layer(module) and bool(module.merged)


def applied_adapters(layer: Any) -> list[str]:
    """Return the adapters that an adapter layer adds to its weights when it computes."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer._all_available_adapter_names()]


def active_adapters(model: torch.nn.Module) -> tuple[str, ...]:
    """Return the names of the adapters that are switched on in a model's layers."""
    layer: Any = next(filter(has_adapters, model.modules()), None)
    return () if layer is None or layer.disable_adapters else tuple(layer.active_adapters)


def passes_arguments_by_row(model: torch.nn.Module) -> bool:
    """Report whether PEFT is giving a model's layers an adapter, or an offset, for each row.

    PEFT does so for ``adapter_names`` and for activated LoRA. For the length of one call, it puts
    hooks on the layers that are partial applications of its own functions.
    """
    hooks = (hook for module in all_modules(model) for hook in forward_pre_hooks(module))
    return any(isinstance(h, partial) and h.func.__module__.startswith("peft.") for h in hooks)


def describe_adapters(module: Any) -> dict[str, str]:
    """Return, for each adapter that a module applies, the settings that are not in its weights."""
    from peft.tuners.lora import LoraLayer

    if not is_adapter_layer(module):
        return dict.fromkeys([] if module.disable_adapters else module.active_adapters, "")
    if isinstance(module, LoraLayer):
        scalings, variants = module.scaling, module.lora_variant
    else:  # Only some of the other methods have a scaling.
        scalings, variants = getattr(module, "scaling", {}), {}
    described = {}
    for name in applied_adapters(module):
        scaling = scalings.get(name, 1) if isinstance(scalings, Mapping) else 1
        kind = f" as a {type(variants[name]).__name__}" if name in variants else ""
        described[name] = f"with scaling {float(scaling):.9g}{kind}"
    return described


def adapted_parameters(layer: Any) -> tuple[str, str]:
    """Return the paths, within an adapter layer, of the weight and the bias that it adapts."""
    from peft.tuners.lora import ParamWrapper

    path, inner = BASE_LAYER, layer.base_layer
    while is_adapter_layer(inner):  # A module gets one wrapper for each adapted parameter.
        path, inner = f"{path}.{BASE_LAYER}", inner.base_layer
    weight = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
    return f"{path}.{weight}", f"{path}.bias"


def read_lora(layer: Any, adapter: str, whole: Callable[[torch.Tensor], torch.Tensor]) -> Lora:
    """Read one adapter of a layer. ``whole`` gathers a parameter that may be sharded."""
    from peft.tuners import lora
    from peft.tuners.lora.variants import DoraLinearVariant

    is_lora = isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper)
    variant = layer.lora_variant.get(adapter) if is_lora else layer
    is_dora = type(variant) is DoraLinearVariant
    if is_dora and len(applied_adapters(layer)) > 1:
        raise CannotMergeError("DoRA cannot be merged here with a second adapter")
    if variant is not None and not is_dora:
        raise CannotMergeError(
            f"{type(variant).__module__}.{type(variant).__name__} cannot be merged here; only "
            "plain LoRA can, and DoRA on a linear layer"
        )

    if adapter in layer.lora_embedding_A:
        a, b, transposed = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter], True
    else:
        a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        transposed = layer.fan_in_fan_out
    inputs, outputs = whole(a).T, whole(b)
    if isinstance(layer, lora.ParamWrapper) and layer.num_experts > 1:
        inputs = inputs.unflatten(1, (layer.num_experts, -1)).transpose(0, 1)
        outputs = outputs.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
        transposed = not layer._did_swap_in_out_features
    rows, columns = (inputs, outputs) if transposed else (outputs, inputs)

    scaling = layer.scaling[adapter]
    return Lora(
        rows.unsqueeze(-2),
        # An embedding's A is a tied head's B. Always scaling the columns, and not always B, gives
        # the embedding and the head equal factors.
        columns.unsqueeze(-3) * scaling,
        bias=whole(layer.lora_B[adapter].bias) * scaling if layer.lora_bias[adapter] else None,
        norms=whole(layer.lora_magnitude_vector[adapter].weight) if is_dora else None,
        output_dim=int(transposed),
    )

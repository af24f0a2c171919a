"""Layers that bitsandbytes has quantized to four bits.

Its kernels are registered operators, so they work on offloaded tensors as they are. Each reads
the packed weight and its ``absmax``, which has a scale for every few dozen values.
"""

import copy
import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch

from lockstep._offload.stored import Stored
from lockstep._offload.tensor import OffloadedTensor


class Params4bit(OffloadedTensor):
    """PEFT tells a packed weight by the name of its class."""

    quant_state: Any

    def _copy(self) -> torch.Tensor:
        import bitsandbytes

        state = copy.copy(self.quant_state)
        state.absmax = state.absmax.clone()
        settings = _settings(state, self.dtype)
        real: torch.Tensor = bitsandbytes.nn.modules.Params4bit(self.detach().clone(), **settings)
        return real


def is_layer(module: torch.nn.Module) -> bool:
    library = sys.modules.get("bitsandbytes")
    return library is not None and isinstance(module, library.nn.Linear4bit)


def take_states(checkpoint: dict[str, Stored]) -> dict[Stored, dict[str, Stored]]:
    """Remove what is stored beside each packed weight, and return it by the weight."""
    states: dict[Stored, dict[str, Stored]] = {}
    for name in list(checkpoint):
        module, found, field = name.partition(".weight.")
        if found and f"{module}.weight.absmax" in checkpoint and f"{module}.weight" in checkpoint:
            states.setdefault(checkpoint[f"{module}.weight"], {})[field] = checkpoint[name]
    beside = {stored for state in states.values() for stored in state.values()}
    for name in [name for name, stored in checkpoint.items() if stored in beside]:
        del checkpoint[name]
    return states


def read_state(fields: Mapping[str, Stored], device: torch.device) -> Any:
    """Return a weight's quantization state, with nothing in ``absmax`` yet."""
    from bitsandbytes.functional import QuantState

    values = {name: field.read(field.dtype) for name, field in fields.items() if name != "absmax"}
    return QuantState.from_dict({**values, "absmax": torch.empty(0)}, device)


def complete(layer: Any, state: Any, absmax: torch.Tensor) -> None:
    """Make a layer whose weight is offloaded look as if bitsandbytes had loaded it."""
    layer.weight.__class__ = Params4bit
    layer.quant_state, state.absmax = state, absmax
    vars(layer.weight).update(_settings(state, layer.weight.dtype))
    if layer.weight.is_cpu and getattr(layer, "support_avx512bf16_for_cpu", False):
        layer.forward = functools.partial(_forward_on_a_copy, layer)


def _settings(state: Any, storage: torch.dtype) -> dict[str, Any]:
    return {
        "quant_state": state,
        "blocksize": state.blocksize,
        "compress_statistics": state.nested,
        "quant_type": state.quant_type,
        "quant_storage": storage,
        "bnb_quantized": True,
    }


def _forward_on_a_copy(layer: Any, x: torch.Tensor) -> Any:
    """For inference on such a CPU, bitsandbytes rearranges the weight in place."""
    rearranges = layer.support_avx512bf16_for_cpu and not layer.training and not x.requires_grad
    if rearranges and isinstance(layer.weight, Params4bit):
        layer = copy.copy(layer)
        layer._parameters = {**layer._parameters, "weight": layer.weight._copy()}
    return type(layer).forward(layer, x)

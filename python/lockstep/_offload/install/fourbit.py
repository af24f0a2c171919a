"""Offloads layers that bitsandbytes has quantized to four bits.

The kernels of bitsandbytes are registered operators, so they work on offloaded tensors unchanged.
Each kernel reads two of them: the packed weight, and its ``absmax``, which holds the scales.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch

from lockstep._offload.checkpoint.stored import StoredTensor
from lockstep._offload.tensor.offloaded import OffloadedTensor
from lockstep._upstream import bitsandbytes
from lockstep._upstream.bitsandbytes import ABSMAX
from lockstep._upstream.torch.modules import with_parameter

StateFields = dict[str, StoredTensor]
"""The tensors of one weight's quantization state, by their names after ``.weight.``."""


class Params4bit(OffloadedTensor):
    """An offloaded 4-bit weight. The class has this name because PEFT recognizes one by it."""

    quant_state: Any

    def _ordinary_copy(self) -> torch.Tensor:
        state = copy.copy(self.quant_state)
        state.absmax = state.absmax.clone()
        return bitsandbytes.make_weight(self.detach().clone(), state)


def pop_states(checkpoint: dict[str, StoredTensor]) -> dict[StoredTensor, StateFields]:
    """Remove the quantization states from a checkpoint, and return each under its packed weight."""
    states: dict[StoredTensor, StateFields] = {}
    taken = []
    for name, stored in checkpoint.items():
        module, is_field, field = name.partition(".weight.")
        weight = f"{module}.weight"
        if is_field and weight in checkpoint and f"{weight}.{ABSMAX}" in checkpoint:
            states.setdefault(checkpoint[weight], {})[field] = stored
            taken.append(name)
    for name in taken:
        del checkpoint[name]
    return states


def read_state(fields: Mapping[str, StoredTensor], device: torch.device) -> Any:
    """Read a weight's quantization state, except for the large ``absmax``, which is offloaded."""
    small = {name: field.read(field.dtype) for name, field in fields.items() if name != ABSMAX}
    return bitsandbytes.state_without_absmax(small, device)


def finish_layer(layer: Any, state: Any, absmax: OffloadedTensor) -> None:
    """Give its quantization state to a layer whose weight is already an offloaded tensor."""
    layer.weight.__class__ = Params4bit
    state.absmax = absmax
    bitsandbytes.attach_state(layer, state)
    if layer.weight.is_cpu and bitsandbytes.may_repack(layer):
        layer.forward = functools.partial(_forward_on_a_copy, layer)


def _forward_on_a_copy(layer: Any, x: torch.Tensor) -> Any:
    """Run a layer on a copy of its weight if bitsandbytes would repack the weight in place."""
    if bitsandbytes.will_repack(layer, x) and isinstance(layer.weight, Params4bit):
        layer = with_parameter(layer, "weight", copy.deepcopy(layer.weight))
    return type(layer).forward(layer, x)

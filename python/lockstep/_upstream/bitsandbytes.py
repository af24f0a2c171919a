"""Undocumented attributes of bitsandbytes' 4-bit layers and optimizers. Tested with 0.51.

An offloaded weight cannot be a real ``Params4bit``, which owns its memory. It gets the attributes
that bitsandbytes and PEFT read from one instead.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from lockstep._upstream import require

ABSMAX = "absmax"
"""The field of a quantization state that holds one scale for every few dozen values."""

_REPACKED_FLAG = "packing_format_for_cpu"
_REPACKED_SCALES = torch.bfloat16
_REPACKED_ROWS = 32  # The repacked layout interleaves this many rows, and then the next as many.
# Repacking takes some ten bytes of temporary memory for each value, so it is done in strips.
_STRIP_VALUES = 2**19


def is_four_bit_layer(module: torch.nn.Module) -> bool:
    """Report whether a module is a 4-bit linear layer, without importing bitsandbytes."""
    library = sys.modules.get("bitsandbytes")
    return library is not None and isinstance(module, library.nn.Linear4bit)


def state_without_absmax(fields: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    """Return the ``QuantState`` that a checkpoint's fields describe, with an empty ``absmax``."""
    from bitsandbytes.functional import QuantState

    state = QuantState.from_dict({**fields, ABSMAX: torch.empty(0)}, device)
    require(state, ABSMAX)
    return state


def make_weight(packed: torch.Tensor, state: Any) -> torch.Tensor:
    """Return a real ``Params4bit`` that holds values which are already quantized."""
    from bitsandbytes.nn.modules import Params4bit

    weight: torch.Tensor = Params4bit(packed, **_weight_attributes(state, packed.dtype))
    return weight


def attach_state(layer: Any, state: Any) -> None:
    """Give a layer and its weight the attributes that they have once bitsandbytes loaded them."""
    attributes = _weight_attributes(state, layer.weight.dtype)
    require(make_weight(torch.empty(0, dtype=layer.weight.dtype), state), *attributes)
    require(layer, "quant_state")
    layer.quant_state = state
    vars(layer.weight).update(attributes)


def may_repack(layer: Any) -> bool:
    """Report whether a layer on the CPU repacks its weight in place, for AVX-512 BF16 kernels."""
    require(layer, "support_avx512bf16_for_cpu")
    return bool(layer.support_avx512bf16_for_cpu)


def will_repack(layer: Any, x: torch.Tensor) -> bool:
    """Report whether a layer on the CPU repacks its weight when it is called with this input."""
    return may_repack(layer) and not layer.training and not x.requires_grad


def repacked_size(state: Any) -> int:
    """Return how many bytes ``repack`` returns for a weight."""
    count: int = state.shape.numel()
    return count // 2 + count // int(state.blocksize) * _REPACKED_SCALES.itemsize


def repack(packed: torch.Tensor, absmax: torch.Tensor, state: Any) -> torch.Tensor:
    """Return the bytes of a weight and then of its scales, as the AVX-512 BF16 kernel reads them.

    The library's own function repacks them, so the kernel's layout is not written down twice.
    """
    from bitsandbytes.functional import _convert_weight_packed_for_cpu, dequantize_blockwise

    if state.nested:
        absmax = dequantize_blockwise(absmax, state.state2) + state.offset
    rows, columns = state.shape
    result = torch.empty(repacked_size(state), dtype=torch.uint8, device=packed.device)
    values, scales = _split_repacked(result, state)
    packed, absmax = packed.view(torch.uint8).view(rows, -1), absmax.view(rows, -1)
    height = max(1, _STRIP_VALUES // columns // _REPACKED_ROWS) * _REPACKED_ROWS
    for top in range(0, rows, height):
        span = slice(top, top + height)
        shape = len(packed[span]), columns
        strip = _replace(state, shape=shape, absmax=absmax[span], nested=False)
        values[span], strip = _convert_weight_packed_for_cpu(packed[span], strip)
        require(strip, _REPACKED_FLAG)
        scales[:, span] = strip.absmax
    return result


def forward_repacked(layer: Any, x: torch.Tensor, repacked: torch.Tensor) -> Any:
    """Call a layer as if bitsandbytes had repacked its weight into the bytes from ``repack``."""
    state = layer.weight.quant_state
    weight, scales = _split_repacked(repacked, state)
    changes = {ABSMAX: scales, "nested": False, "dtype": _REPACKED_SCALES, _REPACKED_FLAG: True}
    vars(weight)["quant_state"] = _replace(state, **changes)
    # The layer itself is left as it is, because other threads may be using it.
    twin = _replace(layer, _parameters={**layer._parameters, "weight": weight})
    return type(layer).forward(twin, x)


def _replace(original: Any, **attributes: Any) -> Any:
    """Return a shallow copy with some attributes replaced. ``copy.copy`` is much slower."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **attributes)
    return twin


def _split_repacked(repacked: torch.Tensor, state: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the values, with a row for each output, and the scales, with a column for each."""
    rows, columns = state.shape
    values, scales = repacked.tensor_split([rows * columns // 2])
    return values.view(rows, -1), scales.view(_REPACKED_SCALES).view(-1, rows)


def _weight_attributes(state: Any, storage: torch.dtype) -> dict[str, Any]:
    return {
        "quant_state": state,
        "blocksize": state.blocksize,
        "compress_statistics": state.nested,
        "quant_type": state.quant_type,
        "quant_storage": storage,
        "bnb_quantized": True,
    }


def is_optimizer(optimizer: object) -> bool:
    """Report whether an optimizer is one of bitsandbytes', without importing bitsandbytes."""
    library = sys.modules.get("bitsandbytes.optim.optimizer")
    return library is not None and isinstance(optimizer, library.Optimizer8bit)


def state_bytes(optimizer: Any, parameter: torch.Tensor) -> float:
    """Return the bytes of state that such an optimizer keeps for each element of a parameter.

    The number of bits is not among the optimizer's ``defaults``, and Trainer overrides it for
    embeddings, so a tiny optimizer of the same class would not show it.
    """
    from bitsandbytes.optim.optimizer import Optimizer2State

    bits = optimizer.args.optim_bits
    for module, name, override in optimizer.mng.module_weight_config_triple:
        if getattr(module, name) is parameter:
            bits = override.get("optim_bits", bits)
    is_quantized = bits == 8 and parameter.numel() >= optimizer.args.min_8bit_size
    moments = 2 if isinstance(optimizer, Optimizer2State) else 1
    return moments * (1 + 4 / 256 if is_quantized else 4)  # 256 values share a float32 scale.

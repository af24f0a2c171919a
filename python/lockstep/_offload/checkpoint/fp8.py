"""Block FP8: weights in 8-bit floats, with one scale for each block of rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lockstep._offload.checkpoint.stored import StoredTensor

_SCALES_SUFFIX = "_scale_inv"  # The scales of "up_proj.weight" are "up_proj.weight_scale_inv".
_DEFAULT_BLOCK = (128, 128)  # transformers assumes this block if the configuration names none.
_E8M0_BIAS = 127  # A power-of-two scale is stored as one byte, and is 2 ** (byte - 127).
_STRIPS = 4  # A float32 takes four times the bytes of an FP8 value.
_MAX_UNSPLIT_ELEMENTS = 2**18  # The float32 buffer of such a weight takes 1 MiB.


@dataclass(frozen=True)
class BlockScales:
    """The scales of one weight.

    Attributes:
        values: One float32 scale for each block.
        block: The rows and columns of a block.
        dtype: The dtype of the dequantized weight, which the model computes with.
    """

    values: torch.Tensor
    block: tuple[int, int]
    dtype: torch.dtype

    def of_expert(self, expert: int) -> "BlockScales":
        """Return the scales for one expert's slice of a stack."""
        return replace(self, values=self.values[expert : expert + 1])

    def dequantize(self, weight: torch.Tensor) -> torch.Tensor:
        """Multiply each block of a weight by its scale.

        The product is taken in float32, as in transformers. A large weight is taken in a few strips
        of whole blocks, so that the float32 buffer is only about as large as the weight is in FP8.
        """
        height, width = self.block
        *stack, down, across = self.values.shape
        if weight.numel() > _MAX_UNSPLIT_ELEMENTS:
            down = -(-down // _STRIPS)
        # The buffer consists of whole blocks, even if the weight's last blocks are short.
        blocks = self.values.new_empty((*stack, down, height, across, width))
        buffer = blocks.view(*stack, down * height, across * width)
        result = torch.empty_like(weight, dtype=self.dtype)
        strips = (each.split(down * height, -2) for each in (weight, result))
        factors = self.values.view(*stack, -1, 1, across, 1).split(down, -4)
        for strip, into, factor in zip(*strips, factors, strict=True):
            values = _corner(buffer, strip.shape).copy_(strip)
            _corner(blocks, (*factor.shape[:-3], height, across, width)).mul_(factor)
            into.copy_(values)
        return result


def _corner(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return the part of a tensor that has a shape and starts at its first element."""
    return tensor if tensor.shape == shape else tensor.as_strided(shape, tensor.stride())


def block_size(config: Any) -> tuple[int, int] | None:
    """Return a block's rows and columns, or None if a transformers config has no block FP8."""
    scheme = getattr(config, "quantization_config", None)
    if not isinstance(scheme, dict) or scheme.get("quant_method") != "fp8":
        return None
    block = scheme.get("weight_block_size", _DEFAULT_BLOCK)
    return (block[0], block[1]) if block else None


def pop_scales(checkpoint: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Remove the scales from a checkpoint, and return them under the names of their weights.

    Under those names, transformers renames and fuses the scales exactly as it does the weights.
    """
    names = [name for name in checkpoint if name + _SCALES_SUFFIX in checkpoint]
    return {name: checkpoint.pop(name + _SCALES_SUFFIX) for name in names}


def is_block_fp8(
    weight: StoredTensor, scales: StoredTensor, block: tuple[int, int], rearranged: bool
) -> bool:
    """Report whether a weight is in FP8, and has exactly one scale for each block.

    Args:
        rearranged: Whether the weight was fused or split from the checkpoint's tensors. Such a
            weight must consist of full blocks, or its scales would no longer line up.
    """
    if len(weight.shape) < 2 or weight.dtypes != {torch.float8_e4m3fn}:
        return False
    sides = list(zip(weight.shape[-2:], block, strict=True))
    if rearranged and any(side % size for side, size in sides):
        return False
    grid = (*weight.shape[:-2], *(-(-side // size) for side, size in sides))
    are_floats = all(dtype.is_floating_point for dtype in scales.dtypes)
    return scales.shape == grid and (are_floats or _are_exponents(scales))


def read_scales(scales: StoredTensor) -> torch.Tensor:
    """Read scales as float32, whether they are stored as floats or as exponents of two."""
    values = scales.read(torch.float32)
    return (values - _E8M0_BIAS).exp2() if _are_exponents(scales) else values


def _are_exponents(scales: StoredTensor) -> bool:
    """Some checkpoints store power-of-two scales as plain bytes, and not as ``float8_e8m0fnu``."""
    return scales.dtypes == {torch.uint8}

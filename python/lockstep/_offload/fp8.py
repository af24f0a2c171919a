"""Weights in 8-bit floats, with a scale for each block of rows and columns."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from lockstep._offload.stored import Stored

_SUFFIX = "_scale_inv"


@dataclass(frozen=True)
class Scales:
    """``values`` has a number for each block. ``dtype`` is the model's."""

    values: torch.Tensor
    block: tuple[int, int]
    dtype: torch.dtype

    def of_expert(self, expert: int) -> "Scales":
        return replace(self, values=self.values[expert : expert + 1])

    def apply(self, weight: torch.Tensor) -> torch.Tensor:
        """Multiply in float32 as transformers does, but by strips, to need little memory."""
        height, width = self.block
        result = torch.empty_like(weight, dtype=self.dtype)
        strips = zip(weight.split(height, -2), result.split(height, -2), strict=True)
        for (strip, into), scales in zip(strips, self.values.split(1, -2), strict=True):
            spread = scales.repeat_interleave(width, -1)[..., : weight.shape[-1]]
            into.copy_(strip.float().mul_(spread))
        return result


def block_of(config: Any) -> tuple[int, int] | None:
    """Return the block of a transformers configuration that has block FP8."""
    scheme = getattr(config, "quantization_config", None)
    if not isinstance(scheme, dict) or scheme.get("quant_method") != "fp8":
        return None
    block = scheme.get("weight_block_size", (128, 128))
    return block and (block[0], block[1])


def take_scales(checkpoint: dict[str, Stored]) -> dict[str, Stored]:
    """Remove the scales, and return them under their weights' names, to be fused alike."""
    names = [name for name in checkpoint if name + _SUFFIX in checkpoint]
    return {name: checkpoint.pop(name + _SUFFIX) for name in names}


def fits(weight: Stored, scales: Stored, block: tuple[int, int], own: bool) -> bool:
    """Whether the scales cover a weight. One that is not the file's ``own`` needs full blocks."""
    if len(weight.shape) < 2 or any(run.dtype != torch.float8_e4m3fn for run in weight.runs):
        return False
    sides = list(zip(weight.shape[-2:], block, strict=True))
    grid = (*weight.shape[:-2], *(-(-side // step) for side, step in sides))
    whole = own or all(side % step == 0 for side, step in sides)
    return whole and scales.shape == grid and all(r.dtype.is_floating_point for r in scales.runs)

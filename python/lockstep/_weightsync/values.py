"""Refuses weights that would leave a receiver computing NaN."""

import math
from collections.abc import Mapping

import torch

from lockstep._weightsync.layout import CASTABLE
from lockstep._weightsync.pieces import Pieces


@torch.no_grad()
def check_values(source: Pieces, narrowest: Mapping[str, torch.dtype]) -> None:
    """Raise if a weight has NaN, or a finite value that its receivers' dtype cannot hold.

    An infinity that the sender has too is left alone, since masks and observers keep those.
    """
    floats = {name: dtype for name, dtype in narrowest.items() if dtype.is_floating_point}
    # All are started before any is looked at, so that a GPU is waited for once.
    peaks = {
        name: [_peak(block) for piece in source.weights[name].pieces for block in piece.blocks()]
        for name in floats
    }
    for name, dtype in floats.items():
        if not all(float(peak) <= torch.finfo(dtype).max for peak in peaks[name]):
            for piece in source.weights[name].pieces:
                for block in piece.blocks():
                    _look_closely(name, block, dtype)


def _peak(values: torch.Tensor) -> torch.Tensor:
    """Return the largest magnitude, or NaN."""
    if values.dtype not in CASTABLE:
        return torch.where(values.isnan().any(), math.nan, 0)
    low, high = values.aminmax()
    return torch.maximum(-low, high)


def _look_closely(name: str, values: torch.Tensor, dtype: torch.dtype) -> None:
    if values.isnan().any():
        raise RuntimeError(
            f"{name} has NaN, so nothing was sent\n"
            "hint: training has diverged, or the weight was never initialized"
        )
    if (overflows := values.to(dtype).isinf() & values.isfinite()).any():
        raise RuntimeError(
            f"{name} has the value {float(values[overflows][0]):g}, which overflows the "
            f"receivers' {dtype}, so nothing was sent\nhint: give the receivers a wider dtype"
        )

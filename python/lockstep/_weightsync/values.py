"""Refuses weights that would leave a receiver computing NaN."""

import math
from collections.abc import Mapping

import torch

from lockstep._weightsync.layout import CASTABLE
from lockstep._weightsync.views import LocalWeights


@torch.no_grad()
def check_values(source: LocalWeights, narrowest: Mapping[str, torch.dtype]) -> None:
    """Raise if a weight has NaN, or a finite value that its receivers' dtype cannot hold.

    An infinity in the sender's own weights is allowed, because masks and quantization observers
    hold infinities on purpose.
    """
    floats = {name: dtype for name, dtype in narrowest.items() if dtype.is_floating_point}
    # Start all reductions before reading any result, so that the host waits for a GPU only once.
    peaks = {
        name: [
            _largest_magnitude(block)
            for view in source.weights[name].views
            for block in view.blocks()
        ]
        for name in floats
    }
    for name, dtype in floats.items():
        if not all(float(peak) <= torch.finfo(dtype).max for peak in peaks[name]):
            for view in source.weights[name].views:
                for block in view.blocks():
                    _refuse_bad_values(name, block, dtype)


def _largest_magnitude(values: torch.Tensor) -> torch.Tensor:
    """Return NaN if any value is NaN. A dtype that is never cast cannot overflow, and gives 0."""
    if values.dtype not in CASTABLE:
        return torch.where(values.isnan().any(), math.nan, 0)
    low, high = values.aminmax()
    return torch.maximum(-low, high)


def _refuse_bad_values(name: str, values: torch.Tensor, dtype: torch.dtype) -> None:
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

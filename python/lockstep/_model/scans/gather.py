"""Picks rows of a tensor by indices that are planned once for a batch."""

import numpy as np
import torch
from torch import Tensor

from lockstep._model.segments import Indices

# The index that stands for a row of zeros.
ZEROS = -1


def on_device(values: Indices, device: torch.device) -> Tensor:
    """Copy an array to a device, without waiting for the device's queued work."""
    return torch.from_numpy(values).to(device, non_blocking=True)


class Gather:
    """Picks rows of a tensor, and makes no copy if those are its first rows in their order.

    Args:
        indices: The index of each row to pick, or ``ZEROS``.
        device: The device of the tensors.
    """

    def __init__(self, indices: Indices, device: torch.device) -> None:
        self._count = len(indices)
        self._indices = self._zeros = None
        if not np.array_equal(indices, np.arange(self._count)):
            self._indices = on_device(indices.clip(min=0), device)
        if len(zeros := np.flatnonzero(indices == ZEROS)):
            self._zeros = on_device(zeros, device)

    @classmethod
    def moving(
        cls, sources: Indices, targets: Indices, count: int, device: torch.device
    ) -> "Gather":
        """Return the gather that moves some rows to their targets among ``count`` rows of zeros."""
        indices = np.full(count, ZEROS)
        indices[targets] = sources
        return cls(indices, device)

    def __call__(self, rows: Tensor) -> Tensor:
        if self._indices is None:
            return rows if len(rows) == self._count else rows[: self._count]
        picked = rows.index_select(0, self._indices)
        return picked if self._zeros is None else picked.index_fill_(0, self._zeros, 0)


def joined(tensors: list[Tensor]) -> Tensor:
    """Concatenate tensors, and make no copy of a single one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

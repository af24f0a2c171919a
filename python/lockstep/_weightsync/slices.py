"""The public description of a tensor that holds a part of a weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Slice:
    """A tensor that holds a rectangular part of a weight, with its place in the whole weight.

    Args:
        tensor: The part. It may be any view of the model's memory, such as a transposed view. It
            must not be a copy, because a sync reads and writes this very tensor.
        shape: The shape of the whole weight.
        start: The index, in the whole weight, of the tensor's first element.

    Raises:
        ValueError: If the tensor does not fit in ``shape`` at ``start``.
    """

    tensor: torch.Tensor
    shape: Sequence[int]
    start: Sequence[int]

    def __post_init__(self) -> None:
        size = tuple(self.tensor.shape)
        if not len(size) == len(self.shape) == len(self.start) or not all(
            0 <= low <= whole - n
            for low, n, whole in zip(self.start, size, self.shape, strict=True)
        ):
            raise ValueError(
                f"a slice of size {size} that starts at {tuple(self.start)} "
                f"does not fit in the shape {tuple(self.shape)}"
            )

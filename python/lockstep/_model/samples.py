"""What attention needs to know of a packed batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

Kept = TypeVar("Kept")

# A batch may be scored under inference mode and trained on later. The tensors that it keeps from
# one call to the next are made outside that mode, since autograd could not save them otherwise.
for_any_mode = torch.inference_mode(False)

_ALIGNMENT = 16  # of the rows of a mask, in elements, which CUDA's efficient attention needs


class Samples:
    """Where the samples of a packed batch lie. All layers of a forward pass share one."""

    def __init__(self, bounds: Tensor, longest: int) -> None:
        self.bounds, self.longest = bounds, longest
        self._kept: dict[tuple[object, ...], Any] = {}

    @classmethod
    def of(cls, lengths: list[int]) -> "Samples":
        return cls(torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32), max(lengths))

    @cached_property
    def lengths(self) -> list[int]:
        return self.bounds.diff().tolist()  # which waits for a GPU, and so is done once

    def kept(self, name: tuple[object, ...], make: Callable[[], Kept]) -> Kept:
        """Return something that is made once, for all layers and all calls with this batch."""
        if name not in self._kept:
            self._kept[name] = for_any_mode(make)()
        found: Kept = self._kept[name]
        return found

    def bounds_on(self, device: torch.device, role: str) -> Tensor:
        """Return the bounds on a device, where they are copied once for all layers.

        The queries and the keys each get a tensor of their own. Given one tensor for both,
        PyTorch prefers cuDNN to flash attention on Hopper GPUs. cuDNN builds a plan for nearly
        every batch, and its backward pass allocates memory as if the samples were padded.
        """
        return self.kept((device, role), lambda: self.bounds.to(device, torch.int32, copy=True))

    def mask(self, queries: int, reach: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the additive mask of a sample's last queries, which each see ``reach`` keys.

        Any other run of as many queries, or fewer, has a lower right corner of it. So the backward
        pass holds one mask, and not one for each block of each layer.
        """

        def make() -> Tensor:
            keys = min(reach + queries - 1, max(self.longest, queries))
            seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
            seen = seen.tril(keys - queries).triu(keys - queries - reach + 1)
            hidden = torch.full(seen.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
            return hidden.masked_fill_(seen, 0)[None, None]

        return self.kept((queries, reach, dtype, device), make)

    def aligned(self, corner: Tensor, reach: int) -> Tensor:
        """Return a corner of ``mask`` in memory of its own, with each row at an aligned address."""

        def make() -> Tensor:
            keys = corner.shape[-1]
            memory = corner.new_empty(*corner.shape[:-1], keys + -keys % _ALIGNMENT)
            return memory[..., :keys].copy_(corner)

        return self.kept((corner.shape, reach, corner.dtype, corner.device), make)


@dataclass(frozen=True)
class Window:
    """Describes a layer that sees only the last ``size`` tokens, or only its chunk of that size."""

    size: int
    chunked: bool

    def first_seen(self, position: int) -> int:
        return position - position % self.size if self.chunked else max(position - self.size + 1, 0)

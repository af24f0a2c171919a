"""What attention needs to know of a packed batch."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


class Samples:
    """Where the samples of a packed batch lie. All layers of a forward pass share one."""

    def __init__(self, bounds: Tensor, longest: int) -> None:
        self.bounds, self.longest = bounds, longest
        self._masks: dict[tuple[object, ...], Tensor] = {}

    @classmethod
    def of(cls, lengths: list[int]) -> "Samples":
        return cls(torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32), max(lengths))

    @cached_property
    def lengths(self) -> list[int]:
        return self.bounds.diff().tolist()  # which waits for a GPU, and so is done once

    def mask(self, queries: int, reach: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the additive mask of a sample's last queries, which each see ``reach`` keys.

        Any other run of as many queries, or fewer, has a lower right corner of it. So the backward
        pass holds one mask, and not one for each block of each layer.
        """
        name = queries, reach, dtype, device
        if name not in self._masks:
            keys = min(reach + queries - 1, max(self.longest, queries))
            seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
            seen = seen.tril(keys - queries).triu(keys - queries - reach + 1)
            hidden = torch.full(seen.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
            self._masks[name] = hidden.masked_fill_(seen, 0)[None, None]
        return self._masks[name]


@dataclass(frozen=True)
class Window:
    """Stands in for the mask of a layer that sees only the last ``size`` tokens, or its chunk."""

    size: int
    chunked: bool

    def first_seen(self, position: int) -> int:
        return position - position % self.size if self.chunked else max(position - self.size + 1, 0)

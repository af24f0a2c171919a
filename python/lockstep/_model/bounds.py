"""Where the samples of a packed row begin and end, and how far back a layer attends."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
# Ranges of a packed row, each as its first index and the index after its last, in ascending order.
Ranges = tuple[tuple[int, int], ...]

# A batch may be scored under inference mode and trained on later. Autograd cannot save a tensor
# that was made in that mode, so the functions that make a batch's lasting tensors have this
# decorator.
outside_inference_mode = torch.inference_mode(False)

# The keys that say where the samples of a packed batch begin and end.
PACKING_KEYS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

# CUDA's efficient attention needs each row of a mask to start at a multiple of this many elements.
_MASK_ALIGNMENT = 16


class SampleBounds:
    """The boundaries of the samples in a packed row. All layers of a forward pass share one.

    Attributes:
        offsets: The index of each sample's first token, followed by the length of the row. Flash
            attention calls these numbers ``cu_seqlens``.
        longest: The length of the longest sample.
    """

    def __init__(self, offsets: Tensor, longest: int) -> None:
        self.offsets, self.longest = offsets, longest
        self._cache: dict[tuple[object, ...], Any] = {}

    @classmethod
    def from_lengths(cls, lengths: list[int]) -> "SampleBounds":
        return cls(torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32), max(lengths))

    @cached_property
    def lengths(self) -> list[int]:
        """The length of each sample. It is cached because reading it may wait for a GPU."""
        return self.offsets.diff().tolist()

    def cached(self, key: tuple[object, ...], make: Callable[[], Value]) -> Value:
        """Return the result of ``make``, which runs once for all layers and calls of this batch."""
        if key not in self._cache:
            self._cache[key] = outside_inference_mode(make)()
        value: Value = self._cache[key]
        return value

    def offsets_on(self, device: torch.device) -> Tensor:
        """Return the offsets on a device. They are copied there once for all layers."""
        return self.cached((device,), lambda: self.offsets.to(device, torch.int32, copy=True))

    def mask(self, queries: int, reach: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the additive mask for the last queries of a sample, which each see ``reach`` keys.

        The mask for any other block of up to as many queries is a lower right corner of this mask.
        The backward pass therefore holds one mask, and not one for each block of each layer.
        """

        def make() -> Tensor:
            keys = min(reach + queries - 1, max(self.longest, queries))
            visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
            visible = visible.tril(keys - queries).triu(keys - queries - reach + 1)
            mask = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
            return mask.masked_fill_(visible, 0)[None, None]

        return self.cached((queries, reach, dtype, device), make)

    def aligned_copy(self, corner: Tensor, reach: int) -> Tensor:
        """Return a copy of a corner of ``mask`` in which each row starts at an aligned address."""
        kind = corner.shape, reach, corner.dtype, corner.device
        return self.cached(kind, lambda: _aligned(corner))

    def bidirectional_mask(
        self, queries: int, keys: int, first: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Return the additive mask for consecutive queries that all see the last of some keys.

        The first query sees the keys from the index ``first`` on, which may be negative. Each
        further query's window begins one key later.
        """
        first = max(first, 1 - queries)

        def make() -> Tensor:
            mask = torch.full((queries, keys), torch.finfo(dtype).min, dtype=dtype, device=device)
            return _aligned(mask.tril(first - 1)[None, None])

        return self.cached(("bidirectional", queries, keys, first, dtype, device), make)


def _aligned(mask: Tensor) -> Tensor:
    keys = mask.shape[-1]
    return mask.new_empty(*mask.shape[:-1], keys + -keys % _MASK_ALIGNMENT)[..., :keys].copy_(mask)


@dataclass(frozen=True)
class AttentionWindow:
    """The limit on which earlier tokens a layer attends to.

    Attributes:
        size: The most tokens that a query sees, itself included.
        chunked: Whether a sample is divided into chunks of that size, and a query sees only its own
            chunk. Otherwise the window slides with the query.
    """

    size: int
    chunked: bool

    def first_visible(self, position: int) -> int:
        """Return the position of the earliest token that the query at a position sees."""
        return position - position % self.size if self.chunked else max(position - self.size + 1, 0)

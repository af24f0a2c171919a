"""Says where a tensor's elements lie in a checkpoint, and reads them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch

from lockstep._offload.checkpoint.file import File

# A read that converts between dtypes goes through a buffer of this size, outside the budget.
_CONVERSION_BUFFER_BYTES = 2**20


class Extent(NamedTuple):
    """``length`` consecutive elements in a file, of which the first is at the byte ``start``."""

    file: File
    start: int
    length: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """The size of the extent in the file."""
        return self.length * self.dtype.itemsize

    def narrow(self, first: int, length: int) -> "Extent":
        """Return the ``length`` elements from the element ``first`` on."""
        return Extent(self.file, self.start + first * self.dtype.itemsize, length, self.dtype)

    def read_into(self, flat: torch.Tensor) -> None:
        """Read the elements into a one-dimensional tensor, converting them to its dtype."""
        if flat.dtype == self.dtype:
            self.file.read(self.start, flat.view(torch.uint8).numpy().data)
            return
        stride = _CONVERSION_BUFFER_BYTES // self.dtype.itemsize
        buffer = torch.empty(min(stride, self.length), dtype=self.dtype, device="cpu")
        for first in range(0, self.length, stride):
            length = min(stride, self.length - first)
            self.narrow(first, length).read_into(buffer[:length])
            flat[first : first + length] = buffer[:length]


class StoredTensor:
    """A tensor in a checkpoint, described by where its elements lie.

    ``torch.cat``, ``torch.stack``, ``torch.chunk`` and ``torch.split`` accept stored tensors, and
    only rearrange their extents. The code with which transformers fuses and splits the tensors of a
    checkpoint therefore runs on them without reading anything.

    Attributes:
        shape: The tensor's shape.
        extents: The ranges of files that hold the elements, in row-major order.
        fused: Whether this tensor, or the one that it is a part of, was joined from several
            extents. ``from_pretrained`` would put such a tensor in newly allocated memory.
    """

    def __init__(
        self, shape: Sequence[int], extents: Sequence[Extent], fused: bool = False
    ) -> None:
        self.shape = torch.Size(shape)
        self.extents = [extent for extent in extents if extent.length]
        self.fused = fused or len(self.extents) > 1
        # The index of each extent's first element, and then the number of elements.
        self._bounds = list(accumulate((extent.length for extent in self.extents), initial=0))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the first extent. The tensor must not be empty."""
        return self.extents[0].dtype

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes of all extents. A fused tensor may have more than one."""
        return {extent.dtype for extent in self.extents}

    @cached_property
    def nbytes(self) -> int:
        """The size of the tensor in the checkpoint."""
        return sum(extent.nbytes for extent in self.extents)

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        """Read the elements into a new tensor on the CPU."""
        tensor = torch.empty(self.shape, dtype=dtype, device="cpu")
        self.read_into(tensor)
        return tensor

    def read_into(self, tensor: torch.Tensor) -> None:
        """Read the elements into a contiguous tensor on the CPU, converting them to its dtype."""
        flat = tensor.view(-1)
        for first, extent in zip(self._bounds, self.extents, strict=False):
            extent.read_into(flat[first : first + extent.length])

    def rows(self, ascending: Sequence[int]) -> "StoredTensor":
        """Select rows by their indices. Adjacent rows share an extent, and so need one read."""
        spans: list[list[int]] = []
        for row in ascending:
            if spans and spans[-1][1] == row:
                spans[-1][1] += 1
            else:
                spans.append([row, row + 1])
        width = prod(self.shape[1:])
        extents: list[Extent] = []
        for low, high in spans:
            extents += self._extents_between(low * width, high * width)
        return StoredTensor((len(ascending), *self.shape[1:]), extents, self.fused)

    def span(self, low: int, high: int) -> "StoredTensor":
        """Return the equivalent of ``tensor.flatten()[low:high]``."""
        return StoredTensor((high - low,), list(self._extents_between(low, high)))

    def contiguous(self) -> "StoredTensor":
        """Return the tensor itself. transformers calls this after it has split a tensor."""
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        known: dict[Any, Callable[..., Any]] = {
            torch.cat: cls._cat,
            torch.stack: cls._stack,
            torch.chunk: cls._chunk,
            torch.split: cls._split,
        }
        return known[func](*args, **kwargs or {}) if func in known else NotImplemented

    @staticmethod
    def _cat(parts: Sequence["StoredTensor"], dim: int = 0) -> "StoredTensor":
        shape = torch.cat([torch.empty(part.shape, device="meta") for part in parts], dim).shape
        extents: list[Extent] = []
        for outer in range(prod(shape[:dim])):
            for part in parts:
                block = prod(part.shape[dim:])
                extents += part._extents_between(outer * block, (outer + 1) * block)
        return StoredTensor(shape, extents)

    @staticmethod
    def _stack(parts: Sequence["StoredTensor"], dim: int = 0) -> "StoredTensor":
        dim %= len(parts[0].shape) + 1
        unsqueezed = [StoredTensor((*p.shape[:dim], 1, *p.shape[dim:]), p.extents) for p in parts]
        return StoredTensor._cat(unsqueezed, dim)

    def _chunk(self, chunks: int, dim: int = 0) -> list["StoredTensor"]:
        return self._split(-(-self.shape[dim] // chunks), dim)

    def _split(self, sizes: int | list[int], dim: int = 0) -> list["StoredTensor"]:
        block = prod(self.shape[dim:])
        parts, first = [], 0
        for part in torch.empty(self.shape, device="meta").split(sizes, dim):
            length = prod(part.shape[dim:])
            extents: list[Extent] = []
            for low in range(first, self.shape.numel(), block):
                extents += self._extents_between(low, low + length)
            parts.append(StoredTensor(part.shape, extents))
            first += length
        return parts

    def _extents_between(self, low: int, high: int) -> Iterator[Extent]:
        """Yield the extents that hold the elements from ``low`` up to, but not with, ``high``."""
        index = bisect_right(self._bounds, low) - 1
        while low < high:
            stop = min(high, self._bounds[index + 1])
            yield self.extents[index].narrow(low - self._bounds[index], stop - low)
            low, index = stop, index + 1

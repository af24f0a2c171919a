"""Says where a tensor's elements lie in a checkpoint, and reads them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch

from lockstep._offload.file import File

_CONVERTED_AT_ONCE = 2**20  # bytes


class Run(NamedTuple):
    """Elements that follow each other in a file, from the byte ``start``."""

    file: File
    start: int
    length: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def cut(self, first: int, length: int) -> "Run":
        return Run(self.file, self.start + first * self.dtype.itemsize, length, self.dtype)

    def read(self, into: torch.Tensor) -> None:
        """Fill a flat tensor of any dtype."""
        if into.dtype == self.dtype:
            self.file.read(self.start, into.view(torch.uint8).numpy().data)
            return
        stride = _CONVERTED_AT_ONCE // self.dtype.itemsize
        staging = torch.empty(min(stride, self.length), dtype=self.dtype, device="cpu")
        for first in range(0, self.length, stride):
            length = min(stride, self.length - first)
            self.cut(first, length).read(staging[:length])
            into[first : first + length] = staging[:length]


class Stored:
    """A tensor whose elements, in row-major order, are those of ``runs``.

    ``torch.cat``, ``stack``, ``chunk`` and ``split`` work on it without reading anything. So
    transformers' own code can fuse and split a checkpoint's tensors into a model's weights.
    ``fused`` is for such a weight or a part of one, which transformers would have in new memory.
    """

    def __init__(self, shape: Sequence[int], runs: Sequence[Run], fused: bool = False) -> None:
        self.shape = torch.Size(shape)
        self.runs = [run for run in runs if run.length]
        self.fused = fused or len(self.runs) > 1
        self._firsts = list(accumulate((run.length for run in self.runs), initial=0))

    @property
    def dtype(self) -> torch.dtype:
        return self.runs[0].dtype

    @property
    def nbytes(self) -> int:
        return sum(run.nbytes for run in self.runs)

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        """Return the elements in a new tensor."""
        tensor = torch.empty(self.shape, dtype=dtype, device="cpu")
        self.read_into(tensor)
        return tensor

    def read_into(self, tensor: torch.Tensor) -> None:
        flat = tensor.view(-1)
        for first, run in zip(self._firsts, self.runs, strict=False):
            run.read(flat[first : first + run.length])

    def rows(self, numbers: Sequence[int]) -> "Stored":
        """Return the rows with these ascending numbers. Neighbours share a run."""
        stretches: list[list[int]] = []
        for number in numbers:
            if stretches and stretches[-1][1] == number:
                stretches[-1][1] += 1
            else:
                stretches.append([number, number + 1])
        width = prod(self.shape[1:])
        runs = [run for low, high in stretches for run in self._between(low * width, high * width)]
        return Stored((len(numbers), *self.shape[1:]), runs, self.fused)

    def stretch(self, low: int, high: int) -> "Stored":
        """Return the elements from ``low`` up to ``high``, flat."""
        return Stored((high - low,), list(self._between(low, high)))

    def contiguous(self) -> "Stored":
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
    def _cat(parts: Sequence["Stored"], dim: int = 0) -> "Stored":
        shape = torch.cat([torch.empty(part.shape, device="meta") for part in parts], dim).shape
        runs: list[Run] = []
        for outer in range(prod(shape[:dim])):
            for part in parts:
                block = prod(part.shape[dim:])
                runs += part._between(outer * block, (outer + 1) * block)
        return Stored(shape, runs)

    @staticmethod
    def _stack(parts: Sequence["Stored"], dim: int = 0) -> "Stored":
        dim %= len(parts[0].shape) + 1
        return Stored._cat(
            [Stored((*p.shape[:dim], 1, *p.shape[dim:]), p.runs) for p in parts], dim
        )

    def _chunk(self, chunks: int, dim: int = 0) -> list["Stored"]:
        return self._split(-(-self.shape[dim] // chunks), dim)

    def _split(self, sizes: int | list[int], dim: int = 0) -> list["Stored"]:
        block = prod(self.shape[dim:])
        parts, first = [], 0
        for part in torch.empty(self.shape, device="meta").split(sizes, dim):
            length = prod(part.shape[dim:])
            lows = range(first, self.shape.numel(), block)
            parts.append(
                Stored(part.shape, [r for low in lows for r in self._between(low, low + length)])
            )
            first += length
        return parts

    def _between(self, low: int, high: int) -> Iterator[Run]:
        """Yield the runs of the elements from ``low`` up to ``high``."""
        index = bisect_right(self._firsts, low) - 1
        while low < high:
            stop = min(high, self._firsts[index + 1])
            yield self.runs[index].cut(low - self._firsts[index], stop - low)
            low, index = stop, index + 1

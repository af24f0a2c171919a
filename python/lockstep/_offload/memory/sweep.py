"""Reads many experts of a stack straight from the page cache, without a slot for each."""

from collections.abc import Iterator, Sequence

import torch

from lockstep._offload.checkpoint.file import MappedPages
from lockstep._offload.weight import Weight

_LARGEST_FAULT_BYTES = 2**21  # A page fault may also map the pages around it, up to a huge page.


class Sweep:
    """One mapping of a whole stack, of which only one expert's pages are in use at a time.

    Args:
        stack: A stack that is one extent of a file.
        mapping: The pages that hold the stack. The caller must have a lease on their file.
        lead: How many bytes of the first page come before the stack.
    """

    def __init__(self, stack: Weight, mapping: MappedPages, lead: int) -> None:
        shape = stack.stored.shape
        flat = torch.frombuffer(mapping.buffer, dtype=stack.dtype, count=shape.numel(), offset=lead)
        self._slices = flat.view(shape).split(1)
        self._mapping, self._lead, self._stride = mapping, lead, stack.stored.nbytes // shape[0]

    def is_cached(self, expert: int) -> bool:
        """Report whether an expert seems to be in the page cache."""
        return self._mapping.seems_cached(self._start_of(expert), self._start_of(expert + 1))

    def read(self, experts: Sequence[int]) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield each expert with its slice, and then give back the slice's pages."""
        for expert in sorted(experts):
            yield expert, self._slices[expert]
            start, stop = self._start_of(expert), self._start_of(expert + 1)
            self._mapping.release(start - _LARGEST_FAULT_BYTES, stop + _LARGEST_FAULT_BYTES)

    def _start_of(self, expert: int) -> int:
        return self._lead + expert * self._stride

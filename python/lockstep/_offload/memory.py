"""The arena's bytes, in main memory or on a GPU, and how a weight gets into them."""

import mmap
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from lockstep._offload.file import PAGE, File
from lockstep._offload.stored import Run, Stored
from lockstep._offload.weight import Placement, Weight

_LARGE = 2**18  # bytes from which a weight is worth reading in whole pages
_RETRY_CACHE = 64  # loads of a weight between two attempts to have the page cache keep it

_LANES = 4  # threads that fill pinned buffers, since one copies more slowly than PCIe carries
_PIECE = 2**23  # bytes; PyTorch would round a pinned buffer up to a power of two


class Loaded(NamedTuple):
    tensor: torch.Tensor
    mapped_from: File | None = None


Fetch = Callable[[], Loaded]
"""Carries out a load. The reader thread calls these one at a time, in the order they were made."""


class MainMemory:
    """Reads weights from the checkpoint into main memory.

    A weight keeps the offset within a cache line that it has in its file, however it is loaded.
    A BLAS kernel may sum in another order at another offset, and ``from_pretrained`` keeps it too.
    """

    ALIGN = 64

    def __init__(self, size: int, device: torch.device) -> None:
        self._bytes = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            with suppress(OSError):  # huge pages let a direct read make fewer, larger requests
                self._bytes.madvise(mmap.MADV_HUGEPAGE)
        self._loads: Counter[Weight] = Counter()

    @classmethod
    def slot_size(cls, stored: Stored, dtype: torch.dtype) -> int:
        run = _verbatim(stored, dtype)
        if run is None:
            slack = 3 * PAGE if _in_large_runs(stored, dtype) else 0  # to read whole pages
            return _round_up(stored.shape.numel() * dtype.itemsize, cls.ALIGN) + slack
        if run.nbytes < _LARGE:
            return _round_up(run.start % cls.ALIGN + run.nbytes, cls.ALIGN)
        return _round_up(run.start % PAGE + run.nbytes, PAGE) + PAGE  # one to reach a boundary

    def fetch(self, placement: Placement) -> Fetch:
        weight, offset, transient = placement
        run = _verbatim(weight.stored, weight.dtype)
        if run is None:
            large = _in_large_runs(weight.stored, weight.dtype)
            return partial(self._read_runs if large else self._copy, weight, offset)
        if run.nbytes < _LARGE:
            return partial(self._copy, weight, offset + run.start % self.ALIGN)
        return partial(self._read_pages, weight, run, _round_up(offset, PAGE), transient)

    def _copy(self, weight: Weight, offset: int) -> Loaded:
        tensor = _tensor_in(self._bytes, offset, weight)
        weight.stored.read_into(tensor)
        return Loaded(tensor)

    def _read_pages(self, weight: Weight, run: Run, offset: int, transient: bool) -> Loaded:
        """Take the quickest of three ways: map cached pages, copy them, or go past the cache."""
        lead = run.start % PAGE
        start, size = run.start - lead, _round_up(lead + run.nbytes, PAGE)
        offer = self._offers(weight)
        mapping = run.file.map(start, size)
        if offer or (mapping is not None and mapping.cached()):
            if not transient or mapping is None:
                return self._copy(weight, offset + lead)
            self._bytes.madvise(mmap.MADV_DONTNEED, offset, size)  # the mapping takes their place
            if mapping.populate():
                return Loaded(_tensor_in(mapping.buffer, lead, weight), run.file)
        pages = memoryview(self._bytes)[offset : offset + size]
        run.file.read_direct(start, pages, lead + run.nbytes)
        return Loaded(_tensor_in(self._bytes, offset + lead, weight))

    def _read_runs(self, weight: Weight, offset: int) -> Loaded:
        """Read each run of a fused weight past the cache, and move it up to the one before."""
        first = weight.stored.runs[0]
        mapping = first.file.map(first.start - first.start % PAGE, first.nbytes)
        if self._offers(weight) or (mapping is not None and mapping.cached()):
            return self._copy(weight, offset)
        end = offset
        for run in weight.stored.runs:
            lead, at = run.start % PAGE, _round_up(end, PAGE)
            pages = memoryview(self._bytes)[at : at + _round_up(lead + run.nbytes, PAGE)]
            run.file.read_direct(run.start - lead, pages, lead + run.nbytes)
            self._bytes.move(end, at + lead, run.nbytes)
            end += run.nbytes
        return Loaded(_tensor_in(self._bytes, offset, weight))

    def _offers(self, weight: Weight) -> bool:
        """Count a load, and return whether it should go through the page cache.

        Direct reads never fill the cache. So a weight that comes a second time goes through it,
        and from then on is found there if the machine has memory to spare.
        """
        self._loads[weight] += 1
        return self._loads[weight] % _RETRY_CACHE == 2


class GpuMemory:
    """Copies weights on a side stream, piece by piece, through a few small pinned buffers.

    The host keeps nothing else. Its page cache holds one copy of the checkpoint for all ranks, and
    where that does not fit, the pieces come from the disk.
    """

    ALIGN = 512  # as PyTorch's allocator does, since cuBLAS chooses kernels by alignment

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self._bytes.record_stream(self._stream)
        self._lanes = ThreadPoolExecutor(_LANES, "lockstep-offload")
        self._buffers = [torch.empty(_PIECE, dtype=torch.uint8).pin_memory() for _ in range(_LANES)]

    @classmethod
    def slot_size(cls, stored: Stored, dtype: torch.dtype) -> int:
        return _round_up(stored.shape.numel() * dtype.itemsize, cls.ALIGN)

    def fetch(self, placement: Placement) -> Fetch:
        # Kernels that read the slot's last weight are queued by now, but may not have run.
        vacated = torch.cuda.current_stream(self._device).record_event()
        return partial(self._copy, placement.weight, placement.offset, vacated)

    def _copy(self, weight: Weight, offset: int, vacated: torch.cuda.Event) -> Loaded:
        count, stride = weight.stored.shape.numel(), _PIECE // weight.dtype.itemsize
        slot = self._bytes.untyped_storage()[offset : offset + weight.slot_size]
        flat = torch.empty(0, dtype=weight.dtype, device=self._device).set_(slot, 0, (count,), (1,))
        self._stream.wait_event(vacated)

        def carry(lane: int) -> None:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                for low in range(lane * stride, count, _LANES * stride):
                    high = min(low + stride, count)
                    piece = self._buffers[lane].view(weight.dtype)[: high - low]
                    weight.stored.stretch(low, high).read_into(piece)
                    flat[low:high].copy_(piece, non_blocking=True)
                    # Then the buffer is free, and a finished load is safe to read on any stream.
                    self._stream.record_event().synchronize()

        lanes = [
            self._lanes.submit(carry, lane) for lane in range(min(_LANES, -(-count // stride)))
        ]
        for lane in wait(lanes).done:  # all of them, so that none writes to the slot after an error
            lane.result()
        return Loaded(flat.view(weight.stored.shape))


Memory = MainMemory | GpuMemory


def choose_memory(name: torch.device | str | int) -> tuple[type[Memory], torch.device]:
    """Return the kind of memory that a device has, and the device in full."""
    try:
        device = torch.device(name)
    except RuntimeError:  # such as "auto"
        device = torch.device("meta")
    if device.type == "cpu":
        return MainMemory, torch.device("cpu")
    if device.type == "cuda" and torch.cuda.is_available():
        return GpuMemory, torch.empty(0, device=device).device  # which has an index
    raise ValueError(
        f"device is '{name}', which is not the CPU or an available CUDA device\n"
        "hint: leave device out to run on the CPU"
    )


def _verbatim(stored: Stored, dtype: torch.dtype) -> Run | None:
    """Return the run whose bytes can serve as they are, if there is one."""
    run = stored.runs[0]
    usable = len(stored.runs) == 1 and run.dtype == dtype and run.start % dtype.itemsize == 0
    return run if usable and not (stored.fused and run.start % MainMemory.ALIGN) else None


def _in_large_runs(stored: Stored, dtype: torch.dtype) -> bool:
    return all(run.dtype == dtype and run.nbytes >= _LARGE for run in stored.runs)


def _tensor_in(buffer: object, offset: int, weight: Weight) -> torch.Tensor:
    shape = weight.stored.shape
    flat = torch.frombuffer(buffer, dtype=weight.dtype, count=shape.numel(), offset=offset)
    return flat.view(shape)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit

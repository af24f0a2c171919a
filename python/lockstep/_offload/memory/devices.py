"""The bytes of the arena, in main memory or on a GPU, and how a weight is read into them."""

import mmap
import os
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from lockstep._offload.checkpoint.file import PAGE, File, Leases, MappedPages
from lockstep._offload.checkpoint.stored import Extent, StoredTensor
from lockstep._offload.memory.sweep import Sweep
from lockstep._offload.weight import SlotRequest, Weight, round_up

# An extent of at least this size is mapped or read directly, in whole pages. A smaller one is
# copied through the page cache. With 4 KiB pages, rounding then wastes at most 5% of a slot.
_LARGE_EXTENT_BYTES = 2**18
# A weight's second load goes through the page cache, and then one load in this many does.
_CACHE_RETRY_INTERVAL = 64
_MIN_CACHED_SHARE = 3 / 4  # A weight counts as cached if the page cache has more of its pages.

# Several threads fill pinned buffers, because one thread copies more slowly than PCIe transfers.
# Neither of these two numbers has been tuned on a GPU.
_COPY_THREADS = 4
_PINNED_BUFFER_BYTES = 2**23  # PyTorch rounds the size of a pinned buffer up to a power of two.


class Loaded(NamedTuple):
    """A loaded weight, and the file whose pages it points to if it was mapped and not copied."""

    tensor: torch.Tensor
    mapped_from: File | None = None


Fetch = Callable[[], Loaded]
"""Loads one weight. The reader thread calls these in the order in which they were prepared."""


class MainMemory:
    """An arena in main memory.

    However a weight is loaded, it keeps the offset within a cache line that it has in its file.
    ``from_pretrained`` keeps that offset too, and at another offset a BLAS kernel may sum in
    another order, which would change the last bit of a result.
    """

    ALIGN = 64  # The size of a cache line. Every slot starts at a multiple of it.

    def __init__(self, size: int, device: torch.device) -> None:
        self._bytes = anonymous_pages(size)
        self._load_counts: Counter[Weight] = Counter()
        self._cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()

    @classmethod
    def slot_size(cls, stored: StoredTensor, dtype: torch.dtype) -> int:
        """Return how many bytes of the arena a tensor needs if it is held in ``dtype``."""
        extent = _usable_extent(stored, dtype)
        if extent is None:
            # A direct read may need a page to reach a boundary, and a page at each end.
            slack = 3 * PAGE if _has_large_extents(stored, dtype) else 0
            return round_up(stored.shape.numel() * dtype.itemsize, cls.ALIGN) + slack
        if extent.nbytes < _LARGE_EXTENT_BYTES:
            return round_up(extent.start % cls.ALIGN + extent.nbytes, cls.ALIGN)
        # The extra page lets the read start at a page boundary, wherever the slot starts.
        return round_up(extent.start % PAGE + extent.nbytes, PAGE) + PAGE

    def prepare(self, placement: SlotRequest[Weight]) -> Fetch | Loaded:
        """Return the function that loads a weight into its slot, or the weight if it is mapped."""
        weight, offset, transient = placement.chunk, placement.offset, placement.transient
        extent = _usable_extent(weight.stored, weight.dtype)
        if extent is None:
            is_large = _has_large_extents(weight.stored, weight.dtype)
            return partial(self._load_fused if is_large else self._copy, weight, offset)
        if extent.nbytes < _LARGE_EXTENT_BYTES:
            return partial(self._copy, weight, offset + extent.start % self.ALIGN)
        offset = round_up(offset, PAGE)
        # If the operators use every core, the reader thread could only take a core from them. Their
        # own page faults then do its work, on all their threads and without a switch of threads.
        if transient and torch.get_num_threads() >= (self._cores or 1):
            mapping = extent.file.map(*_pages_of(extent))
            if mapping is not None and mapping.cached_share() == 1:
                return self._use_mapping(weight, mapping, offset)
        return partial(self._load_pages, weight, extent, offset, transient)

    def sweep(self, stack: Weight, leases: Leases) -> Sweep | None:
        """Map a whole stack, if it is one extent and its experts are large enough to be mapped."""
        extent = _usable_extent(stack.stored, stack.dtype)
        if extent is None or extent.nbytes < _LARGE_EXTENT_BYTES * stack.stored.shape[0]:
            return None
        mapping = extent.file.map(*_pages_of(extent))
        if mapping is None or not leases.acquire(extent.file):
            return None
        return Sweep(stack, mapping, extent.start % PAGE)

    def release(self, start: int, stop: int) -> None:
        """Give back the whole pages of a range of the arena, to make room for mapped pages."""
        start, stop = round_up(start, PAGE), stop // PAGE * PAGE
        self._bytes.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def _copy(self, weight: Weight, offset: int) -> Loaded:
        """Copy a weight into the arena through the page cache."""
        tensor = _tensor_in(self._bytes, offset, weight)
        if weight.stored.dtypes != {weight.dtype}:
            weight.stored.read_into(tensor)
            return Loaded(tensor)
        # This needs no operator of PyTorch, each of which would hand the GIL back and forth.
        for extent in weight.stored.extents:
            extent.file.read(extent.start, memoryview(self._bytes)[offset : offset + extent.nbytes])
            offset += extent.nbytes
        return Loaded(tensor)

    def _load_pages(self, weight: Weight, extent: Extent, offset: int, transient: bool) -> Loaded:
        """Load a weight that is one large extent, in the quickest of three ways.

        A weight in the page cache is mapped if it is transient, and is copied if it will stay. Any
        other weight is read directly from the disk.
        """
        lead, (start, size) = extent.start % PAGE, _pages_of(extent)
        tries_cache = self._count_load(weight)
        mapping = extent.file.map(start, size)
        if tries_cache or _is_cached(mapping):
            if not transient or mapping is None:
                return self._copy(weight, offset + lead)
            loaded = self._use_mapping(weight, mapping, offset)
            if mapping.populate():
                return loaded
        pages = memoryview(self._bytes)[offset : offset + size]
        extent.file.read_direct(start, pages, lead + extent.nbytes)
        return Loaded(_tensor_in(self._bytes, offset + lead, weight))

    def _use_mapping(self, weight: Weight, mapping: MappedPages, offset: int) -> Loaded:
        """Return a weight in its mapped pages, and give back its slot's pages to make room."""
        extent = weight.stored.extents[0]
        self.release(offset, offset + len(mapping.buffer))
        return Loaded(_tensor_in(mapping.buffer, extent.start % PAGE, weight), extent.file)

    def _load_fused(self, weight: Weight, offset: int) -> Loaded:
        """Load a weight that is joined from large extents.

        Unless the weight is in the page cache, each extent is read directly to a page boundary, and
        is then moved down so that it follows the extent before it.
        """
        first = weight.stored.extents[0]
        mapping = first.file.map(first.start - first.start % PAGE, first.nbytes)
        if self._count_load(weight) or _is_cached(mapping):
            return self._copy(weight, offset)
        end = offset
        for extent in weight.stored.extents:
            lead, at = extent.start % PAGE, round_up(end, PAGE)
            pages = memoryview(self._bytes)[at : at + round_up(lead + extent.nbytes, PAGE)]
            extent.file.read_direct(extent.start - lead, pages, lead + extent.nbytes)
            self._bytes.move(end, at + lead, extent.nbytes)
            end += extent.nbytes
        return Loaded(_tensor_in(self._bytes, offset, weight))

    def _count_load(self, weight: Weight) -> bool:
        """Count a load of a weight, and return whether this load should use the page cache.

        Direct reads never fill the page cache. A weight that is loaded for the second time
        therefore goes through the cache, and stays there if the machine has memory to spare.
        """
        self._load_counts[weight] += 1
        return self._load_counts[weight] % _CACHE_RETRY_INTERVAL == 2


class GpuMemory:
    """An arena on a GPU. Weights are copied on a side stream, through a few small pinned buffers.

    The process keeps no other copy of a weight on the host. The page cache holds one copy of the
    checkpoint for all ranks of a node, and what does not fit there is read from the disk.
    """

    ALIGN = 512  # PyTorch's allocator aligns to this too, and cuBLAS chooses kernels by alignment.

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self._bytes.record_stream(self._stream)
        self._threads = ThreadPoolExecutor(_COPY_THREADS, "lockstep-offload")
        self._buffers = [
            torch.empty(_PINNED_BUFFER_BYTES, dtype=torch.uint8).pin_memory()
            for _ in range(_COPY_THREADS)
        ]

    @classmethod
    def slot_size(cls, stored: StoredTensor, dtype: torch.dtype) -> int:
        """Return how many bytes of the arena a tensor needs if it is held in ``dtype``."""
        return round_up(stored.shape.numel() * dtype.itemsize, cls.ALIGN)

    def prepare(self, placement: SlotRequest[Weight]) -> Fetch:
        """Return the function that loads a weight into its slot."""
        # The kernels that read the slot's previous weight are queued by now, but may not have run.
        slot_is_free = torch.cuda.current_stream(self._device).record_event()
        return partial(self._copy, placement.chunk, placement.offset, slot_is_free)

    def _copy(self, weight: Weight, offset: int, slot_is_free: torch.cuda.Event) -> Loaded:
        count, stride = weight.stored.shape.numel(), _PINNED_BUFFER_BYTES // weight.dtype.itemsize
        slot = self._bytes.untyped_storage()[offset : offset + weight.slot_size]
        flat = torch.empty(0, dtype=weight.dtype, device=self._device).set_(slot, 0, (count,), (1,))
        self._stream.wait_event(slot_is_free)

        def copy_share(thread: int) -> None:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                for low in range(thread * stride, count, _COPY_THREADS * stride):
                    high = min(low + stride, count)
                    buffer = self._buffers[thread].view(weight.dtype)[: high - low]
                    weight.stored.span(low, high).read_into(buffer)
                    flat[low:high].copy_(buffer, non_blocking=True)
                    # After this wait the buffer can be reused, and any stream can read the copy.
                    self._stream.record_event().synchronize()

        threads = range(min(_COPY_THREADS, -(-count // stride)))
        shares = [self._threads.submit(copy_share, thread) for thread in threads]
        # Wait for all threads before raising an error, so that none writes to the slot afterwards.
        for share in wait(shares).done:
            share.result()
        return Loaded(flat.view(weight.stored.shape))


Memory = MainMemory | GpuMemory


def anonymous_pages(size: int) -> mmap.mmap:
    """Return memory that starts at a page boundary, as direct I/O requires."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):  # With huge pages, direct I/O makes fewer, larger requests.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def choose_memory(name: torch.device | str | int) -> tuple[type[Memory], torch.device]:
    """Return the kind of arena for a device, and the device with its index if it is a GPU."""
    try:
        kind = torch.device(name).type
    except RuntimeError:  # The name is no device's, as with "auto".
        kind = None
    if kind == "cpu":
        return MainMemory, torch.device("cpu")
    if kind == "cuda" and torch.cuda.is_available():
        return GpuMemory, torch.empty(0, device=torch.device(name)).device
    raise ValueError(
        f"device is '{name}', which is not the CPU or an available CUDA device\n"
        "hint: leave device out to run on the CPU"
    )


def _usable_extent(stored: StoredTensor, dtype: torch.dtype) -> Extent | None:
    """Return a tensor's only extent, if kernels can use its bytes exactly as the file has them."""
    extent = stored.extents[0]
    if len(stored.extents) > 1 or extent.dtype != dtype or extent.start % dtype.itemsize:
        return None
    # from_pretrained would have a fused tensor in new memory, which starts at a cache line.
    return None if stored.fused and extent.start % MainMemory.ALIGN else extent


def _has_large_extents(stored: StoredTensor, dtype: torch.dtype) -> bool:
    """Report whether every extent is large, and needs no conversion."""
    return all(e.dtype == dtype and e.nbytes >= _LARGE_EXTENT_BYTES for e in stored.extents)


def _pages_of(extent: Extent) -> tuple[int, int]:
    """Return the start and the size of the whole pages of a file that hold an extent."""
    lead = extent.start % PAGE
    return extent.start - lead, round_up(lead + extent.nbytes, PAGE)


def _is_cached(mapping: MappedPages | None) -> bool:
    return mapping is not None and mapping.cached_share() > _MIN_CACHED_SHARE


def _tensor_in(buffer: object, offset: int, weight: Weight) -> torch.Tensor:
    shape = weight.stored.shape
    flat = torch.frombuffer(buffer, dtype=weight.dtype, count=shape.numel(), offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)

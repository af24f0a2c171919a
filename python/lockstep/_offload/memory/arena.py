"""Keeps track of which chunk is in which slot."""

import time
from bisect import bisect_left
from typing import Any, Generic, NamedTuple, Protocol

import torch

from lockstep._offload.checkpoint.file import Leases
from lockstep._offload.memory.devices import Fetch, Loaded
from lockstep._offload.memory.reader import Load, LoadThread
from lockstep._offload.weight import AnyChunk, OffloadStats, SlotRequest, size_of


class Loader(Protocol[AnyChunk]):
    """The bytes of an arena, and the way in which chunks are read into them."""

    def prepare(self, placement: SlotRequest[AnyChunk]) -> Fetch | Loaded:
        """Return the function that loads a chunk into its slot, or the chunk if none is needed."""


class _Slot(NamedTuple):
    start: int
    stop: int
    chunk: Any


class _Held(NamedTuple):
    start: int
    load: Load


class Arena(Generic[AnyChunk]):
    """Loads chunks at the offsets that it is given, and evicts whatever was there.

    Ctrl-C may come between any two lines. A chunk is therefore removed from ``_held`` before its
    slot is freed, and is added to ``_held`` only after its slot is taken. At worst, an interrupt
    leaves a slot taken by a chunk that does not count as held, and the chunk is loaded again.
    """

    def __init__(self, memory: Loader[AnyChunk], size: int, stats: OffloadStats) -> None:
        self.size = size
        self._memory = memory
        self._stats = stats
        self._reader = LoadThread()
        self._slots: list[_Slot] = []  # The slots are sorted by offset, and do not overlap.
        self._held: dict[AnyChunk, _Held] = {}

    def holds(self, chunk: AnyChunk) -> bool:
        """Report whether a chunk has a slot. Its load may still be under way."""
        return chunk in self._held

    def place(self, placement: SlotRequest[AnyChunk]) -> None:
        """Start to load a chunk into a slot, unless the chunk is in that slot already."""
        chunk, start = placement.chunk, placement.offset
        if held := self._held.get(chunk):
            if held.start == start:
                return
            self._evict(held.start, held.start + chunk.slot_size)
        stop = start + chunk.slot_size
        self._slots.insert(self._evict(start, stop), _Slot(start, stop, chunk))
        self._held[chunk] = _Held(start, self._reader.submit(self._memory.prepare(placement)))
        self._stats.bytes_read += chunk.bytes_to_load

    def place_on_demand(self, step: tuple[AnyChunk, ...], end: int) -> None:
        """Start to load the chunks of a step that no plan includes.

        Weights go into free space while there is some. After that, each step replaces the one
        before it, just below ``end``. The chunks that came first thus stay in memory, which suits
        a loop far better than evicting the oldest chunk would.

        Args:
            end: The offset below which the chunks should stay. A larger step goes beyond it.
        """
        for chunk in step:
            if self.holds(chunk):
                continue
            if (start := self._first_gap(chunk.slot_size, end)) is not None:
                self.place(SlotRequest(chunk, start, transient=False))
        if not all(map(self.holds, step)):
            start = max(end, size_of(step))
            for chunk in step:
                start -= chunk.slot_size
                self.place(SlotRequest(chunk, start, transient=True))

    def clear(self, start: int, stop: int) -> None:
        """Evict every chunk that overlaps a range."""
        self._evict(start, stop)

    def get(self, chunk: AnyChunk, leases: Leases) -> torch.Tensor:
        """Wait until a held chunk is loaded, and return it.

        The tensor is valid only until the next placement, and only while ``leases`` is open.
        """
        start, load = self._held[chunk]
        if (loaded := load.outcome) is None:
            began = time.perf_counter()
            loaded = self._reader.wait(load)
            self._stats.seconds_stalled += time.perf_counter() - began
        if isinstance(loaded, Exception):
            del self._held[chunk]
            raise loaded
        if loaded.mapped_from is None or leases.acquire(loaded.mapped_from):
            return loaded.tensor
        # Somebody has the file open for writing, so its mapping is not safe to read. Copy instead.
        del loaded
        self._evict(start, start + chunk.slot_size)
        self.place(SlotRequest(chunk, start, transient=False))
        return self.get(chunk, leases)

    def _evict(self, start: int, stop: int) -> int:
        """Evict every chunk that overlaps a range. Return the range's index in ``_slots``."""
        low, high = bisect_left(self._slots, (start,)), bisect_left(self._slots, (stop,))
        if low and self._slots[low - 1].stop > start:
            low -= 1
        for slot in self._slots[low:high]:
            if slot.chunk in self._held and self._held[slot.chunk].start == slot.start:
                self._drop(slot.chunk)
        del self._slots[low:high]
        return low

    def _drop(self, chunk: AnyChunk) -> None:
        """Stop holding a chunk whose slot is about to be reused."""
        self._reader.discard(self._held.pop(chunk).load)

    def _first_gap(self, size: int, end: int) -> int | None:
        """Return the lowest offset at which ``size`` bytes are free below ``end``, if any."""
        start = 0
        for slot in self._slots:
            if slot.start - start >= size:
                break
            start = slot.stop
        return start if start + size <= end else None

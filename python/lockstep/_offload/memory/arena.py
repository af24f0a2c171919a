"""Keeps track of which weight is in which slot."""

import time
from bisect import bisect_left
from typing import NamedTuple

import torch

from lockstep._offload.checkpoint.file import Leases
from lockstep._offload.memory.devices import Memory
from lockstep._offload.memory.reader import Load, LoadThread
from lockstep._offload.weight import OffloadStats, SlotRequest, Step, Weight, size_of


class _Slot(NamedTuple):
    start: int
    stop: int
    weight: Weight


class _Held(NamedTuple):
    start: int
    load: Load


class Arena:
    """Loads weights at the offsets that it is given, and evicts whatever was there.

    Ctrl-C may come between any two lines. A weight is therefore removed from ``_held`` before its
    slot is freed, and is added to ``_held`` only after its slot is taken. At worst, an interrupt
    leaves a slot taken by a weight that does not count as held, and the weight is loaded again.
    """

    def __init__(self, memory: Memory, size: int, stats: OffloadStats) -> None:
        self.size = size
        self._memory = memory
        self._stats = stats
        self._reader = LoadThread()
        self._slots: list[_Slot] = []  # The slots are sorted by offset, and do not overlap.
        self._held: dict[Weight, _Held] = {}

    def holds(self, weight: Weight) -> bool:
        """Report whether a weight has a slot. Its load may still be under way."""
        return weight in self._held

    def place(self, placement: SlotRequest) -> None:
        """Start to load a weight into a slot, unless the weight is in that slot already."""
        weight, start, _ = placement
        if held := self._held.get(weight):
            if held.start == start:
                return
            self._evict(held.start, held.start + weight.slot_size)
        stop = start + weight.slot_size
        self._slots.insert(self._evict(start, stop), _Slot(start, stop, weight))
        self._held[weight] = _Held(start, self._reader.submit(self._memory.prepare(placement)))
        self._stats.bytes_read += weight.stored.nbytes

    def place_on_demand(self, step: Step, end: int) -> None:
        """Start to load the weights of a step that no plan includes.

        Weights go into free space while there is some. After that, each step replaces the one
        before it, just below ``end``. The weights that came first thus stay in memory, which suits
        a loop far better than evicting the oldest weight would.

        Args:
            end: The offset below which the weights should stay. A larger step goes beyond it.
        """
        for weight in step:
            if self.holds(weight):
                continue
            if (start := self._first_gap(weight.slot_size, end)) is not None:
                self.place(SlotRequest(weight, start, transient=False))
        if not all(map(self.holds, step)):
            start = max(end, size_of(step))
            for weight in step:
                start -= weight.slot_size
                self.place(SlotRequest(weight, start, transient=True))

    def get(self, weight: Weight, leases: Leases) -> torch.Tensor:
        """Wait until a held weight is loaded, and return it.

        The tensor is valid only until the next placement, and only while ``leases`` is open.
        """
        start, load = self._held[weight]
        if (loaded := load.outcome) is None:
            began = time.perf_counter()
            loaded = self._reader.wait(load)
            self._stats.seconds_stalled += time.perf_counter() - began
        if isinstance(loaded, Exception):
            del self._held[weight]
            raise loaded
        if loaded.mapped_from is None or leases.acquire(loaded.mapped_from):
            return loaded.tensor
        # Somebody has the file open for writing, so its mapping is not safe to read. Copy instead.
        del loaded
        self._evict(start, start + weight.slot_size)
        self.place(SlotRequest(weight, start, transient=False))
        return self.get(weight, leases)

    def _evict(self, start: int, stop: int) -> int:
        """Evict every weight that overlaps a range. Return the range's index in ``_slots``."""
        low, high = bisect_left(self._slots, (start,)), bisect_left(self._slots, (stop,))
        if low and self._slots[low - 1].stop > start:
            low -= 1
        for slot in self._slots[low:high]:
            if slot.weight in self._held and self._held[slot.weight].start == slot.start:
                self._reader.discard(self._held.pop(slot.weight).load)
        del self._slots[low:high]
        return low

    def _first_gap(self, size: int, end: int) -> int | None:
        """Return the lowest offset at which ``size`` bytes are free below ``end``, if any."""
        start = 0
        for slot in self._slots:
            if slot.start - start >= size:
                break
            start = slot.stop
        return start if start + size <= end else None

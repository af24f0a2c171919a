"""Knows which weight is in which slot."""

import time
from bisect import bisect_left
from typing import NamedTuple

import torch

from lockstep._offload.file import Leases
from lockstep._offload.memory import Memory
from lockstep._offload.reader import Load, Reader
from lockstep._offload.weight import OffloadStats, Placement, Step, Weight, size_of


class _Slot(NamedTuple):
    start: int
    stop: int
    weight: Weight


class Arena:
    """Holds weights at the offsets it is given, and evicts whatever was there.

    Ctrl-C may come between any two lines. So a weight leaves ``_held`` before its slot is given
    up, and enters it last: at worst a slot is taken by a weight that does not count as held.
    """

    def __init__(self, memory: Memory, size: int, stats: OffloadStats) -> None:
        self.size = size
        self._memory = memory
        self._stats = stats
        self._reader = Reader()
        self._slots: list[_Slot] = []  # ascending and disjoint
        self._held: dict[Weight, tuple[int, Load]] = {}

    def holds(self, weight: Weight) -> bool:
        return weight in self._held

    def place(self, placement: Placement) -> None:
        """Start to load a weight, unless it is in that slot already."""
        weight, start, _ = placement
        if held := self._held.get(weight):
            if held[0] == start:
                return
            self._vacate(held[0], held[0] + weight.slot_size)
        stop = start + weight.slot_size
        self._slots.insert(self._vacate(start, stop), _Slot(start, stop, weight))
        self._held[weight] = start, self._reader.start(self._memory.fetch(placement))
        self._stats.bytes_read += weight.stored.nbytes

    def place_on_demand(self, step: Step, end: int) -> None:
        """Find room below ``end``, if that is enough, for a step that no plan has placed.

        Weights take free space while there is some, and then take turns at the end. What came
        first thus stays, which suits a loop far better than evicting the oldest.
        """
        for weight in step:
            if weight not in self._held and (gap := self._gap(weight.slot_size, end)) is not None:
                self.place(Placement(weight, gap, transient=False))
        if not all(map(self.holds, step)):
            start = max(end, size_of(step))
            for weight in step:
                start -= weight.slot_size
                self.place(Placement(weight, start, transient=True))

    def get(self, weight: Weight, leases: Leases) -> torch.Tensor:
        """Wait for a held weight. It is valid until the next placement, or ``leases`` closes."""
        start, load = self._held[weight]
        if (loaded := load.outcome) is None:
            began = time.perf_counter()
            loaded = self._reader.wait(load)
            self._stats.seconds_stalled += time.perf_counter() - began
        if isinstance(loaded, Exception):
            del self._held[weight]
            raise loaded
        if loaded.mapped_from is None or leases.cover(loaded.mapped_from):
            return loaded.tensor
        del loaded  # the file is open for writing, so only a copy is safe
        self._vacate(start, start + weight.slot_size)
        self.place(Placement(weight, start, transient=False))
        return self.get(weight, leases)

    def _vacate(self, start: int, stop: int) -> int:
        """Evict all that overlaps a range, and return the range's index among the slots."""
        low, high = bisect_left(self._slots, (start,)), bisect_left(self._slots, (stop,))
        if low and self._slots[low - 1].stop > start:
            low -= 1
        for slot in self._slots[low:high]:
            if slot.weight in self._held and self._held[slot.weight][0] == slot.start:
                self._reader.discard(self._held.pop(slot.weight)[1])
        del self._slots[low:high]
        return low

    def _gap(self, size: int, end: int) -> int | None:
        start = 0
        for slot in self._slots:
            if slot.start - start >= size:
                break
            start = slot.stop
        return start if start + size <= end else None

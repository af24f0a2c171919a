"""Caches the experts that routers choose, in slots of equal size at the end of the arena."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep._offload.checkpoint.file import Leases
from lockstep._offload.memory.arena import Arena
from lockstep._offload.memory.devices import MainMemory, Memory
from lockstep._offload.placement.reuse import ReusePredictor
from lockstep._offload.weight import ExpertLayer, OffloadStats, SlotRequest, Weight, size_of

_FREE = -1  # The layer and the expert of a slot that no expert has.
# A batch that needs this share of a layer's experts will need nearly all of the next layer's too,
# so those are prefetched before their router has run.
_PREFETCH_SHARE = 7 / 8
# A batch that needs this share of a layer's experts would evict them again before their next use.
_SWEEP_SHARE = 1 / 2


class ExpertSlots:
    """Assigns experts to numbered slots, and decides which expert loses its slot to another."""

    def __init__(self, predictor: ReusePredictor, count: int) -> None:
        self._predictor = predictor
        self._owners = np.full((count, 2), _FREE)  # For each slot, a layer and an expert.

    @property
    def count(self) -> int:
        """The number of slots."""
        return len(self._owners)

    def resize(self, count: int) -> None:
        """Add free slots, or drop the slots with the highest numbers."""
        if count != self.count:
            self._owners = np.concatenate([self._owners, np.full((count, 2), _FREE)])[:count]

    def assigned(self, layer: int) -> dict[int, int]:
        """Return the slot of each expert of a layer that has a slot."""
        slots = np.flatnonzero(self._owners[:, 0] == layer)
        return dict(zip(self._owners[slots, 1].tolist(), slots.tolist(), strict=True))

    def assign(self, layer: int, experts: Sequence[int]) -> list[int]:
        """Give a slot to each of at most ``count`` experts of a layer, and return the slots.

        An expert keeps a slot that it has. The others get free slots, and then the slots of the
        experts whose next use is predicted to come last.
        """
        slots = self.assigned(layer)
        if missing := [expert for expert in experts if expert not in slots]:
            waits = self._waits()
            waits[[slots[expert] for expert in experts if expert in slots]] = -1
            taken = np.argsort(-waits, kind="stable")[: len(missing)]
            self._owners[taken] = [(layer, expert) for expert in missing]
            slots.update(zip(missing, taken.tolist(), strict=True))
        return [slots[expert] for expert in experts]

    def free_slots(self) -> list[int]:
        """Return the free slots. If there is none, free the one that will be needed last."""
        if not (self._owners[:, 0] == _FREE).any():
            self._owners[self._waits().argmax()] = _FREE
        slots: list[int] = np.flatnonzero(self._owners[:, 0] == _FREE).tolist()
        return slots

    def _waits(self) -> NDArray[np.float64]:
        """Return the predicted time until each slot's next use."""
        waits = self._predictor.calls_until_use(*self._owners.T)
        waits[self._owners[:, 0] == _FREE] = np.inf
        return waits


class ExpertCache:
    """Places experts in the arena as routers choose them.

    Like a plan, the cache only says where weights should be. The arena knows what it really holds,
    and loads a slice again if a large step has overwritten it.

    Attributes:
        slot_size: The bytes of one slot, which holds an expert's slices of all its layer's stacks.
        was_used: Whether any operator has read single experts. If not, steps get the whole arena.
    """

    def __init__(
        self,
        layers: Sequence[ExpertLayer],
        arena: Arena[Weight],
        memory: Memory,
        stats: OffloadStats,
    ) -> None:
        self.slot_size = max(size_of(slices) for layer in layers for slices in layer.experts)
        self.was_used = False
        self._layers, self._arena, self._memory, self._stats = layers, arena, memory, stats
        self._predictor = ReusePredictor(len(layers), max(len(layer.experts) for layer in layers))
        self._slots = ExpertSlots(self._predictor, 1)
        # For each stack, the index of its layer and its own index among that layer's stacks.
        self._indices = {
            stack: (layer_index, stack_index)
            for layer_index, layer in enumerate(layers)
            for stack_index, stack in enumerate(layer.stacks)
        }
        self._offsets = {  # Where each slice starts in its expert's slot.
            weight: size_of(slices[:index])
            for layer in layers
            for slices in layer.experts
            for index, weight in enumerate(slices)
        }

    def __contains__(self, stack: Weight) -> bool:
        return stack in self._indices

    def begin_call(self) -> None:
        """Record that a new call of the model begins."""
        self._predictor.begin_call()

    def use_arena_from(self, offset: int) -> None:
        """Use as many slots as fit above an offset. If none fits, use one slot all the same."""
        self._slots.resize(max(1, (self._arena.size - offset) // self.slot_size))

    def read(
        self, stack: Weight, chosen: Sequence[int], leases: Leases, keep: bool
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield each chosen expert with its slice of a stack, which is valid until the next one.

        Args:
            keep: Whether other batches are about to read the same experts.
        """
        self.was_used = True
        layer, index = self._indices[stack]
        self._predictor.record(layer, chosen)
        swept = set()
        if not keep and len(chosen) >= _SWEEP_SHARE * len(self._layers[layer].experts):
            for expert, loaded in self._sweep(stack, chosen, leases):
                weight = self._layers[layer].experts[expert][index]
                swept.add(expert)
                self._stats.bytes_read += weight.bytes_to_load
                yield expert, weight.dequantize(loaded)
        others = [expert for expert in chosen if expert not in swept]
        for expert in self._load(layer, index, others, prefetch=not swept):
            weight = self._layers[layer].experts[expert][index]
            yield expert, weight.dequantize(self._arena.get(weight, leases))

    def _sweep(
        self, stack: Weight, chosen: Sequence[int], leases: Leases
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield the experts that are in the page cache and that this cache has no free slot for.

        To give each a slot and a mapping would take about as long as a short batch computes with
        it. They take turns in the memory of one slot instead, and the other slots keep theirs.
        """
        if not isinstance(self._memory, MainMemory):
            return
        cached = self._slots.assigned(self._indices[stack][0])
        missing = [expert for expert in chosen if expert not in cached]
        if not missing or (sweep := self._memory.sweep(stack, leases)) is None:
            return
        if warm := list(filter(sweep.is_cached, missing)):
            *for_others, own = self._slots.free_slots()
            start = self._start_of(own)
            self._arena.clear(start, start + self.slot_size)
            self._memory.release(start, start + self.slot_size)
            yield from sweep.read(warm[len(for_others) :])

    def _load(self, layer: int, index: int, chosen: list[int], prefetch: bool) -> Iterator[int]:
        """Load experts' slices of a stack, and yield each expert while the arena holds its slice.

        If all these experts fit in the cache together, their slices of the layer's other stacks are
        loaded too, and with ``prefetch`` perhaps the next layer's experts.
        """
        cached, capacity = self._slots.assigned(layer), self._slots.count
        # Cached experts go first, so that they are used before others can evict them.
        chosen = sorted(chosen, key=lambda expert: expert not in cached)
        others = [other for other in range(len(self._layers[layer].stacks)) if other != index]
        for first in range(0, len(chosen), capacity):
            group = chosen[first : first + capacity]
            if len(chosen) <= capacity:
                self._place(layer, group, [index, *others])
                if prefetch:
                    self._prefetch_next_layer(layer)
            else:
                self._place(layer, group, [index])
            yield from group

    def _prefetch_next_layer(self, layer: int) -> None:
        in_use, following = self._predictor.chosen_count, self._predictor.next_layer()
        if following is not None and in_use >= _PREFETCH_SHARE * len(self._layers[layer].experts):
            stacks, experts = self._layers[following]
            spare = max(0, self._slots.count - in_use)
            self._place(following, range(min(len(experts), spare)), range(len(stacks)))

    def _place(self, layer: int, experts: Sequence[int], stack_indices: Sequence[int]) -> None:
        """Start to load some experts' slices of some stacks."""
        slots = self._slots.assign(layer, experts)
        starts = list(map(self._start_of, slots))
        for index in stack_indices:
            for expert, start in zip(experts, starts, strict=True):
                weight = self._layers[layer].experts[expert][index]
                self._arena.place(
                    SlotRequest(weight, start + self._offsets[weight], transient=True)
                )

    def _start_of(self, slot: int) -> int:
        """Return a slot's offset. Slots count down from the end, so a resize moves no expert."""
        return self._arena.size - (slot + 1) * self.slot_size

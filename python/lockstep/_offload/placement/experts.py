"""Caches the experts that routers choose, in slots of equal size at the end of the arena."""

from collections.abc import Iterator, Sequence

import numpy as np

from lockstep._offload.memory.arena import Arena
from lockstep._offload.placement.reuse import ReusePredictor
from lockstep._offload.weight import ExpertLayer, SlotRequest, Weight, size_of

_FREE = -1  # The layer and the expert of a slot that no expert has.
# A batch that needs this share of a layer's experts will need nearly all of the next layer's too,
# so those are prefetched before their router has run.
_PREFETCH_SHARE = 7 / 8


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
            waits = self._predictor.calls_until_use(*self._owners.T)
            waits[self._owners[:, 0] == _FREE] = np.inf
            waits[[slots[expert] for expert in experts if expert in slots]] = -1
            taken = np.argsort(-waits, kind="stable")[: len(missing)]
            self._owners[taken] = [(layer, expert) for expert in missing]
            slots.update(zip(missing, taken.tolist(), strict=True))
        return [slots[expert] for expert in experts]


class ExpertCache:
    """Places experts in the arena as routers choose them.

    Like a plan, the cache only says where weights should be. The arena knows what it really holds,
    and loads a slice again if a large step has overwritten it.

    Attributes:
        slot_size: The bytes of one slot, which holds an expert's slices of all its layer's stacks.
        was_used: Whether any operator has read single experts. If not, steps get the whole arena.
    """

    def __init__(self, layers: Sequence[ExpertLayer], arena: Arena[Weight]) -> None:
        self.slot_size = max(size_of(slices) for layer in layers for slices in layer.experts)
        self.was_used = False
        self._layers, self._arena = layers, arena
        self._predictor = ReusePredictor(len(layers), max(len(layer.experts) for layer in layers))
        self._slots = ExpertSlots(self._predictor, 1)
        # For each stack, the index of its layer and its own index among that layer's stacks.
        self._indices = {
            stack: (layer_index, stack_index)
            for layer_index, layer in enumerate(layers)
            for stack_index, stack in enumerate(layer.stacks)
        }

    def __contains__(self, stack: Weight) -> bool:
        return stack in self._indices

    def begin_call(self) -> None:
        """Record that a new call of the model begins."""
        self._predictor.begin_call()

    def use_arena_from(self, offset: int) -> None:
        """Use as many slots as fit above an offset. If none fits, use one slot all the same."""
        self._slots.resize(max(1, (self._arena.size - offset) // self.slot_size))

    def load(self, stack: Weight, chosen: Sequence[int]) -> Iterator[tuple[int, Weight]]:
        """Load the chosen experts' slices of a stack, and yield each expert with its slice.

        The arena holds a slice at least until the next one is asked for. If all chosen experts fit
        in the cache together, their slices of the layer's other stacks are prefetched.
        """
        self.was_used = True
        layer, index = self._indices[stack]
        self._predictor.record(layer, chosen)
        cached, capacity = self._slots.assigned(layer), self._slots.count
        # Cached experts go first, so that they are used before others can evict them.
        chosen = sorted(chosen, key=lambda expert: expert not in cached)
        others = [other for other in range(len(self._layers[layer].stacks)) if other != index]
        for first in range(0, len(chosen), capacity):
            group = chosen[first : first + capacity]
            if len(chosen) <= capacity:
                self._place(layer, group, [index, *others])
                self._prefetch_next_layer(layer)
            else:
                self._place(layer, group, [index])
            yield from ((expert, self._layers[layer].experts[expert][index]) for expert in group)

    def _prefetch_next_layer(self, layer: int) -> None:
        in_use, following = self._predictor.chosen_count, self._predictor.next_layer()
        if following is not None and in_use >= _PREFETCH_SHARE * len(self._layers[layer].experts):
            stacks, experts = self._layers[following]
            spare = max(0, self._slots.count - in_use)
            self._place(following, range(min(len(experts), spare)), range(len(stacks)))

    def _place(self, layer: int, experts: Sequence[int], stack_indices: Sequence[int]) -> None:
        """Start to load slices. Slots count down from the end, so a resize moves no expert."""
        slots = self._slots.assign(layer, experts)
        for index in stack_indices:
            for expert, slot in zip(experts, slots, strict=True):
                slices = self._layers[layer].experts[expert]
                offset = self._arena.size - (slot + 1) * self.slot_size + size_of(slices[:index])
                self._arena.place(SlotRequest(slices[index], offset, transient=True))

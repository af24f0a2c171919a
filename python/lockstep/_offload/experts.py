"""Keeps the experts that routers choose in equal slots at the arena's end."""

from collections.abc import Iterator, Sequence

import numpy as np

from lockstep._offload.arena import Arena
from lockstep._offload.forecast import Forecast
from lockstep._offload.weight import Layer, Placement, Weight, size_of

_NOBODY = -1
_NEARLY_ALL = 7 / 8  # of a layer's experts; a batch that needs as many will need the next layer's


class Seats:
    """Decides which expert has which of ``count`` slots."""

    def __init__(self, forecast: Forecast, count: int) -> None:
        self._forecast = forecast
        self._owners = np.full((count, 2), _NOBODY)  # a layer and an expert

    @property
    def count(self) -> int:
        return len(self._owners)

    def resize(self, count: int) -> None:
        if count != self.count:
            self._owners = np.concatenate([self._owners, np.full((count, 2), _NOBODY)])[:count]

    def of(self, layer: int) -> dict[int, int]:
        """Return the slot of each expert of a layer that has one."""
        slots = np.flatnonzero(self._owners[:, 0] == layer)
        return dict(zip(self._owners[slots, 1].tolist(), slots.tolist(), strict=True))

    def take(self, layer: int, experts: Sequence[int]) -> list[int]:
        """Return the slots of at most ``count`` experts. Those that wait longest make room."""
        slots = self.of(layer)
        if missing := [expert for expert in experts if expert not in slots]:
            waits = self._forecast.waits(*self._owners.T)
            waits[self._owners[:, 0] == _NOBODY] = np.inf
            waits[[slots[expert] for expert in experts if expert in slots]] = -1
            free = np.argsort(-waits, kind="stable")[: len(missing)]
            self._owners[free] = [(layer, expert) for expert in missing]
            slots.update(zip(missing, free.tolist(), strict=True))
        return [slots[expert] for expert in experts]


class ExpertCache:
    """Like a plan, this only says where things should be. The arena knows what it holds."""

    def __init__(self, layers: Sequence[Layer], arena: Arena) -> None:
        self.slot_size = max(size_of(parts) for layer in layers for parts in layer.experts)
        self.used = False
        self.forecast = Forecast(len(layers), max(len(layer.experts) for layer in layers))
        self._layers, self._arena = layers, arena
        self._places = {
            stack: (number, role)
            for number, layer in enumerate(layers)
            for role, stack in enumerate(layer.stacks)
        }
        self._seats = Seats(self.forecast, 1)

    def __contains__(self, stack: Weight) -> bool:
        return stack in self._places

    def start_at(self, offset: int) -> None:
        """Leave the arena below an offset alone, unless not even one slot fits above it."""
        self._seats.resize(max(1, (self._arena.size - offset) // self.slot_size))

    def serve(self, stack: Weight, chosen: Sequence[int]) -> Iterator[tuple[int, Weight]]:
        """Yield each chosen expert with its part of a stack, which the arena holds till the next.

        The expert's other parts are read next, so they are loaded too if all can stay till then.
        """
        self.used = True
        layer, role = self._places[stack]
        self.forecast.note(layer, chosen)
        seated, room = self._seats.of(layer), self._seats.count
        chosen = sorted(chosen, key=lambda expert: expert not in seated)
        others = [other for other in range(len(self._layers[layer].stacks)) if other != role]
        for first in range(0, len(chosen), room):
            some = chosen[first : first + room]
            if len(chosen) <= room:
                self._load(layer, some, [role, *others])
                self._look_ahead(layer)
            else:
                self._load(layer, some, [role])
            yield from ((expert, self._layers[layer].experts[expert][role]) for expert in some)

    def _look_ahead(self, layer: int) -> None:
        busy, following = int(self.forecast.chosen.sum()), self.forecast.next_layer()
        if following is not None and busy >= _NEARLY_ALL * len(self._layers[layer].experts):
            stacks, experts = self._layers[following]
            spare = max(0, self._seats.count - busy)
            self._load(following, range(min(len(experts), spare)), range(len(stacks)))

    def _load(self, layer: int, experts: Sequence[int], roles: Sequence[int]) -> None:
        slots = self._seats.take(layer, experts)
        for role in roles:
            for expert, slot in zip(experts, slots, strict=True):
                parts = self._layers[layer].experts[expert]
                offset = self._arena.size - (slot + 1) * self.slot_size + size_of(parts[:role])
                self._arena.place(Placement(parts[role], offset, transient=True))

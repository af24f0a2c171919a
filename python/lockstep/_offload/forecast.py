"""Says how long each expert is likely to wait for its next use."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Tuned on Granite 3.1 1B-A400M's routing, with bench/offload_experts.py.
_MEMORY = 0.9  # what a visit still weighs after the next
_PRIOR = 0.3  # uses that an expert is credited with before its first

_LONGEST_CALL = 100_000  # visits


class Forecast:
    """Belady's rule evicts what is needed last. This estimates that, for routers.

    An expert waits for its layer's turn, and then a whole call more for each time that it is
    passed over. Layers come in the order of the last call, and an expert is chosen as often as
    it lately was. Evicting the least recently used would instead take the layer that is next.
    """

    def __init__(self, layers: int, experts: int) -> None:
        self._uses = np.zeros((layers, experts))
        self._visits = np.zeros(layers)
        self._expected = list(range(layers))
        self._order: list[int] = []  # of the current call's visits
        self._on_track = True
        self._turns = np.zeros(layers)  # until each layer's next visit, in calls
        self.chosen = np.zeros(experts, bool)
        """Which experts the current visit has read."""

    def begin_call(self) -> None:
        self._expected = self._order or self._expected
        self._order, self._on_track = [], True

    def note(self, layer: int, experts: Sequence[int]) -> None:
        """Note that an operator reads these. Operators in a row on one layer are one visit."""
        if len(self._order) >= _LONGEST_CALL:
            self.begin_call()
        if self._order[-1:] != [layer]:
            self._visit(layer)
        numbers = np.array(experts, np.intp)
        self._uses[layer, numbers] += ~self.chosen[numbers]
        self.chosen[numbers] = True

    def next_layer(self) -> int | None:
        """Return the layer that this call will visit next, if that is known."""
        position = len(self._order)
        known = self._on_track and position < len(self._expected)
        return self._expected[position] if known else None

    def waits(self, layers: NDArray[np.intp], experts: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return the calls until each expert's next use. The current visit may not be over."""
        share = (self._uses[layers, experts] + _PRIOR) / (self._visits[layers] + _PRIOR)
        waits: NDArray[np.float64] = self._turns[layers] + 1 / share - 1
        waits[(layers == self._order[-1]) & self.chosen[experts]] = 0
        return waits

    def _visit(self, layer: int) -> None:
        self._on_track = self.next_layer() == layer
        self._order.append(layer)
        self.chosen[:] = False
        self._uses[layer] *= _MEMORY
        self._visits[layer] = self._visits[layer] * _MEMORY + 1
        if self._on_track:
            order, position = self._expected, len(self._order)
        else:
            order, position = list(range(len(self._visits))), layer + 1
        upcoming = order[position:] + order[:position]
        layers, firsts = np.unique(upcoming, return_index=True)
        self._turns[:] = 1
        self._turns[layers] = (firsts + 1) / len(upcoming)

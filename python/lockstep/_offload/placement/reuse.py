"""Predicts how soon each expert will be needed again, which tells the cache what to evict."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# These two were tuned on the routing of Granite 3.1 1B-A400M, with bench/offload_experts.py.
_DECAY = 0.9  # At each visit of a layer, the counts of its earlier visits are multiplied by this.
_PRIOR_USES = 0.3  # Every expert is credited with this many uses, so that none has a rate of zero.

# A call is taken to end after this many visits, so that the record of visits cannot grow for ever.
_MAX_VISITS_PER_CALL = 100_000


class ReusePredictor:
    """Estimates the time until each expert's next use, measured in calls of the model.

    The best eviction rule, Belady's, evicts what is needed last. A router's choices are not known
    in advance, so this class estimates them. An expert waits until its layer runs next, and then
    for one more call each time that the router passes it over. Layers are assumed to run in the
    same order as in the last call, and an expert to be chosen as often as it recently was.

    Evicting the least recently used expert would do badly: in a loop over layers, that expert
    belongs to the layer that runs next.

    A *visit* is a series of operators that read one layer's experts, with no other layer between.
    """

    def __init__(self, layers: int, experts: int) -> None:
        self._uses = np.zeros((layers, experts))  # How many visits chose each expert, with decay.
        self._visits = np.zeros(layers)  # How many visits each layer has had, with decay.
        self._expected_order = list(range(layers))  # The layers that the last call visited.
        self._order: list[int] = []  # The layers that the current call has visited.
        self._as_expected = True  # Whether the current call has kept to the expected order.
        self._calls_until_visit = np.zeros(layers)
        self._chosen = np.zeros(experts, bool)  # Which experts the current visit has read.

    @property
    def chosen_count(self) -> int:
        """How many experts the current visit has read."""
        return int(self._chosen.sum())

    def begin_call(self) -> None:
        """Record that a new call of the model begins."""
        self._expected_order = self._order or self._expected_order
        self._order, self._as_expected = [], True

    def record(self, layer: int, experts: Sequence[int]) -> None:
        """Record that an operator reads some experts of a layer."""
        if len(self._order) >= _MAX_VISITS_PER_CALL:
            self.begin_call()
        if self._order[-1:] != [layer]:
            self._begin_visit(layer)
        numbers = np.array(experts, np.intp)
        self._uses[layer, numbers] += ~self._chosen[numbers]  # Count an expert once in a visit.
        self._chosen[numbers] = True

    def next_layer(self) -> int | None:
        """Return the layer that the current call will visit next, or None if that is unknown."""
        position = len(self._order)
        is_known = self._as_expected and position < len(self._expected_order)
        return self._expected_order[position] if is_known else None

    def calls_until_use(
        self, layers: NDArray[np.intp], experts: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        """Return the expected time until the next use of each pair of a layer and an expert."""
        rate = (self._uses[layers, experts] + _PRIOR_USES) / (self._visits[layers] + _PRIOR_USES)
        calls: NDArray[np.float64] = self._calls_until_visit[layers] + 1 / rate - 1
        # The current visit may go on to read its experts' slices of another stack.
        calls[(layers == self._order[-1]) & self._chosen[experts]] = 0
        return calls

    def _begin_visit(self, layer: int) -> None:
        self._as_expected = self.next_layer() == layer
        self._order.append(layer)
        self._chosen[:] = False
        self._uses[layer] *= _DECAY
        self._visits[layer] = self._visits[layer] * _DECAY + 1
        if self._as_expected:
            order, position = self._expected_order, len(self._order)
        else:
            order, position = list(range(len(self._visits))), layer + 1
        upcoming = order[position:] + order[:position]
        layers, first_visits = np.unique(upcoming, return_index=True)
        self._calls_until_visit[:] = 1
        self._calls_until_visit[layers] = (first_visits + 1) / len(upcoming)

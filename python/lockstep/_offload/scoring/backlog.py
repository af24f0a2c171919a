"""Postpones a plan's loads, so that interleaved calls can run several steps in one turn."""

from lockstep._offload.memory.arena import Arena
from lockstep._offload.weight import SlotRequest, Step, Weight, size_of


class Backlog:
    """The placements that a plan has asked for, and that have not been made yet.

    A placement may evict a weight that the other calls have yet to read. The call in the lead
    therefore collects the placements, and makes them only after the others have caught up with it.
    Making them late, but in order, loads the same bytes as making them at once.
    """

    def __init__(self, arena: Arena[Weight]) -> None:
        self._arena = arena
        self._placements: list[SlotRequest[Weight]] = []
        self._waiting: set[Weight] = set()  # The weights that the placements will load.
        self._unread: set[Weight] = set()  # Those that were loaded, and that no step has read yet.

    def add(self, step: Step, placements: list[SlotRequest[Weight]]) -> None:
        """Postpone the placements that a plan makes at a step."""
        self._placements += placements
        self._waiting.update(each.chunk for each in placements if not self._arena.holds(each.chunk))
        self._waiting.difference_update(step)
        self._unread.difference_update(step)

    def is_due(self) -> bool:
        """Report whether half of the room for prefetching is idle.

        The other half then keeps the calls busy while the postponed weights load.
        """
        return bool(self._waiting) and size_of(self._waiting) >= size_of(self._unread)

    def flush(self) -> None:
        """Make the postponed placements."""
        placements, self._placements = self._placements, []
        self._unread |= self._waiting
        self._waiting.clear()
        for placement in placements:
            self._arena.place(placement)

"""Has the chunks of each step in the arena, and follows the plan that the Go planner makes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from lockstep._offload.checkpoint.file import PAGE, Leases
from lockstep._offload.placement.plan import Access, Plan
from lockstep._offload.placement.tracker import PlanTracker
from lockstep._offload.training.arena import StateChunk, StateMemory, WriteBackArena
from lockstep._offload.training.stores import Store
from lockstep._offload.weight import OffloadStats, Trace, round_up, size_of

_NO_LEASES = Leases()  # No chunk of a training state is mapped from a file.


class ChunkCache:
    """The arena of a training state, in front of its store.

    Args:
        size: The size of the arena. Memory that no chunk uses is never touched.
    """

    def __init__(self, size: int, device: torch.device, store: Store, stats: OffloadStats) -> None:
        self._store, self._stats = store, stats
        self._arena = WriteBackArena(StateMemory(size, device, store), size, stats)
        self._tracker = PlanTracker(self._make_plan)
        self._total = 0
        self._is_recording = True

    @property
    def plan(self) -> Plan[StateChunk] | None:
        """The plan that is followed now, if there is one."""
        return self._tracker.plan

    @property
    def total_bytes(self) -> int:
        """The size of all chunks together."""
        return self._total

    def new_chunks(self, sizes: Mapping[str, int], purpose: str) -> list[StateChunk]:
        """Return an empty chunk for each name, and reserve room for all of them in the store."""
        rounded = {name: round_up(size, PAGE) for name, size in sizes.items()}
        total = sum(rounded.values())
        address, chunks = self._store.reserve(total, purpose) if total else 0, []
        for name, size in rounded.items():
            chunks.append(StateChunk(name, size, address))
            address += size
        self._total += total
        return chunks

    def use(self, step: Access[StateChunk]) -> list[torch.Tensor]:
        """Record a step, and return the bytes of its chunks. They are valid until the next step.

        The caller sets ``is_changed`` on each chunk that it then changes.
        """
        is_planned = self._is_recording and self._total > self._arena.size
        placements = self._tracker.advance(step) if is_planned else None
        if placements is not None:
            for chunk in self._tracker.stores():
                self._arena.write_back(chunk)
            for placement in placements:
                self._arena.place(placement)
        return self.get(step)

    def get(self, chunks: tuple[StateChunk, ...]) -> list[torch.Tensor]:
        """Return the bytes of some chunks without recording a step, loading them if necessary."""
        if not all(map(self._arena.holds, chunks)):
            self.require_room(chunks)
            self._stats.unplanned_steps += 1
            self._arena.place_on_demand(chunks, self._arena.size)
        return [self._arena.get(chunk, _NO_LEASES) for chunk in chunks]

    def require_room(self, chunks: Sequence[StateChunk]) -> None:
        """Raise if some chunks do not fit in the arena together."""
        if (lacking := size_of(chunks) - self._arena.size) > 0:
            raise ValueError(
                f"one operator needs {chunks[0].name} and {len(chunks) - 1} more parts of the "
                f"training state at once\nhint: raise budget by {lacking:,} bytes or, in place of "
                "a foreach operator, read the weights one at a time"
            )

    def end_trace(self) -> None:
        """Let the steps from now on follow the plan for the steps since the last such call."""
        self._tracker.end_trace()

    @contextmanager
    def unplanned(self) -> Iterator[None]:
        """Keep the steps of a block out of the trace, because they will not be repeated."""
        before, self._is_recording = self._is_recording, False
        try:
            yield
        finally:
            self._is_recording = before

    def _make_plan(self, trace: Trace[StateChunk]) -> Plan[StateChunk]:
        self._stats.plans += 1
        return Plan(trace, self._arena.size, PAGE)

"""Gets each step's weights into memory."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TypeVar

import torch

from lockstep._offload.arena import Arena
from lockstep._offload.calls import Calls
from lockstep._offload.follower import Follower
from lockstep._offload.memory import Memory
from lockstep._offload.plan import Plan
from lockstep._offload.weight import OffloadStats, Step, Trace, Weight

Result = TypeVar("Result")

_SILENCE = 10.0  # seconds after which a first call reports its progress
_LARGE_TABLE = 16  # a table is read by rows if it would take more than the arena divided by this


class Streamer:
    """Serves one model's weights from ``budget`` bytes, of which ``reserved`` are taken."""

    def __init__(
        self,
        weights: Sequence[Weight],
        memory: type[Memory],
        device: torch.device,
        budget: int,
        reserved: int,
    ) -> None:
        self.device = device
        self.stats = OffloadStats()
        self.calls = Calls()
        self._budget, self._reserved, self._align = budget, reserved, memory.ALIGN
        self._stored = sum(weight.stored.nbytes for weight in weights)
        everything = sum(weight.slot_size for weight in weights)
        size = max(1, min(everything, budget - reserved) // memory.ALIGN) * memory.ALIGN
        self._all_fit = size == everything
        self._arena = Arena(memory(size, device), size, self.stats)
        self._follower = Follower(self._plan)
        self._lock = threading.RLock()  # which knows its owner
        self._calls_seen = 0
        self._reported = 0.0

    def require_room(self, step: Step) -> None:
        needed = sum(weight.slot_size for weight in step) + self._reserved
        if needed > self._budget:
            names = " and ".join(weight.name for weight in step[:3])
            more = f" and {len(step) - 3} more" if len(step) > 3 else ""
            raise ValueError(
                f"a budget of {self._budget:,} bytes cannot hold {names}{more}\n"
                f"hint: raise budget to at least {needed:,}"
            )

    def run(self, step: Step, compute: Callable[[list[torch.Tensor]], Result]) -> Result:
        """Call ``compute`` with the step's weights, of which it must keep nothing."""
        with self._turn(), ExitStack() as leases:
            self._place(step)
            return compute([self._arena.get(weight, leases) for weight in step])

    def has_room_for(self, weight: Weight) -> bool:
        return weight.slot_size <= self._arena.size

    def read(self, weight: Weight) -> torch.Tensor:
        """Return a weight in new memory, without loading it into the arena. This is no step."""
        self.stats.bytes_read += weight.stored.nbytes
        return weight.stored.read(weight.dtype).to(self.device)

    def reads_by_rows(self, table: Weight) -> bool:
        return not self._all_fit and table.slot_size * _LARGE_TABLE > self._arena.size

    def look_up(self, table: Weight, indices: torch.Tensor) -> torch.Tensor:
        """Return ``table[indices]`` without loading the table. This is no step."""
        with self._turn(), ExitStack() as leases:
            if self._arena.holds(table):
                return torch.embedding(self._arena.get(table, leases), indices)
            unique, inverse = torch.unique(indices, return_inverse=True)
            numbers, count = unique.tolist(), table.stored.shape[0]
            if wrong := [n for n in numbers[:1] + numbers[-1:] if not 0 <= n < count]:
                raise IndexError(f"{table.name} has {count:,} rows, and no row {wrong[0]:,}")
            began = time.perf_counter()
            rows = table.stored.rows(numbers)
            for run in rows.runs[1:]:
                run.file.announce(run.start, run.nbytes)
            values = rows.read(table.dtype).to(self.device)
            self.stats.bytes_read += rows.nbytes
            self.stats.seconds_stalled += time.perf_counter() - began
            return torch.embedding(values, inverse)

    def _turn(self) -> AbstractContextManager[bool]:
        """Return the lock. A step within a step would wait for ever, or evict what is in use."""
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise RuntimeError(
                "an operator on offloaded weights reads another that is not among its arguments\n"
                "hint: pass the operator every weight that it needs"
            )
        return self._lock

    def _place(self, step: Step) -> None:
        self.require_room(step)
        if self._calls_seen != self.calls.count:
            self._calls_seen = self.calls.count
            self._follower.end_trace()
        placements = None if self._all_fit else self._follower.advance(step)
        if placements is not None:
            for placement in placements:
                self._arena.place(placement)
        elif not all(map(self._arena.holds, step)):
            self.stats.unplanned_steps += 1
            self._report_progress()
            self._arena.place_on_demand(step)

    def _plan(self, trace: Trace) -> Plan:
        plan = Plan(trace, self._arena.size, self._align)
        self.stats.plans += 1
        return plan

    def _report_progress(self) -> None:
        """Break the silence of a first call, which reads the whole checkpoint."""
        stalled, read = self.stats.seconds_stalled, self.stats.bytes_read
        if stalled - self._reported >= _SILENCE and read < self._stored:
            self._reported = stalled
            progress = f"{read / 1e9:.1f} of {self._stored / 1e9:.1f} GB"
            print(f"lockstep: the model's first call has read {progress}", file=sys.stderr)

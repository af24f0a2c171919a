"""Gets each step's weights into memory."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import torch

from lockstep._offload import convoy
from lockstep._offload.arena import Arena
from lockstep._offload.calls import Calls
from lockstep._offload.experts import ExpertCache
from lockstep._offload.file import Leases
from lockstep._offload.follower import Follower
from lockstep._offload.memory import Memory
from lockstep._offload.plan import Plan
from lockstep._offload.weight import Contents, OffloadStats, Step, Trace, Weight, size_of

Result = TypeVar("Result")

_SILENCE = 10.0  # seconds after which a first call reports its progress
_LARGE_TABLE = 16  # a table is read by rows if it would take more than the arena divided by this
_EXPERTS_SHARE = 8  # experts get at least the arena divided by this, if the largest step allows


class Streamer:
    """Serves one model's weights from ``budget`` bytes, of which ``reserved`` are taken."""

    def __init__(
        self,
        contents: Contents,
        memory: type[Memory],
        device: torch.device,
        budget: int,
        reserved: int,
    ) -> None:
        self.device = device
        self.stats = OffloadStats()
        self.calls = Calls()
        self._budget, self._reserved, self._align = budget, reserved, memory.ALIGN
        whole, tables, layers = contents
        weights = [*whole, *tables, *(stack for layer in layers for stack in layer.stacks)]
        self._stored = sum(weight.stored.nbytes for weight in weights)
        certain = [(weight,) for weight in whole] + [e for layer in layers for e in layer.experts]
        self._require_room(max(certain, key=size_of, default=()))
        everything = size_of(weights)
        size = max(1, min(everything, budget - reserved) // memory.ALIGN) * memory.ALIGN
        self._all_fit = size == everything
        self._arena = Arena(memory(size, device), size, self.stats)
        self._experts = ExpertCache(layers, self._arena) if layers and not self._all_fit else None
        self._unplanned = size  # the room for steps until there is a plan
        if self._experts:
            held = [*whole, *(table for table in tables if not self.reads_by_rows(table))]
            self._unplanned = self._room_beside(self._experts, [(weight,) for weight in held])
        self._follower = Follower(self._plan)
        self._lock = threading.RLock()  # which knows its owner
        self._calls_seen = 0
        self._reported = 0.0

    @property
    def plan(self) -> Plan | None:
        return self._follower.plan

    def run(self, step: Step, compute: Callable[[list[torch.Tensor]], Result]) -> Result:
        """Call ``compute`` with the step's weights, of which it must keep nothing."""
        again = convoy.wait_for_turn(step)
        with self._turn(), Leases() as leases:
            if not again or not all(map(self._arena.holds, step)):
                self._place(step)
            return compute([weight.decode(self._arena.get(weight, leases)) for weight in step])

    def reads_by_experts(self, weight: Weight) -> bool:
        return self._experts is not None and weight in self._experts

    def run_experts(
        self, stack: Weight, chosen: Sequence[int], compute: Callable[[int, torch.Tensor], object]
    ) -> None:
        """Call ``compute`` with each chosen expert and its part of a stack. This is no step."""
        assert self._experts
        with self._turn(), Leases() as leases:
            self._notice_call()
            self._experts.start_at(self._room())
            for expert, part in self._experts.serve(stack, chosen):
                compute(expert, part.decode(self._arena.get(part, leases)))

    def has_room_for(self, weight: Weight) -> bool:
        return weight.slot_size <= self._arena.size and not self.reads_by_experts(weight)

    def read(self, weight: Weight) -> torch.Tensor:
        """Return a weight in new memory, without loading it into the arena. This is no step."""
        self.stats.bytes_read += weight.stored.nbytes
        return weight.decode(weight.stored.read(weight.dtype).to(self.device))

    def reads_by_rows(self, table: Weight) -> bool:
        large = table.slot_size * _LARGE_TABLE > self._arena.size
        return large and not self._all_fit and table.scales is None

    def look_up(self, table: Weight, indices: torch.Tensor) -> torch.Tensor:
        """Return ``table[indices]`` without loading the table. This is no step."""
        with self._turn(), Leases() as leases:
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

    def _require_room(self, step: Step) -> None:
        needed = size_of(step) + self._reserved
        if step and needed > self._budget:
            names = " and ".join(weight.name for weight in step[:3])
            more = f" and {len(step) - 3} more" if len(step) > 3 else ""
            if self._reserved:
                more += f", beside {self._reserved:,} bytes of buffers and scales"
            raise ValueError(
                f"a budget of {self._budget:,} bytes cannot hold {names}{more}\n"
                f"hint: raise budget to at least {needed:,}"
            )

    def _notice_call(self) -> None:
        if self._calls_seen != self.calls.count:
            self._calls_seen = self.calls.count
            self._follower.end_trace()
            if self._experts:
                self._experts.forecast.begin_call()

    def _place(self, step: Step) -> None:
        self._require_room(step)
        self._notice_call()
        placements = None if self._all_fit else self._follower.advance(step)
        if placements is not None:
            for placement in placements:
                self._arena.place(placement)
        elif not all(map(self._arena.holds, step)):
            self.stats.unplanned_steps += 1
            self._report_progress()
            self._arena.place_on_demand(step, self._room())

    def _room(self) -> int:
        """Return how much of the arena is for steps. The rest is for experts."""
        return self.plan.budget if self.plan else self._unplanned

    def _room_beside(self, experts: ExpertCache, steps: Sequence[Step]) -> int:
        """Steps come first, since every call reads their weights and only some read an expert."""
        least = max(experts.slot_size, self._arena.size // _EXPERTS_SHARE)
        most = (self._arena.size - least) // self._align * self._align
        wanted = size_of({weight for step in steps for weight in step})
        return max(min(wanted, most), 0, *map(size_of, steps))

    def _plan(self, trace: Trace) -> Plan:
        experts = self._experts
        room = self._room_beside(experts, trace) if experts and experts.used else self._arena.size
        plan = Plan(trace, room, self._align)
        self.stats.plans += 1
        return plan

    def _report_progress(self) -> None:
        """Break the silence of a first call, which reads the whole checkpoint."""
        stalled, read = self.stats.seconds_stalled, self.stats.bytes_read
        if stalled - self._reported >= _SILENCE and read < self._stored:
            self._reported = stalled
            progress = f"{read / 1e9:.1f} of {self._stored / 1e9:.1f} GB"
            print(f"lockstep: the model's first call has read {progress}", file=sys.stderr)

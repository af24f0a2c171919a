"""Gets the weights of each operator into memory, within the budget."""

import sys
import threading
import time
from collections.abc import Callable, Sequence

import torch

from lockstep._offload.checkpoint.file import Leases
from lockstep._offload.memory.arena import Arena
from lockstep._offload.memory.devices import Memory
from lockstep._offload.placement.calls import CallCounter
from lockstep._offload.placement.experts import ExpertCache
from lockstep._offload.placement.plan import Plan
from lockstep._offload.placement.tracker import PlanTracker
from lockstep._offload.scoring.backlog import Backlog
from lockstep._offload.scoring.interleave import current_progress, wait_for_turn
from lockstep._offload.scoring.progress import Progress
from lockstep._offload.source import Result, WeightSource
from lockstep._offload.weight import ModelWeights, OffloadStats, Step, Trace, Weight, size_of

# A first call prints its progress each time that it has waited this long for the disk.
_PROGRESS_INTERVAL_SECONDS = 10.0
# An embedding table is read by rows if it would occupy more than this share of the arena.
_LARGE_TABLE_SHARE = 1 / 16
# The cache of experts gets at least this share of the arena, if the largest step leaves that much.
_MIN_EXPERTS_SHARE = 1 / 8
# An error about the budget names this many weights of a step, and counts the others.
_NAMES_IN_ERROR = 3


class Streamer(WeightSource):
    """Serves the weights of one model to its operators.

    The lower part of the arena holds the weights of steps, as the current plan lays them out. If
    the model has experts, the upper part is their cache. Threads may share a streamer, and then
    run their operators one at a time.

    Args:
        weights: The model's weights.
        memory: The kind of memory that the arena is in.
        device: Where the model runs.
        budget: The user's budget, in bytes.
        reserved: How many bytes of the budget go to buffers and scales, outside the arena.

    Raises:
        ValueError: If the budget cannot hold the largest weight that must be loaded whole.
    """

    def __init__(
        self,
        weights: ModelWeights,
        memory: type[Memory],
        device: torch.device,
        budget: int,
        reserved: int,
    ) -> None:
        self.device = device
        self.stats = OffloadStats()
        self.calls = CallCounter()
        self._budget, self._reserved, self._align = budget, reserved, memory.ALIGN

        dense, tables, layers, derived = weights
        # The real steps are not known before the first call, but none is smaller than these.
        smallest_steps: list[Step] = [(weight,) for weight in dense]
        smallest_steps += [slices for layer in layers for slices in layer.experts]
        self._require_room(max(smallest_steps, key=size_of, default=()))

        everything = [*dense, *tables, *(stack for layer in layers for stack in layer.stacks)]
        self._checkpoint_bytes = sum(weight.stored.nbytes for weight in everything)
        everything += derived
        size = max(1, min(size_of(everything), budget - reserved) // memory.ALIGN) * memory.ALIGN
        self._everything_fits = size == size_of(everything)
        arena_memory = memory(size, device)
        self._arena = Arena(arena_memory, size, self.stats)
        self._backlog = Backlog(self._arena)

        self._experts: ExpertCache | None = None
        self._room_without_plan = size
        if layers and not self._everything_fits:
            self._experts = ExpertCache(layers, self._arena, arena_memory, self.stats)
            whole = [*dense, *(table for table in tables if not self.reads_by_rows(table))]
            self._room_without_plan = self._room_beside(self._experts, [(w,) for w in whole])

        self._tracker = PlanTracker(self._make_plan)
        self._lock = threading.RLock()
        self._in_operator = False
        self._calls_seen = 0
        self._stalled_at_last_report = 0.0

    @property
    def plan(self) -> Plan[Weight] | None:
        """The plan that the model follows now, if it has one."""
        return self._tracker.plan

    @property
    def memory_bytes(self) -> int:
        """The most memory that this object takes on its device."""
        return self._arena.size + self._reserved

    def run(self, step: Step, compute: Callable[[list[torch.Tensor]], Result]) -> Result:
        """Load a step's weights, and return the result of calling ``compute`` with them.

        The tensors point into the arena, so ``compute`` must not keep them or any view of them.
        """
        progress = current_progress()
        must_wait = progress is not None and self._must_wait(step, progress)
        if progress is not None and must_wait:
            progress.owes_turn = False
            wait_for_turn(step)

        def run_step(leases: Leases) -> Result:
            is_held = self._holds(step)
            if progress is None:
                self._place(step)
            elif is_held and progress.is_behind_at(step):  # The trace has the step only once.
                progress.follow(step)
            else:
                loads = must_wait or not is_held
                progress.lead(step, begins_round=loads, at_end=self._finish_interleaving)
                self._place(step, postpone=not loads)
            return compute([weight.dequantize(self._arena.get(weight, leases)) for weight in step])

        return self._exclusively(run_step)

    def keeps_everything(self) -> bool:
        """Report whether all weights fit in the budget, so that none is ever loaded again."""
        return self._everything_fits

    def reads_by_experts(self, weight: Weight) -> bool:
        """Report whether a weight is a stack that is loaded one expert at a time."""
        return self._experts is not None and weight in self._experts

    def run_experts(
        self, stack: Weight, chosen: Sequence[int], compute: Callable[[int, torch.Tensor], object]
    ) -> None:
        """Call ``compute`` with the number of each chosen expert and its slice of a stack.

        These reads are not recorded in the trace, because the next call will choose other experts.
        """

        def run_each(leases: Leases) -> None:
            assert self._experts
            self._notice_new_call()
            self._experts.use_arena_from(self._room_for_steps())
            if progress := current_progress():
                progress.owes_turn = True  # The other batches need these experts before the next.
            for expert, values in self._experts.read(stack, chosen, leases, keep=bool(progress)):
                compute(expert, values)

        self._exclusively(run_each)

    def loads_whole(self, weight: Weight) -> bool:
        """Report whether a weight fits in the arena, and is not loaded one expert at a time."""
        return weight.slot_size <= self._arena.size and not self.reads_by_experts(weight)

    def read_copy(self, weight: Weight) -> torch.Tensor:
        """Read a weight into new memory, outside the arena, the budget and the trace."""
        self.stats.bytes_read += weight.stored.nbytes
        return weight.dequantize(weight.stored.read(weight.dtype).to(self.device))

    def reads_by_rows(self, table: Weight) -> bool:
        """Report whether a lookup in an embedding table should read only the rows that it needs."""
        is_large = table.slot_size > self._arena.size * _LARGE_TABLE_SHARE
        return is_large and not self._everything_fits and table.scales is None

    def look_up(self, table: Weight, indices: torch.Tensor) -> torch.Tensor:
        """Return ``table[indices]`` without loading the table or recording a step."""

        def gather(leases: Leases) -> torch.Tensor:
            if self._arena.holds(table):  # For example, the table is tied to the output head.
                return torch.embedding(self._arena.get(table, leases), indices)
            unique, inverse = torch.unique(indices, return_inverse=True)
            return torch.embedding(self._read_rows(table, unique.tolist()), inverse)

        return self._exclusively(gather)

    def _read_rows(self, table: Weight, ascending: list[int]) -> torch.Tensor:
        count = table.stored.shape[0]
        if wrong := [row for row in ascending[:1] + ascending[-1:] if not 0 <= row < count]:
            raise IndexError(f"{table.name} has {count:,} rows, and no row {wrong[0]:,}")
        began = time.perf_counter()
        rows = table.stored.rows(ascending)
        for extent in rows.extents[1:]:
            extent.file.prefetch(extent.start, extent.nbytes)
        values = rows.read(table.dtype).to(self.device)
        self.stats.bytes_read += rows.nbytes
        self.stats.seconds_stalled += time.perf_counter() - began
        return values

    def _exclusively(self, operator: Callable[[Leases], Result]) -> Result:
        """Run an operator while no other operator can load or evict anything.

        This takes a function, because Ctrl-C inside a context manager could leave the lock held.
        """
        with self._lock:
            if self._in_operator:  # The inner operator could evict what the outer one is reading.
                raise RuntimeError(
                    "an operator on offloaded weights reads another that is not among its "
                    "arguments\nhint: pass the operator every weight that it needs"
                )
            try:
                self._in_operator = True
                with Leases() as leases:
                    return operator(leases)
            finally:
                self._in_operator = False

    def _holds(self, step: Step) -> bool:
        return all(map(self._arena.holds, step))

    def _must_wait(self, step: Step, progress: Progress) -> bool:
        """Report whether a batch of ``score`` must let the others catch up before it runs a step.

        Switching to another batch is slow, so a batch goes on until something has to be loaded.
        """
        with self._lock:
            if progress.owes_turn or not self._holds(step):
                return True
            return not progress.is_behind_at(step) and self._backlog.is_due()

    def _finish_interleaving(self) -> None:
        self._exclusively(lambda _: self._backlog.flush())

    def _place(self, step: Step, postpone: bool = False) -> None:
        """Record a step, and start to load its weights and any that the plan prefetches.

        Args:
            postpone: Whether to leave the arena as it is for now. It must hold the step's weights.
        """
        self._require_room(step)
        self._notice_new_call()
        placements = None if self._everything_fits else self._tracker.advance(step)
        self._backlog.add(step, placements or [])
        if postpone:
            return
        self._backlog.flush()
        if not self._holds(step):
            self.stats.unplanned_steps += 1
            self._report_progress()
            self._arena.place_on_demand(step, self._room_for_steps())

    def _require_room(self, step: Step) -> None:
        needed = size_of(step) + self._reserved
        if not step or needed <= self._budget:
            return
        contents = " and ".join(weight.name for weight in step[:_NAMES_IN_ERROR])
        if len(step) > _NAMES_IN_ERROR:
            contents += f" and {len(step) - _NAMES_IN_ERROR} more"
        if self._reserved:
            contents += f", beside {self._reserved:,} bytes of buffers and scales"
        raise ValueError(
            f"a budget of {self._budget:,} bytes cannot hold {contents}\n"
            f"hint: raise budget to at least {needed:,}"
        )

    def _notice_new_call(self) -> None:
        """End the current trace if the model has been called again since the last operator."""
        if self._calls_seen != self.calls.count:
            self._calls_seen = self.calls.count
            self._tracker.end_trace()
            if self._experts:
                self._experts.begin_call()

    def _room_for_steps(self) -> int:
        """Return how many bytes at the start of the arena are for steps, and not for experts."""
        return self.plan.budget if self.plan else self._room_without_plan

    def _room_beside(self, experts: ExpertCache, steps: Sequence[Step]) -> int:
        """Return how many bytes of the arena the steps get if they share it with experts.

        Steps have priority, because every call reads their weights and only some read an expert.
        """
        for_experts = max(experts.slot_size, int(self._arena.size * _MIN_EXPERTS_SHARE))
        available = (self._arena.size - for_experts) // self._align * self._align
        wanted = size_of({weight for step in steps for weight in step})
        largest_step = max(map(size_of, steps), default=0)
        return max(min(wanted, available), largest_step)

    def _make_plan(self, trace: Trace[Weight]) -> Plan[Weight]:
        room = self._arena.size
        if self._experts and self._experts.was_used:
            room = self._room_beside(self._experts, trace)
        plan = Plan(trace, room, self._align)
        self.stats.plans += 1
        return plan

    def _report_progress(self) -> None:
        """Show that a slow first call, which reads the whole checkpoint, has not hung."""
        stalled, read = self.stats.seconds_stalled, self.stats.bytes_read
        is_due = stalled - self._stalled_at_last_report >= _PROGRESS_INTERVAL_SECONDS
        if is_due and read < self._checkpoint_bytes:
            self._stalled_at_last_report = stalled
            progress = f"{read / 1e9:.1f} of {self._checkpoint_bytes / 1e9:.1f} GB"
            print(f"lockstep: the model's first call has read {progress}", file=sys.stderr)

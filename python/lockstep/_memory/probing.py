"""Runs ever larger probes, each of which the ones before it have shown to fit."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from lockstep._distributed import gather
from lockstep._memory.limit import Limit
from lockstep._memory.meters import allocator_of
from lockstep._memory.profile import Profile
from lockstep._memory.shapes import Shape

Run = Callable[[list[int]], object]

# The tokens of the first probe, and how many times as large as the last a probe may be. A probe
# that could grow by less than a tenth would teach nothing.
_FIRST, _MOST_GROWTH, _LEAST_GROWTH = 30, 8, 1.1
_MOST_PROBES = 40
# A contrast divides each sample of a probe into this many parts. Larger probes get no contrast.
_PARTS, _LARGEST_CONTRAST = 3, 256
# The largest probe that is worth its time, unless the longest sample needs a larger one, and the
# longest sample in a probe. A CPU's probes are also held to a part of a step.
_ON_A_CPU, _ON_A_GPU = (2048, 256), (8192, 2048)
_OF_A_STEP_ON_A_CPU = 0.35


class Range(NamedTuple):
    """A range of batch sizes. The Go type ``memory.Range`` explains the fields."""

    tokens: int
    recomputed: int
    slowdown: int


class Prober:
    """Fills a profile. All ranks run the same probes, and end with the same profile and room.

    Args:
        profile: The profile to fill.
        limit: The limit that no probe may exceed.
        run: Runs a forward and a backward pass on samples of some lengths.
        longest: The length of the longest sample in the run.
        step_tokens: About the most tokens that one rank has in a step.
        is_timed: Whether the probes' times may influence the plan.
        group: The ranks that probe together.

    Attributes:
        room: The room on the rank that has the least.
    """

    def __init__(
        self,
        profile: Profile,
        limit: Limit,
        run: Run,
        longest: int,
        step_tokens: int,
        is_timed: bool,
        group: "dist.ProcessGroup | None",
    ) -> None:
        self._profile, self._limit, self._run, self._group = profile, limit, run, group
        self._longest, self._step_tokens, self._is_timed = longest, step_tokens, is_timed
        self._on_cpu = profile.device.type == "cpu"
        self._largest, self._longest_in_probe = _ON_A_CPU if self._on_cpu else _ON_A_GPU
        of_step = int(step_tokens * (_OF_A_STEP_ON_A_CPU if self._on_cpu else 1))
        self._largest = min(self._largest, max(of_step, min(step_tokens, _LARGEST_CONTRAST)))
        self._idle_nanos = 0
        self.room = self._limit.least_room()

    def fill(self) -> None:
        """Run the probes, and raise an InputError if the user's limit cannot hold any batch."""
        self._limit.refuse_unless_fits(self.room)
        layers, first = self._profile.layers.recomputable, self._lengths(_FIRST)
        self._run(first)  # This pass warms up, and allocates the gradients.
        self.room = self._limit.least_room()
        self._probe(first, layers)
        self._limit.refuse_unless_fits(self.room, self._profile.probes[0].peak)
        if self._is_timed and self.capacity(0) > _FIRST:
            with self._profile.layers.recomputing(0):
                self._idle_nanos = min(gather(self._time(first), self._group))

        if layers and self._limit.may_keep_layers:
            self._grow(0, 0, lambda tokens: tokens < self._largest)
            if self.capacity(0) >= max(self._longest, self._step_tokens):
                return
        self._grow(layers, sum(first), lambda tokens: tokens < self._largest or self._is_short())
        self.room = self._limit.least_room()

    def plan(self, reserved: int = 0) -> tuple[list[Range], int]:
        """Return the ranges of batch sizes that are known to fit, and a batch's overhead.

        Args:
            reserved: The bytes of the budget that a batch must leave free.
        """
        plan: dict[str, Any] = self._profile.ask(
            "batch_sizes",
            Budget=self.room.budget - reserved,
            Longest=self._longest,
            StepTokens=self._step_tokens,
            OnCPU=self._on_cpu,
            IdleNanos=self._idle_nanos,
        )
        return [Range(**fields) for fields in plan["ranges"]], plan["overhead"]

    def capacity(self, recomputed: int) -> int:
        """Return the most tokens that are known to fit if so many layers are recomputed."""
        return max((r.tokens for r in self.plan()[0] if r.recomputed <= recomputed), default=0)

    def _is_short(self) -> bool:
        """Report whether the longest sample is not yet known to fit."""
        return self.capacity(self._profile.layers.recomputable) < self._longest

    def _grow(self, recomputed: int, tokens: int, wants_more: Callable[[int], bool]) -> None:
        """Probe with so many recomputed layers, beyond a size that has been probed."""
        while wants_more(tokens) and len(self._profile.probes) < _MOST_PROBES:
            known = max(probe.shape.tokens for probe in self._profile.probes)
            size = min(known * _MOST_GROWTH if tokens else _FIRST, self.capacity(recomputed))
            if tokens * _LEAST_GROWTH < self._largest:
                size = min(size, self._largest)
            elif self._is_short():
                size = min(size, 2 * tokens, self._longest)
            else:
                return
            lengths = self._lengths(size)
            if size < _FIRST or sum(lengths) < tokens * _LEAST_GROWTH:
                return
            self._probe(lengths, recomputed)
            tokens = sum(lengths)

    def _lengths(self, tokens: int) -> list[int]:
        """Return at least two lengths, which add up to nearly so many tokens, and not to more.

        The last sample is a token short, because a padded batch without padding needs no mask.
        """
        longest = max(min(self._longest, self._longest_in_probe), 2 * _PARTS)
        count = max(-(-tokens // longest), 2)
        length = max(tokens // count // _PARTS, 2) * _PARTS
        return [length] * (max(min(count, tokens // length), 2) - 1) + [length - 1]

    def _probe(self, lengths: list[int], recomputed: int) -> None:
        self._measure(lengths, recomputed)
        probes = self._profile.probes
        is_largest = all(probe.shape.tokens < sum(lengths) for probe in probes[:-1])
        if is_largest and sum(lengths) <= _LARGEST_CONTRAST and self._profile.layers:
            part = lengths[0] // _PARTS
            self._measure([part] * (len(lengths) * _PARTS - 1) + [part - 1], recomputed)

    def _measure(self, lengths: list[int], recomputed: int) -> None:
        with self._profile.probing(Shape.of_lengths(lengths), recomputed) as probe:
            probe.nanos = self._time(lengths) * self._is_timed
        every = gather(probe, self._group)
        probe.peak, probe.nanos = max(p.peak for p in every), min(p.nanos for p in every)
        probe.layers = [max(each) for each in zip(*(p.layers for p in every), strict=True)]
        self._profile.probes.append(probe)

    def _time(self, lengths: list[int]) -> int:
        start = self._now()
        self._run(lengths)
        return max(self._now() - start, 1)

    def _now(self) -> int:
        if allocator := allocator_of(self._profile.device):
            allocator.synchronize(self._profile.device)
        # A thread's own time ignores other programs, but also any wait for a device or a rank.
        is_alone = self._on_cpu and (self._group is None or self._group.size() == 1)
        return time.thread_time_ns() if is_alone else time.perf_counter_ns()

"""Plans the sizes of a run's batches, and the layers that each batch recomputes."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep._distributed import gather
from lockstep._memory.limit import Limit, Room
from lockstep._memory.offloaded import Group, plan_groups, without_training
from lockstep._memory.probing import Prober, Range, Run
from lockstep._memory.profile import Choice, Profile
from lockstep._memory.shapes import Shape, has_attachments
from lockstep._memory.tower import TowerMemory
from lockstep._model.sandbox import preserving_state
from lockstep._model.segments import Segments, segments_in
from lockstep._model.sizes import BatchSize, BatchSizes

# A batch that must shrink does so by this further factor, so that few attempts are needed.
_SHRINKING = 0.9
# Under offloading, the batches that wait may have this part of the budget. It was not tuned.
_MOST_FOR_WAITING = 0.75


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes that a run's batches may have. The plan is equal on all ranks.

    Attributes:
        sizes: The sizes among which the planner of a step chooses.
        is_strict: Whether the user has set a limit. If not, the largest size is only an estimate,
            and a longer sample is worth trying in a batch of its own.
    """

    sizes: BatchSizes
    is_strict: bool
    _profile: Profile
    _summary: str
    _room: Room | None  # This is None if the device cannot be measured.
    _group: "dist.ProcessGroup | None"
    _may_keep_layers: bool = True
    _tower: TowerMemory | None = None

    @classmethod
    def measure(
        cls,
        model: nn.Module,
        run: Run,
        *,
        longest: int,
        step_tokens: int,
        memory: int | str | None = None,
        max_tokens: int | None = None,
        optimizer: Any = None,
        device: torch.device | str,
        group: "dist.ProcessGroup | None" = None,
        others: Sequence[nn.Module] = (),
        is_compiled: bool = False,
        own_tokens: int = 0,
    ) -> "MemoryPlan":
        """Probe a model, and plan its memory. All ranks of the group call this together.

        Args:
            model: The unwrapped model.
            run: Runs a forward and a backward pass on one batch of unrelated, fully labelled
                samples of some lengths. It leaves the gradients allocated, and adds zero to them.
            longest: The length of the longest sample that is expected.
            step_tokens: About the most tokens that one rank has in a step.
            memory: The most that the process may hold in tensors, or None for what is free.
            max_tokens: The user's limit on a batch. With it, the sizes depend on no clock.
            optimizer: The optimizer, in any wrappers.
            device: The device that computes.
            group: Every rank that takes part in ``run``, also by tensor parallelism.
            others: Other models that are on the device, such as a reference model.
            is_compiled: Whether ``run`` goes through ``torch.compile``. The layers then stay as
                the user has set them.
            own_tokens: The size of the trainer's own largest micro-batch on any rank, with its
                padding. Batches get this size if nothing better is known.

        Raises:
            InputError: ``memory`` is no size, or cannot hold the model and the smallest batch.
        """
        device, longest = torch.device(device), max(min(longest, max_tokens or longest), 1)
        step_tokens = max(min(step_tokens, max_tokens or step_tokens), 1)
        limit = Limit(model, memory, optimizer, device, group, others, is_compiled)
        profile = Profile(model, device, is_compiled)
        is_strict = memory is not None or max_tokens is not None
        has_choice = memory is not None or max_tokens is None or profile.layers.recomputable
        has_choice = has_choice or limit.is_offloaded
        as_unplanned = max(own_tokens, longest)  # The trainer would run such a batch by itself.
        if not (limit.is_measurable and has_choice):
            sizes = BatchSizes((BatchSize(max_tokens or as_unplanned),))
            summary = f"batches of up to {sizes.max_tokens:,} tokens"
            return cls(sizes, is_strict, profile, summary, None, group)

        # The time of an offloaded model's probe is mostly that of loading its layers.
        is_timed = max_tokens is None and not limit.is_offloaded
        with preserving_state(model), without_training(model):
            prober = Prober(profile, limit, run, longest, step_tokens, is_timed, group)
            prober.fill()
        ranges, overhead = prober.plan()
        # If nothing seems to fit in the free memory, the estimate of the fixed part may be wrong.
        most = as_unplanned if memory is None else profile.probes[0].shape.tokens
        most = ranges[-1].tokens if ranges else most
        if max_tokens is not None:  # The free memory differs between runs, so it must not count.
            sizes = BatchSizes(
                (BatchSize(max_tokens if memory is None else min(max_tokens, most)),)
            )
        elif limit.is_offloaded:
            beside_others = _most_beside_waiting(profile, prober, step_tokens, group)
            sizes = BatchSizes((BatchSize(min(most, max(beside_others, longest))),), overhead)
        else:
            choices = [BatchSize(r.tokens, r.slowdown) for r in ranges] or [BatchSize(most)]
            sizes = BatchSizes(tuple(choices), overhead)
        wanted, layers = max(longest, step_tokens), profile.layers.recomputable
        # With an offloaded model, what is recomputed depends on all batches of a step.
        layers = 0 if limit.is_offloaded else layers
        summary = _summary(sizes.max_tokens, wanted, ranges, layers, prober.room)
        return cls(sizes, is_strict, profile, summary, prober.room, group, limit.may_keep_layers)

    def with_images(self, model: nn.Module, run: Callable[[], object], tokens: int) -> "MemoryPlan":
        """Return a plan that also knows the vision tower. All ranks call this together.

        Args:
            run: Runs a forward and a backward pass on one image, as ``measure`` describes.
            tokens: The tokens of that image.
        """
        if self._room is None:
            return self
        with preserving_state(model), without_training(model):
            tower = TowerMemory.measure(model, self._profile, run, tokens, self._group)
        return replace(self, _tower=tower)

    def recomputing(
        self,
        batch: Mapping[str, Any],
        in_step_with_other_ranks: bool = False,
        computed: int | None = None,
        image_tokens: int = 0,
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context for one batch's two passes, which recomputes only what memory requires.

        Args:
            batch: A batch of ``pack_step``.
            in_step_with_other_ranks: Whether all ranks must recompute the same layers, because a
                layer exchanges data with other ranks. All ranks then call this together, as they
                always must for a sharded model.
            computed: The tokens that the layers compute, if ``pack_model`` packs a padded batch.
            image_tokens: The tokens of the batch's images, if the plan is ``with_images``.
        """
        layers = self._profile.layers
        if self._room is None or not (layers.recomputable and self._may_keep_layers):
            return contextlib.nullcontext()
        count = layers.recomputable
        if not has_attachments(batch):
            shape = Shape.of_batch(batch, self._profile.attention.copies_keys, computed)
            count = self._choose(shape, image_tokens).recomputed
            if segments := segments_in(batch):
                self._allow_repeated_prefixes(segments, image_tokens, count)
        if in_step_with_other_ranks or layers.are_sharded:
            count = max(gather(count, self._group))
        return layers.recomputing(count)

    def groups(
        self,
        batches: Sequence[Mapping[str, Any]],
        computed: Sequence[int],
        image_tokens: Sequence[int],
    ) -> list[Group]:
        """Return the groups in which an offloaded model runs this rank's batches of a step.

        ``computed`` and ``image_tokens`` have an entry for each batch, as in ``recomputing``.
        """
        if self._room is None:
            return [Group(slice(0, len(batches)), contextlib.nullcontext())]
        copies_keys, tower = self._profile.attention.copies_keys, self._tower
        shapes = [Shape.of_batch(b, copies_keys, n) for b, n in zip(batches, computed, strict=True)]
        images = [tower.recomputed * n // tower.tokens for n in image_tokens] if tower else []
        return plan_groups(self._profile, shapes, self._room.budget, self._may_keep_layers, images)

    def tokens_beside_keys(
        self, batches: Sequence[Mapping[str, Any]], least: int, image_tokens: Sequence[int] = ()
    ) -> int | None:
        """Return a smaller limit on a batch's tokens, or None if a step's batches need none.

        ``sizes`` cannot allow for the copies of shared keys or for images, which depend on how the
        samples are grouped. All ranks call this together, and get the same answer.

        Args:
            batches: This rank's batches of the step.
            least: The tokens of the longest sample, or of the largest group that cannot be divided.
            image_tokens: The tokens of each batch's images, if the plan is ``with_images``.
        """
        copies_keys = self._profile.attention.copies_keys
        if self._room is None or not (copies_keys or self._tower):
            return None
        budget, limits = self._room.budget, []
        for batch, of_images in itertools.zip_longest(batches, image_tokens):
            shape = Shape.of_batch(batch, copies_keys, None)
            if not (shape.keys or of_images):
                continue
            peak = self._choose(shape, of_images).peak
            # A batch that exceeds the budget by itself holds a sample that is being tried anyway.
            if peak > budget >= self._profile.choose(shape._replace(keys=0), budget).peak:
                spare = max(shape.tokens - least, 0)
                limits.append(least + int(spare * _SHRINKING * budget / peak))
        return min(
            (limit for of_rank in gather(limits, self._group) for limit in of_rank), default=None
        )

    def _allow_repeated_prefixes(self, segments: Segments, image_tokens: int, count: int) -> None:
        """Let layers keep the activations of whole samples, if those would fit without sharing."""
        assert self._room
        if self._profile.attention.repeats_prefixes:
            tokens = len(segments.row_indices)
            longest = max(map(sum, segments.queries_and_ancestors))
            choice = self._choose(Shape(tokens, len(segments.own), tokens * longest), image_tokens)
            if choice.recomputed <= count and choice.peak <= self._room.budget:
                segments.affordable_tokens = tokens

    def _choose(self, shape: Shape, image_tokens: int) -> Choice:
        assert self._room
        if self._tower and image_tokens:
            return self._tower.choose(self._profile, shape, image_tokens, self._room.budget)
        return self._profile.choose(shape, self._room.budget)

    def __str__(self) -> str:
        return self._summary


def _most_beside_waiting(
    profile: Profile, prober: Prober, step_tokens: int, group: "dist.ProcessGroup | None"
) -> int:
    """Return the most tokens of a batch that leaves room for the step's other batches to wait."""
    waiting = max(gather(profile.waiting_bytes(step_tokens) or 0, group))
    reserved = min(waiting, int(_MOST_FOR_WAITING * max(prober.room.budget, 0)))
    return max((r.tokens for r in prober.plan(reserved)[0]), default=0)


def _summary(most: int, wanted: int, ranges: list[Range], layers: int, room: Room) -> str:
    """Say what was chosen, for a run whose batches need have no more than ``wanted`` tokens."""
    kept = min(max((r.tokens for r in ranges if not r.recomputed), default=0), most)
    if not layers:
        return f"batches of up to {most:,} tokens in {room}"
    if kept >= min(most, wanted):
        return f"batches of up to {kept:,} tokens in {room}; no layer is recomputed"
    return (
        f"batches of up to {most:,} tokens in {room}; "
        f"beyond {kept:,} tokens, up to {layers} layers are recomputed"
    )

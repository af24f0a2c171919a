"""Recomputes as few layers as memory allows, in micro-batches that Lockstep does not choose."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep._distributed import gather
from lockstep._memory.limit import Limit, size_text
from lockstep._memory.offloaded import Group, plan_groups
from lockstep._memory.profile import Profile
from lockstep._memory.shapes import Shape, has_attachments

# So many micro-batches are measured in any case, because the first one also allocates gradients.
# Later ones are measured if they are the largest yet, until the profile has the most probes.
_FIRST_PROBES, _MOST_PROBES = 3, 24

log = logging.getLogger("lockstep")


class MemoryWatcher:
    """Learns from a run's own micro-batches how many layers each later one can keep.

    This class serves a loss of the user's own, which ``MemoryPlan`` cannot run as a probe. The loss
    may call the model several times and hold its logits, if it does the same in every micro-batch.
    All ranks of the group construct the watcher together, with arguments as in
    ``MemoryPlan.measure``.

    Raises:
        InputError: ``memory`` is no size, or cannot hold the model and its optimizer.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        memory: int | str | None = None,
        optimizer: Any = None,
        device: torch.device | str,
        group: "dist.ProcessGroup | None" = None,
        others: Sequence[nn.Module] = (),
        is_compiled: bool = False,
    ) -> None:
        device = torch.device(device)
        self._limit = Limit(model, memory, optimizer, device, group, others, is_compiled)
        self._profile, self._group = Profile(model, device, is_compiled), group
        self._room = self._limit.least_room() if self._limit.is_measurable else None
        self._largest, self._has_warned = Shape(0, 0, 0), False
        if self._room:
            self._limit.refuse_unless_fits(self._room)

    @contextlib.contextmanager
    def around(
        self, micro_batch: Mapping[str, Any], in_step_with_other_ranks: bool = False
    ) -> Iterator[None]:
        """Surround the forward and the backward pass of one padded micro-batch.

        Args:
            micro_batch: What the trainer's collator made.
            in_step_with_other_ranks: Whether the ranks exchange tokens or activations, so that all
                must recompute the same layers. All ranks then call this together, as they always
                must for a sharded model.
        """
        layers, probes = self._profile.layers, self._profile.probes
        if self._room is None or not (layers.recomputable and self._limit.may_keep_layers):
            yield
            return
        group = self._group if in_step_with_other_ranks or layers.are_sharded else None
        own = None if has_attachments(micro_batch) else Shape.of_padded(micro_batch)
        if None in (shapes := gather(own, group)):
            yield
            return

        shape, count = Shape.largest(shapes), layers.recomputable
        if probes:
            count = self._profile.choose(shape, self._room.budget).recomputed
        count = max(gather(count, group))
        largest = Shape.largest([shape, self._largest])
        is_new = len(probes) < _FIRST_PROBES or largest != self._largest
        if count and is_new and len(probes) < _MOST_PROBES:
            self._largest = largest
            with self._observing(shape, count):
                yield
        else:
            with layers.recomputing(count):
                yield

    def groups(self, micro_batches: Sequence[Mapping[str, Any]]) -> Iterator[Group]:
        """Yield the groups in which an offloaded model runs a step. Run each before the next.

        The run's first micro-batch goes alone, and is the probe from which all groups are planned.
        """
        if self._room is None:
            yield Group(slice(0, len(micro_batches)), contextlib.nullcontext())
            return
        shapes = [shape for shape in map(self._shape_of, micro_batches) if shape]
        has_all_shapes, done = len(shapes) == len(micro_batches), 0
        if has_all_shapes and not self._profile.probes:
            yield Group(slice(0, 1), self._observing(shapes[0], self._profile.layers.recomputable))
            done = 1
        if not (has_all_shapes and self._profile.probes):  # Nothing says what would fit together.
            for number in range(done, len(micro_batches)):
                yield Group(slice(number, number + 1), contextlib.nullcontext())
        elif rest := shapes[done:]:
            groups = plan_groups(
                self._profile, rest, self._room.budget, self._limit.may_keep_layers
            )
            for batches, context in groups:
                yield Group(slice(done + batches.start, done + batches.stop), context)

    def _shape_of(self, batch: Mapping[str, Any]) -> Shape | None:
        """Return the shape of a collator's or the loader's batch, or None if it is not known."""
        if has_attachments(batch):
            return None
        if "loss_share" in batch:
            return Shape.of_batch(batch, self._profile.attention.copies_keys, None)
        return Shape.of_padded(batch)

    def __str__(self) -> str:
        layers = self._profile.layers.recomputable
        if self._room is None or not layers:
            return "the trainer's own micro-batches"
        return (
            f"the trainer's own micro-batches in {self._room}; "
            f"up to {layers} layers are recomputed where memory requires"
        )

    @contextlib.contextmanager
    def _observing(self, shape: Shape, recomputed: int) -> Iterator[None]:
        counted_twice = self._limit.missing_gradients()  # in the peak, and in the fixed part
        with (
            self._profile.layers.counting_tokens() as calls,
            self._profile.probing(shape, recomputed) as probe,
        ):
            yield
        if probe.layers and not any(probe.layers):  # Without a backward pass, nothing was learnt.
            return
        # If this micro-batch shared prefixes, a later one of the same shape may compute more.
        if probe.layers:
            probe.shape = shape._replace(tokens=min(shape.tokens, max(calls, default=1)))
        self._profile.probes.append(probe)
        self._room = room = self._limit.room()
        memory, needed = self._limit.memory, room.fixed + probe.peak - counted_twice
        if memory and needed > memory and not self._has_warned:
            self._has_warned = True
            log.warning(
                "lockstep: a micro-batch needs %s, but memory is %s; "
                "lower per_device_train_batch_size",
                *map(size_text, (needed, memory)),
            )

"""What offloading changes about memory: the fixed part, and the batches that exist at once.

A model that is offloaded for training runs a *group* of batches together, one layer at a time. Only
one batch of a group computes at any moment. The others are *waiting*, and hold only what their
backward passes will need.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from lockstep._memory.profile import Profile
from lockstep._memory.shapes import Shape
from lockstep._offload.tensor.offloaded import find_streamer
from lockstep._offload.training.parameter import find_training_source


class Group(NamedTuple):
    """The batches that run together, and the context in which their passes must run."""

    batches: slice
    context: contextlib.AbstractContextManager[None]


def offloaded_bytes(models: Iterable[nn.Module], device: torch.device) -> int:
    """Return the most memory that the offloaded weights and states of some models take."""
    sources = set(filter(None, map(find_streamer, models)))
    return sum(each.memory_bytes for each in sources if each.device.type == device.type)


def without_training(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return a context for probes, whose gradients an offloaded model then does not store."""
    source = find_training_source(model)
    return source.dry_run() if source else contextlib.nullcontext()


def plan_groups(
    profile: Profile,
    shapes: Sequence[Shape],
    budget: int,
    may_keep_layers: bool,
    images: Sequence[int] = (),
) -> list[Group]:
    """Divide a step's batches into as few groups as fit, since each group loads every layer.

    Args:
        may_keep_layers: Whether to recompute fewer layers if the whole step then still fits.
        images: The bytes that each batch needs for its images, if any batch has images.
    """
    if may_keep_layers and not any(images):
        whole = profile.choose(Shape(*map(sum, zip(*shapes, strict=True))), budget)
        if whole.peak <= budget:
            return [Group(slice(0, len(shapes)), profile.layers.recomputing(whole.recomputed))]

    # From here on, all layers that can be recomputed are.
    starts, waiting, computing = [0], 0, 0
    for number, shape in enumerate(shapes):
        peak = profile.choose(shape, budget=1).peak  # Nothing fits, so this is the lowest peak.
        of_images = images[number] if images else 0
        own = min(profile.waiting_bytes(shape.tokens) or peak, peak)
        waiting, computing = waiting + own + of_images, max(computing, peak - own)
        if waiting + computing > budget and number > starts[-1]:
            starts.append(number)
            waiting, computing = own + of_images, peak - own
    bounds = zip(starts, [*starts[1:], len(shapes)], strict=True)
    return [Group(slice(*each), contextlib.nullcontext()) for each in bounds]

"""Measures the memory of a vision tower, which follows a batch's images and not its tokens."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from lockstep._distributed import gather
from lockstep._memory.meters import measuring
from lockstep._memory.profile import Choice, Profile
from lockstep._memory.shapes import Shape
from lockstep._model.info import ModelInfo

# The backward pass of a recomputed layer holds the layer's activations, and about as much again for
# their gradients.
_COPIES_IN_BACKWARD = 2


@dataclass(frozen=True)
class TowerMemory:
    """The bytes that a vision tower needs for one image, beside those of the other layers.

    Attributes:
        tokens: The tokens of that image.
        recomputed: The bytes if the tower's layers are recomputed.
        kept: The bytes if they are not.
        layers: How many of the model's first layers must be recomputed to include the tower's.
    """

    tokens: int
    recomputed: int
    kept: int
    layers: int

    @classmethod
    def measure(
        cls,
        model: nn.Module,
        profile: Profile,
        run: Callable[[], object],
        tokens: int,
        group: "dist.ProcessGroup | None",
    ) -> "TowerMemory":
        """Measure a function that runs both passes on one image. All ranks call this together."""
        info, layers, marks = ModelInfo(model), profile.layers, []
        run()  # This pass warms up, and allocates the tower's gradients.
        with contextlib.ExitStack() as stack:
            meter = stack.enter_context(measuring(profile.device))
            kept = stack.enter_context(layers.observing(meter, layers.recomputable))
            start = meter.level

            def mark(*_: Any) -> None:
                marks.append((meter.level - start, meter.peak))

            # The tower runs between the start of the backbone and the start of its text model.
            for module in info.backbone, info.core.get_decoder():
                stack.enter_context(module.register_forward_pre_hook(mark))
            run()
        (before, _), (_, peak) = marks[:2]
        # No probe without images has run the tower's layers.
        is_unseen = [
            not any(seen) for seen in zip(*(p.layers for p in profile.probes), strict=True)
        ]
        of_tower = {n: kept[n] for n in range(layers.recomputable) if is_unseen[n] and kept[n]}
        recomputed = peak - before + _COPIES_IN_BACKWARD * max(of_tower.values(), default=0)
        own = recomputed, recomputed + sum(of_tower.values()), max(of_tower, default=-1) + 1
        return cls(tokens, *map(max, zip(*gather(own, group), strict=True)))

    def choose(self, profile: Profile, shape: Shape, image_tokens: int, budget: int) -> Choice:
        """Like ``Profile.choose``, for a batch whose images have so many tokens."""

        def beside(one_image: int) -> Choice:
            needed = one_image * image_tokens // self.tokens
            count, peak = profile.choose(shape, max(budget - needed, 1))
            return Choice(count, peak + needed)

        if not (kept := beside(self.kept)).recomputed and kept.peak <= budget:
            return kept
        count, peak = beside(self.recomputed)
        return Choice(max(count, self.layers), peak)

"""What one model expects of a call with images."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._model.attention.masks import PackedRow
from lockstep._model.images.finding import find_images
from lockstep._model.images.image import Image, is_image_input
from lockstep._model.info import ModelInfo
from lockstep._model.segments import Indices

# The method with which transformers' models compute positions that have several axes.
_POSITIONS = "get_rope_index"


@dataclass(frozen=True)
class ImageFormat:
    """A model's placeholder and positions. It holds no weights, so workers can be sent a copy.

    Attributes:
        placeholder: The id of the token that stands for one feature of an image.
    """

    placeholder: int
    _backbone: nn.Module | None = field(compare=False)

    @classmethod
    def of(cls, model: ModelInfo) -> "ImageFormat | None":
        """Return None if the model takes no images, or does not name their placeholder."""
        placeholder = getattr(model.core and model.core.config, "image_token_id", None)
        if not isinstance(placeholder, int):
            return None
        # In transformers 4, some backbones are given the images' features in ``inputs_embeds``.
        if not any(map(is_image_input, ModelInfo(model.backbone).inputs)):
            return None
        return cls(placeholder, _without_layers(model.backbone))

    def find(
        self, tokens: Indices, starts: Indices, inputs: Mapping[str, Tensor]
    ) -> dict[int, Image] | None:
        """Return what ``find_images`` returns."""
        return find_images(tokens, starts, self.placeholder, inputs)

    @cached_property
    def position_inputs(self) -> set[str]:
        """The names of the inputs from which the model computes positions, if it does."""
        if self._backbone is None:
            return set()
        return set(inspect.signature(getattr(self._backbone, _POSITIONS)).parameters)

    def positions(self, batch: Mapping[str, Any]) -> Indices | None:
        """Return the model's own positions for a padded batch, in the shape [axes, rows, width].

        The result is None if the model counts an image's tokens as it counts any others.
        """
        if self._backbone is None:
            return None
        compute, names = getattr(self._backbone, _POSITIONS), self.position_inputs & batch.keys()
        # The method loops over the images, and would wait for a GPU several times for each.
        positions: Indices = compute(**{name: batch[name].cpu() for name in names})[0].numpy()
        return positions

    def with_images(self, row: PackedRow, tokens: Indices) -> PackedRow:
        """Return the layout of a row of these tokens, in which the images may attend both ways."""
        lengths, is_image = row.bounds.lengths, tokens == self.placeholder
        continues = np.r_[False, is_image[1:] & is_image[:-1], False]
        continues[np.cumsum(lengths)] = False
        firsts, lasts = (np.flatnonzero(is_image & ~c) for c in (continues[:-1], continues[1:]))
        runs = zip(firsts.tolist(), (lasts + 1).tolist(), strict=True)
        return replace(row, bidirectional=tuple(run for run in runs if run[1] <= sum(lengths)))

    def token_types(self, tokens: Tensor, values: Mapping[str, int]) -> dict[str, Tensor]:
        """Return the token types that have some values at the placeholders, and are 0 elsewhere."""
        return {name: torch.where(tokens == self.placeholder, v, 0) for name, v in values.items()}


def _without_layers(backbone: Any) -> nn.Module | None:
    """Return a backbone that has only its config, if it computes positions by a method."""
    # The class that FSDP2 puts around the model's own could not be pickled.
    kind = next((each for each in type(backbone).__mro__ if _POSITIONS in vars(each)), None)
    if kind is None:
        return None
    empty: nn.Module = object.__new__(kind)
    nn.Module.__init__(empty)
    empty.config = backbone.config
    return empty

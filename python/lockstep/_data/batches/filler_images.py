"""Gives an image to each batch that has none, if other ranks would wait for its vision tower."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lockstep import _distributed
from lockstep._data.ranks import Ranks
from lockstep._data.rows.images import images_of, may_have_images
from lockstep._data.window import Window
from lockstep._model.images.hooks import FILLER_IMAGE, ranks_wait_for_tower
from lockstep._model.images.image import is_image_input
from lockstep._model.info import ModelInfo


class FillerImages:
    """Adds filler images to the steps of one window. All ranks must use it together."""

    def __init__(self, window: Window, models: Sequence[ModelInfo], ranks: Ranks) -> None:
        self._window, self._group = window, ranks.reachable
        self._are_needed = bool(
            self._group
            and window.settings.layout == "packed"
            and may_have_images(window.examples, window.format)
            and any(map(ranks_wait_for_tower, models))
        )

    def add_to(self, batches: list[Any]) -> None:
        """Add the image to this rank's batches of a step.

        A step in which no rank has an image gets none. An optimizer then leaves the tower as it is,
        whereas a gradient of zeros would move the weights by their momentum.
        """
        if not (self._are_needed and self._group):
            return
        lacking = [batch for batch in batches if not any(map(is_image_input, batch))]
        if _distributed.total(len(batches) - len(lacking), self._group) > 0:
            for batch in lacking:
                batch[FILLER_IMAGE] = dict(self._inputs)

    @cached_property
    def _inputs(self) -> dict[str, torch.Tensor]:
        rows, format = self._window.sample_rows(), self._window.format
        images = (image for row in rows for image in images_of(row, format).values())
        image = min(images, key=lambda image: len(image.tokens))
        tokens = np.concatenate([image.neighbours[0], image.tokens, image.neighbours[1]])
        return {"input_ids": torch.from_numpy(tokens)[None], **image.inputs}

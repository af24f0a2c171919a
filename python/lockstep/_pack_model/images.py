"""Finds the images of a call, and gives a packed row the inputs of the images that it holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep._model.images.examples import smallest_images
from lockstep._model.images.format import ImageFormat
from lockstep._model.images.image import IMAGE_OUTPUTS, Image, image_inputs, is_image_input
from lockstep._model.images.table import ImageTable
from lockstep._model.segments import Indices
from lockstep._pack_model.arguments import BackboneCall, UnpackableError


@dataclass(frozen=True)
class CallsImages:
    """The images of one call.

    Attributes:
        table: The images that the call's marked tokens refer to.
        token_types: The value that each of the call's token types has at the placeholders.
    """

    format: ImageFormat
    table: ImageTable
    token_types: Mapping[str, int]

    @classmethod
    def read(
        cls, call: BackboneCall, tokens: Indices, starts: Indices, table: ImageTable
    ) -> "tuple[CallsImages, Indices]":
        """Return a call's images and its marked tokens, or raise an UnpackableError.

        Args:
            starts: The index of each sample's first token.
            table: The table to which the images are added.
        """
        format, inputs = call.image_format, {name: call.given[name] for name in call.attachments}
        assert format
        if (images := format.find(tokens, starts, inputs)) is None:
            raise UnpackableError("its image inputs do not show which images each sample has")
        is_placeholder, values = tokens == format.placeholder, {}
        for name in call.token_types:
            types = call.given[name].cpu().numpy()
            values[name] = int(types.max())
            if not np.array_equal(types, is_placeholder * values[name]):
                raise UnpackableError(f"its {name} mark other tokens than those of its images")
        return cls(format, table, values), table.mark(tokens, images)

    @property
    def kind(self) -> tuple[Any, ...]:
        """What a check of these images must have had for its findings to hold."""
        inputs = self.table.images[0].inputs
        return *((name, value.ndim) for name, value in inputs.items()), *self.token_types.items()

    def inputs(self, marked: Indices, device: torch.device) -> dict[str, Tensor]:
        """Return the model's inputs for some marked tokens, which have the shape [rows, width]."""
        tokens, images = self.table.restore(marked.ravel())
        ids = torch.from_numpy(tokens.reshape(marked.shape)).to(device)
        inputs = {name: v.to(device) for name, v in image_inputs([*images.values()]).items()}
        return {"input_ids": ids, **self.format.token_types(ids, self.token_types), **inputs}

    def examples(self) -> "CallsImages":
        """Return the few images that a check needs, as copies that can be sent to other ranks."""
        images = map(Image.on_cpu, smallest_images(self.table.images))
        return replace(self, table=ImageTable([*images]))


def without_image_outputs(output: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a backbone's output that a packed call has too."""
    return {name: value for name, value in output.items() if name not in IMAGE_OUTPUTS}


def unpackable_attachment(call: BackboneCall) -> str | None:
    """Return the name of an input that is neither one value for each token, nor part of images."""
    takes_images = call.image_format is not None and call.packs_ids
    for name in call.attachments:
        if not (takes_images and is_image_input(name) and isinstance(call.given[name], Tensor)):
            return name
    return None

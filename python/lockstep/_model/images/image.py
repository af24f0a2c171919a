"""One image of a sample, with all that is needed to put the image in another row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._model.segments import Indices

# The outputs of a backbone that follow the order of a call's images or rows.
IMAGE_OUTPUTS = "image_outputs", "image_hidden_states", "rope_deltas"


@dataclass(frozen=True, eq=False)
class Image:
    """An image, or several that cannot be told apart in a sample, such as the tiles of a picture.

    Attributes:
        tokens: The sample's tokens from the image's first placeholder to its last.
        inputs: The image's part of each image input.
        neighbours: The tokens before and after ``tokens``, which usually mark an image's ends.
            Each array is empty if the sample has no such token.
    """

    tokens: Indices
    inputs: Mapping[str, Tensor]
    neighbours: tuple[Indices, Indices]

    def on_cpu(self) -> "Image":
        """Return a copy that can be pickled without the other images of its batch."""
        inputs = {name: v.detach().to("cpu", copy=True) for name, v in self.inputs.items()}
        return replace(self, inputs=inputs)


def is_image_input(name: str) -> bool:
    """Report whether an input of a model describes images, by the names that processors use."""
    return name.startswith(("pixel_", "image_")) and "video" not in name


def image_inputs(images: Sequence[Image]) -> dict[str, Tensor]:
    """Return the image inputs of a row that has these images."""
    names = images[0].inputs if images else ()
    return {name: join([image.inputs[name] for image in images], 0) for name in names}


def join(values: list[Tensor], padding: int) -> Tensor:
    """Join tensors along their first axis, padding the others at their ends."""
    shape = np.max([value.shape for value in values], axis=0).tolist()[1:]
    padded = []
    for value in values:
        lacking = (want - have for have, want in zip(value.shape[1:], shape, strict=True))
        ends = [n for end in lacking for n in (end, 0)]
        padded.append(nn.functional.pad(value, ends[::-1], value=padding) if any(ends) else value)
    return torch.cat(padded)

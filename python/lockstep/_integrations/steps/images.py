"""Lets all ranks plan a step's images, and then moves each image only to the ranks that compute it.

An image has a number that is the same on all ranks, and its remainder by the number of ranks is
the rank that has the image. The other ranks know its *pixels*, which are its large inputs, only as
meta tensors. The rows for ``pack_step`` have a small *stand-in* for those, which is filled with the
image's number. So a packed batch shows which images it needs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lockstep import _distributed
from lockstep._model.images.hooks import FILLER_IMAGE
from lockstep._model.images.image import Image, image_inputs, is_image_input
from lockstep._model.images.table import ImageTable
from lockstep._model.segments import Indices

# The key under which a packed batch lists its images. Their pixels are joined only when it runs.
IMAGES = "images"

ImagesByNumber = Mapping[int, Image]


@dataclass(frozen=True)
class Numbering:
    """Numbers the images of all calls that one rank makes in a step, by their content."""

    rank: int
    ranks: int
    table: ImageTable

    def of_call(self, marked: Indices) -> tuple[Indices, ImagesByNumber]:
        """Return tokens that ``table`` has marked, and their images, with all ranks' numbers."""
        own = np.unique(-1 - marked[marked < 0]).tolist()
        images = {n * self.ranks + self.rank: _readable(self.table.images[n]) for n in own}
        return np.where(marked < 0, -1 - ((-1 - marked) * self.ranks + self.rank), marked), images


def without_pixels(images: ImagesByNumber) -> ImagesByNumber:
    """Return some images as the other ranks know them."""
    return {
        n: _with_pixels(image, [v.to("meta") for v in _pixels(image)])
        for n, image in images.items()
    }


def stand_ins(images: ImagesByNumber) -> ImagesByNumber:
    """Return images whose pixels have only their first axis, and are filled with their numbers."""

    def stand_in(number: int, value: Tensor) -> Tensor:
        return torch.full((len(value), *[1] * (value.ndim - 1)), float(number), device="cpu")

    return {
        number: _with_pixels(image, [stand_in(number, value) for value in _pixels(image)])
        for number, image in images.items()
    }


def row_inputs(marked: Indices, images: ImagesByNumber, types: Mapping[str, int]) -> dict[str, Any]:
    """Return the inputs of a row for ``pack_step``, given its marked tokens.

    Args:
        types: The value that each token type has at the placeholders.
    """
    tokens, own = marked.copy(), [images[-1 - mark] for mark in marked[marked < 0].tolist()]
    tokens[marked < 0] = placeholder = own[0].tokens[0] if own else -1
    by_token = {name: (tokens == placeholder) * value for name, value in types.items()}
    return {"input_ids": tokens, **by_token, **image_inputs(own)}


def fetch(images: ImagesByNumber, numbers: Iterable[int], device: torch.device) -> ImagesByNumber:
    """Return the images with some numbers, and their pixels. All ranks must call this together."""
    fetched, group = {n: images[n] for n in sorted(set(numbers))}, _distributed.world()
    if group is None or group.size() == 1:
        return fetched
    rank, ranks = group.rank(), group.size()
    wanted = _distributed.gather([n for n in fetched if n % ranks != rank], group)
    outgoing = [[images[n] for n in of_rank if n % ranks == rank] for of_rank in wanted]
    incoming = [[n for n in wanted[rank] if n % ranks == other] for other in range(ranks)]
    sends = [_bytes(some) for some in outgoing]
    receives = [_bytes(images[n] for n in some) for some in incoming]
    parts = [v.reshape(-1).view(torch.uint8) for some in outgoing for i in some for v in _pixels(i)]
    sent = torch.cat([part.to(device) for part in parts or [torch.empty(0, dtype=torch.uint8)]])
    arrived = sent.new_empty(sum(receives))
    dist.all_to_all_single(arrived, sent, receives, sends, group)
    for number in (number for some in incoming for number in some):
        pixels = []
        for like in _pixels(images[number]):
            own, arrived = arrived.tensor_split([like.nbytes])
            pixels.append(own.clone().view(like.dtype).view(like.shape))  # The copy is aligned.
        fetched[number] = _with_pixels(images[number], pixels)
    return fetched


def replace_stand_ins(
    batches: Sequence[dict[str, Any]], images: ImagesByNumber, device: torch.device
) -> None:
    """Give this rank's batches their real images. All ranks must call this together."""
    holders = [batch.get(FILLER_IMAGE, batch) for batch in batches]
    numbers = [_numbers_in(holder, images) for holder in holders]
    fetched = fetch(images, (number for own in numbers for number in own), device)
    for batch, holder, own in zip(batches, holders, numbers, strict=True):
        for name in [name for name in holder if is_image_input(name)]:
            del holder[name]
        batch[IMAGES] = [fetched[number] for number in own]


def with_image_inputs(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return a batch that has the inputs of its images in place of their list."""
    inputs = {name: value.to(device) for name, value in image_inputs(batch.get(IMAGES, ())).items()}
    if FILLER_IMAGE in batch:
        inputs = {FILLER_IMAGE: batch[FILLER_IMAGE] | inputs}
    return {name: value for name, value in batch.items() if name != IMAGES} | inputs


def image_tokens(batch: Mapping[str, Any]) -> int:
    """Return how many tokens the images of a packed batch have."""
    return sum(len(image.tokens) for image in batch.get(IMAGES, ()))


def _numbers_in(batch: Mapping[str, Any], images: ImagesByNumber) -> list[int]:
    """Read the numbers of a batch's images from its stand-ins."""
    name = next(name for name, v in next(iter(images.values())).inputs.items() if _is_large(v))
    filling = batch[name].flatten().tolist() if name in batch else []
    numbers, index = [], 0
    while index < len(filling):
        numbers.append(int(filling[index]))
        index += len(images[numbers[-1]].inputs[name])
    return numbers


def _is_large(value: Tensor) -> bool:
    """Tell pixels, and masks or positions for them, from an image's size."""
    return value.ndim > 2 or value.is_floating_point()


def _pixels(image: Image) -> list[Tensor]:
    return [value for value in image.inputs.values() if _is_large(value)]


def _with_pixels(image: Image, pixels: list[Tensor]) -> Image:
    names = (name for name, value in image.inputs.items() if _is_large(value))
    return replace(image, inputs={**image.inputs, **dict(zip(names, pixels, strict=True))})


def _readable(image: Image) -> Image:
    """Return an image whose small inputs are on the CPU, where the plan reads them."""
    inputs = {n: v if _is_large(v) else v.to("cpu", copy=True) for n, v in image.inputs.items()}
    return replace(image, inputs=inputs)


def _bytes(images: Iterable[Image]) -> int:
    return sum(value.nbytes for image in images for value in _pixels(image))

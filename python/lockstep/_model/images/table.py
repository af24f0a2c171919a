"""Numbers images by their content, so that samples with images can be compared as tokens."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lockstep._model.images.image import Image
from lockstep._model.segments import Indices

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ImageTable:
    """Distinct images, which are numbered in the order in which they were first seen.

    Two images get one number only if all their inputs are equal bit for bit. A checksum finds the
    few pairs that must be compared, and neither step copies any pixels from their device.
    """

    def __init__(self, images: Sequence[Image] = ()) -> None:
        """Begin with some images, which are taken to be distinct from all others."""
        self.images = list(images)
        self._numbers: defaultdict[Hashable, list[int]] = defaultdict(list)

    def mark(self, tokens: Indices, images: Mapping[int, Image]) -> Indices:
        """Return a copy of some tokens in which image ``n`` begins with the token ``-1 - n``.

        Args:
            images: The images among the tokens, by the flat index of their first token.
        """
        marked, keys = tokens.astype(np.int64), _keys([*images.values()])
        for (start, image), key in zip(images.items(), keys, strict=True):
            marked.flat[start] = -1 - self._number(image, self._numbers[key])
        return marked

    def restore(self, marked: Indices) -> tuple[Indices, dict[int, Image]]:
        """Undo ``mark``, for any row that was put together from marked samples."""
        tokens, starts = marked.astype(np.int64), np.flatnonzero(marked < 0).tolist()
        images = {start: self.images[-1 - marked[start]] for start in starts}
        for start, image in images.items():
            tokens[start] = image.tokens[0]
        return tokens, images

    def _number(self, image: Image, candidates: list[int]) -> int:
        for number in candidates:
            known = self.images[number].inputs
            if all(torch.equal(_bits(v), _bits(known[name])) for name, v in image.inputs.items()):
                return number
        candidates.append(len(self.images))
        self.images.append(image)
        return candidates[-1]


def _keys(images: Sequence[Image]) -> list[Hashable]:
    """Return a key for each image that is equal for equal images. This waits for a device once."""
    values = [_bits(value) for image in images for value in image.inputs.values()]
    # A sum of integers may wrap around, but does not depend on the order in which it is taken.
    sums = [value.sum(dtype=value.dtype).long().to(values[0].device) for value in values]
    checksums = iter(torch.stack(sums).tolist() if sums else ())

    def key(image: Image) -> Hashable:
        # An input that must be trained keeps its own gradient, so it equals no other.
        inputs = frozenset(
            (name, v.shape, v.dtype, v.device, v.requires_grad and id(v), next(checksums))
            for name, v in image.inputs.items()
        )
        return image.tokens.tobytes(), inputs

    return list(map(key, images))


def _bits(value: Tensor) -> Tensor:
    return value.detach().view(_INTEGERS[value.element_size()])

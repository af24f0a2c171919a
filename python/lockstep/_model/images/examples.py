"""Makes up samples around a few real images, on which a model's check compares its outputs."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from lockstep._model.check.compare import SPAN_TOKENS
from lockstep._model.images.image import Image
from lockstep._model.images.table import ImageTable
from lockstep._model.segments import Indices

# The text before an image has this many tokens, or one more.
_PROMPT_TOKENS = 3


def smallest_images(images: Iterable[Image]) -> list[Image]:
    """Return the images that a check needs: the smallest, and the smallest of any other size."""
    by_size = {len(image.tokens): image for image in images}
    return [by_size[size] for size in sorted(by_size)[:2]]


def made_up_samples(
    examples: list[Image], random_tokens: Callable[[int, int], Indices]
) -> tuple[list[Indices], ImageTable]:
    """Return marked samples that have all that could go wrong, and the table of their images.

    The first two share an image. The third has their tokens with other pixels, and then a second
    image. The fourth has no image, and the last has the first image at another position.

    Args:
        examples: The result of ``smallest_images``.
        random_tokens: Returns made-up tokens, given their number and a seed.
    """
    first = examples[0]
    # Zeros must stay zeros, since Idefics takes a picture of zeros for padding.
    other_pixels = {n: -v if v.is_floating_point() else v for n, v in first.inputs.items()}
    table = ImageTable([first, replace(first, inputs=other_pixels), examples[-1]])

    def text(length: int, seed: int) -> Indices:
        tokens = random_tokens(length, seed)
        special = np.concatenate([first.tokens, *first.neighbours])
        # A small vocabulary has its special tokens among the made-up ones.
        return np.where(np.isin(tokens, special), np.setdiff1d(tokens, special).max(), tokens)

    def image(number: int) -> Indices:
        own = table.images[number]
        return np.concatenate([own.neighbours[0], [-1 - number], own.tokens[1:], own.neighbours[1]])

    prompt = text(SPAN_TOKENS, 0)[: _PROMPT_TOKENS + 1]
    beginnings = [
        [prompt[1:], image(0)],
        [prompt[1:], image(0)],
        [prompt[1:], image(1), prompt, image(2)],
        [],
        [prompt, image(0)],
    ]
    samples = [[*parts, text(SPAN_TOKENS, 1 + n)] for n, parts in enumerate(beginnings)]
    return [np.concatenate(parts) for parts in samples], table

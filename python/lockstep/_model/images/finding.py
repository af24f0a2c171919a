"""Finds out which part of a call's image inputs belongs to which placeholders.

A processor joins the inputs of all images along the first axis. An *entry* is one picture, or one
tile of a picture. It has one index on that axis, except in an input that lists single patches.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lockstep._model.images.image import Image
from lockstep._model.segments import Indices

# The axes of a batch of pictures: the picture, the colour, the height and the width.
_PICTURE_AXES = 4


def find_images(
    tokens: Indices, starts: Indices, placeholder: int, inputs: Mapping[str, Tensor]
) -> dict[int, Image] | None:
    """Return each image by the index of its first token, or None if the inputs leave any doubt.

    Args:
        tokens: The token ids, in the shape [rows, width]. An index counts through all rows.
        starts: The index of each sample's first token.
    """
    flat = tokens.ravel()
    places = np.flatnonzero(flat == placeholder)
    if not (places.size and all(value.ndim and len(value) for value in inputs.values())):
        return None
    # An "end" counts the call's placeholders up to the end of a sample, a run or an entry.
    samples = starts.searchsorted(places, "right")
    sample_ends = _ends(np.diff(samples) > 0)
    run_ends = _ends((np.diff(samples) > 0) | (np.diff(places) > 1))
    by_row = _entries_of_rows(inputs, (tokens == placeholder).any(axis=1))
    inputs = by_row or inputs
    if divided := _divide(inputs, sample_ends, sample_ends if by_row else run_ends):
        entry_ends, input_ends = divided
    elif len(tokens) == len(sample_ends) == 1:  # The only sample has all inputs, as one image.
        entry_ends, input_ends = sample_ends, {n: np.array([len(v)]) for n, v in inputs.items()}
    else:
        return None

    # Entries whose placeholders touch stay together, since a model may treat a run as one image.
    is_last = np.isin(entry_ends, run_ends)
    parts = {
        name: inputs[name].split(np.diff(ends[is_last], prepend=0).tolist())
        for name, ends in input_ends.items()
    }
    images, bounds = {}, np.append(starts, len(flat))
    for number, (first, end) in enumerate(pairwise([0, *entry_ends[is_last]])):
        start, stop, sample = int(places[first]), places[end - 1] + 1, samples[first]
        before, after = flat[bounds[sample - 1] : start][-1:], flat[stop : bounds[sample]][:1]
        own = {name: values[number] for name, values in parts.items()}
        images[start] = Image(flat[start:stop], own, (before, after))
    return images


def _ends(is_boundary: NDArray[np.bool_]) -> Indices:
    """Return where parts end, given whether a part ends between each two neighbours."""
    return np.flatnonzero(np.append(is_boundary, True)) + 1


def _entries_of_rows(
    inputs: Mapping[str, Tensor], has_image: NDArray[np.bool_]
) -> Mapping[str, Tensor] | None:
    """Return the entries of the rows that have images, if each row has one entry.

    Idefics gives each row an entry with any number of pictures, and pads the entries with zeros.
    """
    pictures = [value for value in inputs.values() if value.ndim > _PICTURE_AXES]
    if not pictures or any(len(value) != len(has_image) for value in inputs.values()):
        return None
    if has_image.all():
        return inputs
    if any(value[(~has_image).tolist()].any() for value in pictures):
        return None
    return {name: value[has_image.tolist()] for name, value in inputs.items()}


def _divide(
    inputs: Mapping[str, Tensor], sample_ends: Indices, run_ends: Indices
) -> tuple[Indices, dict[str, Indices]] | None:
    """Return where each entry ends among the placeholders, and on the first axis of each input."""
    count, axes = min(map(len, inputs.values())), sorted(v.ndim for v in inputs.values())
    input_ends = dict.fromkeys(inputs, np.arange(count) + 1)
    # The sizes are given if the entries' numbers of placeholders must be in proportion to them.
    sizes = np.ones(count, int) if axes == [_PICTURE_AXES] else None
    for name in (name for name, value in inputs.items() if len(value) > count):
        totals = (each for each in _grid_sizes(inputs, count) if each.sum() == len(inputs[name]))
        if (sizes := next(totals, None)) is None:
            return None
        input_ends[name] = sizes.cumsum()

    for ends in sample_ends, run_ends:
        if len(ends) == count:
            return ends, input_ends
    # Mistral 3 gives the height and width of each picture, and has a run for each of its lines.
    has_lines = sizes is None and axes == [2, _PICTURE_AXES]
    sizes = next(_grid_sizes(inputs, count), None) if has_lines else sizes
    if sizes is None or sizes.min() < 1:
        return None
    ends, remainders = np.divmod(sizes.cumsum() * run_ends[-1], sizes.sum())
    if has_lines:
        fits = np.isin(sample_ends, ends).all() and np.isin(ends, run_ends).all()
    else:
        fits = np.isin(run_ends, ends).all()
    return (ends, input_ends) if fits and not remainders.any() else None


def _grid_sizes(inputs: Mapping[str, Tensor], count: int) -> Iterator[Indices]:
    """Yield the size of each entry, for each input that may list the sides of the entries."""
    for value in inputs.values():
        if value.ndim == 2 and len(value) == count and not value.is_floating_point():
            yield value.cpu().long().numpy().prod(axis=1)

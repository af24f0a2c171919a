"""Finds out which part of a call's image inputs belongs to which placeholders.

A processor joins the inputs of all images along the first axis. An *entry* is one picture, or one
tile of a picture. It has one index on that axis, except in an input that lists single patches.
"""

from collections.abc import Mapping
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
    if divided := _divide(inputs, places // tokens.shape[1], len(tokens), sample_ends, run_ends):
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


def _divide(
    inputs: Mapping[str, Tensor],
    rows: Indices,
    row_count: int,
    sample_ends: Indices,
    run_ends: Indices,
) -> tuple[Indices, dict[str, Indices]] | None:
    """Return where each entry ends among the placeholders, and on the first axis of each input.

    Args:
        rows: The row of each placeholder.
    """
    count = min(map(len, inputs.values()))
    input_ends = dict.fromkeys(inputs, np.arange(count) + 1)
    # The sizes are given if the entries' numbers of placeholders must be in proportion to them.
    sizes = np.ones(count, int) if [v.ndim for v in inputs.values()] == [_PICTURE_AXES] else None
    for name in (name for name, value in inputs.items() if len(value) > count):
        if (sizes := _patches(inputs, count, len(inputs[name]))) is None:
            return None
        input_ends[name] = sizes.cumsum()

    # Idefics has an entry for each row, which holds any number of pictures or none.
    may_be_by_row = count == row_count and any(v.ndim > _PICTURE_AXES for v in inputs.values())
    if may_be_by_row and len(np.unique(rows)) < row_count:
        return None
    for ends in [sample_ends] if may_be_by_row else [sample_ends, run_ends]:
        if len(ends) == count:
            return ends, input_ends
    if sizes is None:
        return None
    ends, remainders = np.divmod(sizes.cumsum() * len(rows), sizes.sum())
    return (ends, input_ends) if not remainders.any() and np.isin(run_ends, ends).all() else None


def _patches(inputs: Mapping[str, Tensor], count: int, total: int) -> Indices | None:
    """Return each entry's number of patches, if an input has grids with this total size."""
    for value in inputs.values():
        if value.ndim == 2 and len(value) == count and not value.is_floating_point():
            sizes: Indices = value.cpu().long().numpy().prod(axis=1)
            if sizes.sum() == total:
                return sizes
    return None

"""Reads a mask that a model has changed for its images, by asking it about pairs of tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep._model.bounds import Ranges
from lockstep._model.segments import join_ranges

# Takes the indices of the row, the head, the queries and the keys, and says which pairs attend.
MaskFunction = Callable[..., Tensor]

_UNKNOWN_MASK = "its layers need a mask of their own making"


def attends_both_ways(
    mask: MaskFunction, images: Ranges, offsets: Tensor, device: torch.device
) -> bool:
    """Report whether a mask lets the tokens of each image see the later tokens of that image.

    Args:
        images: The ranges of the packed row that hold images.
        offsets: Where the segments of the row begin, and then where the last one ends.

    Raises:
        NotImplementedError: If some other token sees a later one.
    """
    bounds = np.array(offsets.tolist())
    # The model takes the packed row for one sample, so what it says of two segments has no meaning.
    queries = np.setdiff1d(np.arange(bounds[-1]), bounds - 1)
    indices = torch.from_numpy(queries).to(device)
    seeing = queries[_ask(mask, indices, indices + 1).cpu().numpy()]
    inside = join_ranges((start, stop - start - 1) for start, stop in images)
    if seeing.size and not np.array_equal(seeing, np.intersect1d(inside, queries)):
        raise NotImplementedError(_UNKNOWN_MASK)
    return bool(seeing.size)


def has_window(mask: MaskFunction, size: int | None, device: torch.device) -> bool:
    """Report whether a mask has a sliding window of a size, which Gemma adds without naming it.

    Raises:
        NotImplementedError: If the mask hides earlier tokens in any other way.
    """
    if not size:
        raise NotImplementedError(_UNKNOWN_MASK)
    keys = torch.arange(2 * size, device=device)
    query = keys[-1:].expand_as(keys)
    is_seen = _ask(mask, query.as_subclass(_AnyIndex), keys.as_subclass(_AnyIndex)).tolist()
    if not (all(is_seen[size:]) and len(set(is_seen[:size])) == 1):
        raise NotImplementedError(_UNKNOWN_MASK)
    return not is_seen[0]


def require_window_in_images(
    mask: MaskFunction, images: Ranges, size: int, device: torch.device
) -> None:
    """Raise a NotImplementedError if an image's tokens see earlier ones beyond a sliding window.

    No check would show this, unless its own image were larger than the window.
    """
    if starts := [start for start, stop in images if stop - start > size]:
        keys = torch.tensor(starts, device=device)
        if _ask(mask, keys + size, keys).any():
            raise NotImplementedError(
                f"the model lets an image see past its window of {size} tokens"
            )


def _ask(mask: MaskFunction, queries: Tensor, keys: Tensor) -> Tensor:
    zeros = torch.zeros(len(queries), dtype=torch.int64, device=queries.device)
    return mask(zeros, zeros, queries, keys)


class _AnyIndex(Tensor):
    """Indices of tokens that may lie beyond the packed row, as those of a split sample do.

    A mask that looks such a token up in a table of the row's images finds -1, which means no image.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and not isinstance(args[0], cls):
            return args[0].new_full(args[1][-1].shape, -1)
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

"""Reduces data, such as numbers, arrays and containers, to bytes that can be hashed."""

import array
import datetime
import decimal
import itertools
import os
import random
import re
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

# A larger container is sampled and summed, so that a snapshot stays quick.
_MAX_ITEMS = 500

_SCALARS = (
    *(bool, int, float, complex, str, bytes, range, slice, os.PathLike, np.generic),
    *(datetime.date, datetime.timedelta, decimal.Decimal),
)
_COLLECTIONS = (list, tuple, deque, set, frozenset, dict)
# The model also draws from the global generators, so a change in them says nothing of the stream.
_GLOBAL_GENERATORS = {id(draw.__self__) for draw in (random.random, np.random.random)}  # type: ignore[attr-defined]


class Contents(NamedTuple):
    """What a value holds.

    Attributes:
        data: The bytes to hash.
        children: The values within it that are still to be inspected.
    """

    data: bytes | memoryview = b""
    children: Sequence[Any] = ()


def is_ignored(value: Any) -> bool:
    """Report whether a value is left out of a snapshot.

    None is left out so that loading a tokenizer on first use is not mistaken for state.
    """
    return value is None or id(value) in _GLOBAL_GENERATORS


def is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS)


def as_bytes(value: Any) -> bytes:
    """Return the text of a value. Integers are in hex, because Python limits decimal digits."""
    return ascii(hex(value) if isinstance(value, int) else value).encode()


def contents_of(value: Any) -> Contents | None:
    """Return the contents of an array, a container or a random generator, and otherwise None."""
    match value:
        case itertools.count():
            return Contents(as_bytes(value))
        case re.Pattern():
            # Alternatives that were joined from a set have another order in each process.
            return Contents(as_bytes(sorted(value.pattern)))
        case random.SystemRandom():
            return Contents()
        case random.Random():
            return Contents(as_bytes(value.getstate()))
        case np.random.Generator():
            return Contents(children=[value.bit_generator.state])
        case np.random.RandomState() | torch.Generator():
            return Contents(children=[value.get_state()])
        case torch.Tensor():
            if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
                return Contents()
            return Contents(value.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        case np.memmap():
            return Contents(as_bytes(value.shape))
        case np.ndarray() if value.dtype.hasobject:
            return Contents(children=[value.tolist()])
        case np.ndarray() | bytearray() | array.array():
            return Contents(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return _collection_contents(value) if isinstance(value, _COLLECTIONS) else None


def _collection_contents(collection: Any) -> Contents:
    is_dict, is_ordered = isinstance(collection, dict), isinstance(collection, Sequence)
    # Copying is atomic, whereas iterating would fail if another thread added an item.
    items: list[Any] = list(dict.items(collection) if is_dict else collection)
    data = as_bytes(len(items))
    if len(items) > _MAX_ITEMS:
        values = [value for _, value in items] if is_dict else items
        data += as_bytes(sum(value for value in values if isinstance(value, int)))
        data += as_bytes(min((value for value in values if isinstance(value, str)), default=""))
        items = items[:: -(-len(items) // _MAX_ITEMS)] if is_ordered else []
    elif is_dict:
        items = list(itertools.chain(*sorted(items, key=lambda pair: ascii(pair[0]))))
    elif not is_ordered:
        items.sort(key=ascii)
    if set(map(type, items)) <= {int, float, str}:
        return Contents(data + as_bytes(items))
    return Contents(data, items)

"""Attention for many short samples, where a call for each would cost more than its work.

Samples of like lengths are padded to a rectangle, for the attention alone, and the model's own
attention function takes each rectangle in one call.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lockstep._model.attention.call import AttentionCall
from lockstep._model.segments import Places
from lockstep._upstream.transformers import eager_attention, registered_attention


@dataclass(frozen=True)
class _Rectangle:
    """The index of each query and of each key, by sample. Padding repeats a sample's last one."""

    queries: Tensor
    keys: Tensor
    mask: Tensor | None


def attention_in_rectangles(call: AttentionCall) -> Tensor:
    name = "rectangles", call.window, call.needs_eager, call.query.dtype, call.query.device
    rectangles, order = call.seen.kept(name, partial(_plan, call))
    own = eager_attention(call.layer) if call.needs_eager else registered_attention("sdpa")

    def take(states: Tensor, index: Tensor) -> Tensor:
        taken: Tensor = states[0].transpose(0, 1).index_select(0, index.flatten())
        return taken.view(*index.shape, *taken.shape[1:]).transpose(1, 2)

    outputs = []
    for each in rectangles:
        key, value = take(call.key, each.keys), take(call.value, each.keys)
        output = own(
            call.layer, take(call.query, each.queries), key, value, each.mask, **call.options
        )
        outputs.append(output[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, order)[None]


def _plan(call: AttentionCall) -> tuple[list[_Rectangle], Tensor]:
    """Return the rectangles, and where each query's output is among all of theirs."""
    asking, seen = np.array(call.queries.lengths), np.array(call.seen.lengths)
    classes = np.log2(seen.max() / seen).astype(int)  # so that padding at most doubles the keys
    rectangles, order, used = [], np.empty(asking.sum(), np.int64), 0
    for members in (np.flatnonzero(classes == number) for number in np.unique(classes)):
        queries, keys = (_padded_ranges(lengths, members) for lengths in (asking, seen))
        is_real = np.arange(queries.shape[1]) < asking[members, None]
        order[queries[is_real]] = used + np.flatnonzero(is_real)
        used += queries.size

        on_device = partial(torch.as_tensor, device=call.query.device)
        # A sample's last query is also its last key.
        own_keys = on_device(queries - queries[:, :1] + (seen - asking)[members, None])
        index = call.keys.index[on_device(keys)] if call.keys else on_device(keys)
        rectangles.append(
            _Rectangle(on_device(queries), index, _mask(call, own_keys, keys.shape[1]))
        )
    return rectangles, torch.as_tensor(order, device=call.query.device)


def _padded_ranges(lengths: Places, members: Places) -> Places:
    starts, own = (lengths.cumsum() - lengths)[members, None], lengths[members, None]
    return np.asarray(starts + np.minimum(np.arange(own.max()), own - 1))


def _mask(call: AttentionCall, own_keys: Tensor, width: int) -> Tensor | None:
    """Return the mask for queries whose own keys have these numbers within their samples."""
    if not (call.keys or call.window or call.needs_eager):
        return None  # The causal kernel hides the padding, which follows each sample.
    own, keys = own_keys[:, None, :, None], torch.arange(width, device=own_keys.device)
    seen = keys <= own
    if window := call.window:
        seen &= keys >= own - own % window.size if window.chunked else keys > own - window.size
    if not call.needs_eager:
        return seen
    dtype = call.query.dtype
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)

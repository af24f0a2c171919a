"""Attention for many short samples, where one call for each would cost more than the arithmetic.

Samples of similar lengths are padded into a *rectangle*, which is an ordinary padded batch. The
model's own attention function computes each rectangle in one call. No other layer sees the padding.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lockstep._model.attention.by_sample import attend_densely
from lockstep._model.attention.call import AttentionCall
from lockstep._model.segments import Indices


@dataclass(frozen=True)
class _Rectangle:
    """Some samples of similar lengths. A sample is padded by repeating its last token.

    Attributes:
        queries: The index of each query in the packed row, with a row for each sample.
        keys: The index of each key, in the same form.
        mask: The attention mask, or None if the causal kernel needs none.
    """

    queries: Tensor
    keys: Tensor
    mask: Tensor | None


def attention_in_rectangles(call: AttentionCall) -> Tensor:
    """Compute a call as a few padded batches, and return the outputs as a packed row."""
    kind = call.window, call.bidirectional, call.needs_eager, call.query.dtype, call.query.device
    rectangles, order = call.key_bounds.cached(("rectangles", *kind), partial(_plan, call))
    outputs = []
    for rectangle in rectangles:
        query = _gather(call.query, rectangle.queries)
        key, value = _gather(call.key, rectangle.keys), _gather(call.value, rectangle.keys)
        output = attend_densely(replace(call, query=query, key=key, value=value), rectangle.mask)
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, order)[None]


def _gather(states: Tensor, indices: Tensor) -> Tensor:
    """Return the states at some indices, in the shape [samples, heads, tokens, size]."""
    taken: Tensor = states[0].transpose(0, 1).index_select(0, indices.flatten())
    return taken.view(*indices.shape, *taken.shape[1:]).transpose(1, 2)


def _plan(call: AttentionCall) -> tuple[list[_Rectangle], Tensor]:
    """Return the rectangles, and the index of each query's output among all their outputs."""
    query_counts = np.array(call.query_bounds.lengths)
    key_counts = np.array(call.key_bounds.lengths)
    on_device = partial(torch.as_tensor, device=call.query.device)
    visible_keys = np.stack(call.visible_keys())
    # Samples share a rectangle if padding at most doubles their keys.
    classes = np.log2(key_counts.max() / key_counts).astype(int)
    rectangles, order, used = [], np.empty(query_counts.sum(), np.int64), 0
    for members in (np.flatnonzero(classes == number) for number in np.unique(classes)):
        queries, keys = (_padded_ranges(counts, members) for counts in (query_counts, key_counts))
        is_real = np.arange(queries.shape[1]) < query_counts[members, None]
        order[queries[is_real]] = used + np.flatnonzero(is_real)
        used += queries.size

        mask = _mask(call, visible_keys[:, queries], keys.shape[1])
        key_indices = on_device(keys)
        if call.segment_keys:
            key_indices = call.segment_keys.indices[key_indices]
        rectangles.append(_Rectangle(on_device(queries), key_indices, mask))
    return rectangles, on_device(order)


def _padded_ranges(lengths: Indices, members: Indices) -> Indices:
    """Return a row of indices for each member among samples that lie end to end."""
    starts, own = (lengths.cumsum() - lengths)[members, None], lengths[members, None]
    return np.asarray(starts + np.minimum(np.arange(own.max()), own - 1))


def _mask(call: AttentionCall, visible_keys: Indices, width: int) -> Tensor | None:
    """Return a rectangle's mask, given the columns at which each query's keys start and stop."""
    if not (call.segment_keys or call.window or call.bidirectional or call.needs_eager):
        return None  # Padding follows each sample, so the causal kernel hides it.
    first, stop = torch.as_tensor(visible_keys, device=call.query.device)[:, :, None, :, None]
    keys = torch.arange(width, device=first.device)
    visible: Tensor = (first <= keys) & (keys < stop)
    if not call.needs_eager:
        return visible
    dtype = call.query.dtype
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)

"""Runs the model's own attention function on one sample at a time.

Soft caps, sinks and anything else that the function does stay exactly as they are. A segment is
treated as a sample that has more keys than queries, because the keys of its ancestors come first.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from lockstep._model.attention.call import AttentionCall, group_heads, ungroup_heads
from lockstep._model.attention.recomputing import recomputed
from lockstep._upstream.transformers import eager_attention, registered_attention

# A sample that needs a mask is computed in blocks of queries, so that each block can skip the keys
# that none of its queries sees. Smaller blocks skip more keys, but on a CPU the extra calls cost
# more than that saves. These are the limits on a block's queries, and the usual number of blocks
# within the keys that one query sees.
_SMALLEST_BLOCK, _LARGEST_BLOCK, _BLOCKS_IN_REACH = 256, 1024, 8
# Eager attention holds all of a block's scores at once. A block has fewer queries than usual, down
# to the second number, if it would otherwise have more scores than the first.
_MOST_SCORES, _SMALLEST_EAGER_BLOCK = 2**27, 32


def attend_by_sample(call: AttentionCall) -> Tensor:
    """Compute any call exactly. The faster kernels are tested against this function."""
    key, value = call.keys_and_values()
    queries, keys = call.query_bounds.lengths, call.key_bounds.lengths
    reach = call.key_bounds.longest  # This is the most keys that one query sees.
    if call.window and call.window.chunked:
        queries, keys = _split_into_chunks(queries, keys, call.window.size)
    elif call.window:
        reach = call.window.size
    states = call.query.split(queries, 2), key.split(keys, 2), value.split(keys, 2)
    samples = zip(*states, accumulate(queries, initial=0), strict=False)
    blocks = (block for sample in samples for block in _blocks(call, *sample, reach))
    return torch.cat([_attend(call, *block) for block in blocks], dim=1)


def attend_densely(call: AttentionCall, mask: Tensor | None) -> Tensor:
    """Call transformers' attention function on a call's states, which may be a padded batch.

    A model with soft caps or sinks cannot use ``sdpa``. Its scores are computed again in the
    backward pass, because keeping them would take memory quadratic in a sample's length.
    """
    kernel = partial(_with_mask, mask)
    return recomputed(kernel, call) if call.has_caps_or_sinks else kernel(call)


def _with_mask(mask: Tensor | None, call: AttentionCall) -> Tensor:
    attend = eager_attention(call.layer) if call.needs_eager else registered_attention("sdpa")
    output: Tensor = attend(call.layer, call.query, call.key, call.value, mask, **call.options)[0]
    return output


def _split_into_chunks(
    queries: list[int], keys: list[int], size: int
) -> tuple[list[int], list[int]]:
    """Return the numbers of queries and keys in each chunk, which attends like a whole sample."""
    chunk_queries, chunk_keys = [], []
    for query_count, key_count in zip(queries, keys, strict=True):
        for start in range(0, key_count, size):
            chunk_keys.append(min(size, key_count - start))
            # A segment's visible ancestors all lie in its first chunk, and have no queries.
            chunk_queries.append(chunk_keys[-1] - (0 if start else key_count - query_count))
    return chunk_queries, chunk_keys


def _blocks(
    call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, offset: int, reach: int
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Split a sample's queries into blocks, and yield each with its keys, values and mask.

    ``offset`` is the index of the sample's first query in the packed row.
    """
    start, end = key.shape[2] - query.shape[2], offset + query.shape[2]
    ranges = {  # The keys at which each range of this sample starts and stops.
        max(first, offset) - offset + start: min(stop, end) - offset + start
        for first, stop in call.bidirectional
        if first < end and stop > offset
    }
    if not (start or ranges or call.needs_eager) and reach >= key.shape[2]:
        yield query, key, value, None  # The causal kernel skips the hidden keys by itself.
        return
    size = min(max(_SMALLEST_BLOCK, reach // _BLOCKS_IN_REACH), _LARGEST_BLOCK)
    if call.needs_eager:
        size = min(size, max(_MOST_SCORES // (reach * query.shape[1]), _SMALLEST_EAGER_BLOCK))
    edges = sorted({start, key.shape[2], *ranges, *ranges.values()})
    runs = query.split([stop - first for first, stop in pairwise(edges)], dim=2)
    dtype = call.query.dtype if call.needs_eager else call.dtype
    for edge, run in zip(edges, runs, strict=False):
        for queries in run.split(size, dim=2):
            count, first = queries.shape[2], max(start - reach + 1, 0)
            stop = ranges.get(edge, start + count)
            if edge in ranges:
                mask = call.masks.bidirectional_mask(
                    count, stop - first, start - reach + 1 - first, dtype, query.device
                )
            else:
                mask = _mask(call, size, reach, count, stop - first)
            yield queries, key[:, :, first:stop], value[:, :, first:stop], mask
            start += count


def _mask(call: AttentionCall, block: int, reach: int, queries: int, keys: int) -> Tensor:
    """Return the mask for consecutive queries, the last of which belongs to the last key."""
    # A GPU's fused kernels fail on a slice of a mask, because its address may not be aligned.
    fused = not (call.query.is_cpu or call.needs_eager)
    if fused and keys <= reach:
        return causal_lower_right(queries, keys)
    dtype = call.query.dtype if call.needs_eager else call.dtype
    corner = call.masks.mask(block, reach, dtype, call.query.device)[..., -queries:, -keys:]
    return call.masks.aligned_copy(corner, reach) if fused else corner


def _attend(
    call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    if call.needs_eager or mask is None:
        return attend_densely(replace(call, query=query, key=key, value=value), mask)

    # transformers' sdpa computes the same, but given a mask it copies the keys for each head.
    states = group_heads(*(s.to(call.dtype) for s in (query, key, value)))
    return ungroup_heads(
        nn.functional.scaled_dot_product_attention(*states, mask, call.dropout, scale=call.scale)
    )

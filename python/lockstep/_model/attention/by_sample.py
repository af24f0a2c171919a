"""Runs the model's own attention function on one sample at a time.

Soft caps, sinks and whatever else that function does stay exactly as they are. A segment is a
sample with more keys than queries: the keys of its ancestors come first.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from lockstep._model.attention.call import AttentionCall
from lockstep._upstream.transformers import eager_attention, registered_attention

# The fewest and the most queries in a block, where a sample is cut up to skip keys that are masked
# anyway. Smaller blocks skip more, but on a CPU lose that again to the calls.
_BLOCK, _LARGEST_BLOCK = 256, 1024


def attend_by_sample(call: AttentionCall) -> Tensor:
    key, value = call.lined_up()
    asking, seen, reach = call.queries.lengths, call.seen.lengths, call.seen.longest
    if call.window and call.window.chunked:
        asking, seen = _by_chunk(asking, seen, call.window.size)
    elif call.window:
        reach = call.window.size
    samples = zip(
        call.query.split(asking, 2), key.split(seen, 2), value.split(seen, 2), strict=True
    )
    blocks = (block for sample in samples for block in _blocks(call, *sample, reach))
    return torch.cat([_attend(call, *block) for block in blocks], dim=1)


def _by_chunk(queries: list[int], keys: list[int], size: int) -> tuple[list[int], list[int]]:
    """Divide samples into chunks, each of which is as good as a sample."""
    chunks = [
        (min(size, seen - start) - (0 if start else seen - asking), min(size, seen - start))
        for asking, seen in zip(queries, keys, strict=True)
        for start in range(0, seen, size)
    ]
    return [asking for asking, _ in chunks], [seen for _, seen in chunks]


def _blocks(
    call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, reach: int
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Cut a sample's queries into blocks, each with the keys that it can see and a mask."""
    start = key.shape[2] - query.shape[2]
    if not (start or call.needs_eager) and reach >= key.shape[2]:
        yield query, key, value, None  # the causal kernel skips what it can by itself
        return
    size = min(max(_BLOCK, reach // 8), _LARGEST_BLOCK)
    for queries in query.split(size, dim=2):
        first, stop = max(start - reach + 1, 0), start + queries.shape[2]
        mask = _mask(call, size, reach, stop - start, stop - first)
        yield queries, key[:, :, first:stop], value[:, :, first:stop], mask
        start = stop


def _mask(call: AttentionCall, block: int, reach: int, queries: int, keys: int) -> Tensor:
    """Return the mask of some consecutive queries, the last of which is also the last key."""
    # A GPU's fused kernels fail on a slice of a mask, since its address may not be aligned.
    fused = not (call.query.is_cpu or call.needs_eager)
    if fused and keys <= reach:
        return causal_lower_right(queries, keys)
    dtype = call.query.dtype if call.needs_eager else call.dtype
    corner = call.seen.mask(block, reach, dtype, call.query.device)[..., -queries:, -keys:]
    return call.seen.aligned(corner, reach) if fused else corner


def _attend(
    call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    if call.needs_eager or mask is None:
        own = eager_attention(call.layer) if call.needs_eager else registered_attention("sdpa")
        output: Tensor = own(call.layer, query, key, value, mask, **call.options)[0]
        return output

    # This is what transformers' sdpa computes. Given a mask, that copies the keys for each head.
    query, key, value = (states.to(call.dtype) for states in (query, key, value))
    grouped = query[0].unflatten(0, (key.shape[1], -1))
    key, value = (s.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for s in (key, value))
    output = nn.functional.scaled_dot_product_attention(
        grouped, key, value, mask, call.dropout, scale=call.scale
    )
    return output.flatten(0, 1).transpose(0, 1)[None]

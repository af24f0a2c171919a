"""Attention on a CPU, with one call of a kernel for each block of consecutive queries.

The CPU's causal kernel works in tiles of 512 keys, so it scores all pairs of a shorter sample and
discards half. A call for each segment would also be too small in a tree of many short segments.
Blocks avoid both losses: a long segment is divided into several blocks, and short segments share
one. ``block_plan`` chooses the blocks. A block's keys are gathered again in the backward pass, so
no copy of a shared prefix is held in between.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.attention.block_plan import Block, plan_blocks
from lockstep._model.attention.call import AttentionCall
from lockstep._upstream.torch.attention import cpu_flash_backward, cpu_flash_forward


def attention_in_blocks(call: AttentionCall) -> Tensor:
    """Compute a call block by block. Queries that are not wanted get an output of zeros."""
    query, key, value = (states.to(call.dtype) for states in (call.query, call.key, call.value))
    wanted, query = call.wanted_queries, query[0].transpose(0, 1)
    kind = query.shape, key.shape, call.dtype, None if wanted is None else wanted.tobytes()
    blocks = call.key_bounds.cached(
        ("blocks", call.bidirectional, *kind), partial(plan_blocks, call)
    )
    if wanted is None:
        output: Tensor = _InBlocks.apply(query, key, value, blocks, call.scale)
        return output[None]
    indices = torch.from_numpy(wanted)
    output = _InBlocks.apply(query.index_select(0, indices), key, value, blocks, call.scale)
    return query.new_zeros(query.shape).index_copy_(0, indices, output)[None]


class _InBlocks(torch.autograd.Function):
    """The queries and the output have the shape [tokens, heads, size]."""

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: Sequence[Block],
        scale: float | None,
    ) -> Tensor:
        queries, output = _by_key_head(query, key).contiguous(), query.new_empty(query.shape)
        outputs = _by_key_head(output, key)
        sum_dtype = torch.promote_types(query.dtype, torch.float32)
        log_sums = torch.empty(queries.shape[:-1], dtype=sum_dtype, device="cpu")
        for block in blocks:
            states = _rows(queries, block), _keys(key, block), _keys(value, block)
            part, log_sum = cpu_flash_forward(*states, mask=_mask(block), scale=scale)
            _set_rows(outputs, block, part)
            _set_rows(log_sums, block, log_sum)
        context.save_for_backward(queries, key, value, output, log_sums)
        context.blocks, context.scale = blocks, scale
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, key, value, output, log_sums = context.saved_tensors
        incoming, outputs = (_by_key_head(s, key).contiguous() for s in (gradients[0], output))
        of_query = torch.empty_like(output)
        of_queries = _by_key_head(of_query, key)
        totals = [torch.zeros_like(states, dtype=log_sums.dtype) for states in (key, value)]
        for block in context.blocks:
            states = _rows(queries, block), _keys(key, block), _keys(value, block)
            results = _rows(outputs, block), _rows(log_sums, block)
            of_block, *shares = cpu_flash_backward(
                _rows(incoming, block), *states, *results, mask=_mask(block), scale=context.scale
            )
            _set_rows(of_queries, block, of_block)
            for total, share in zip(totals, shares, strict=True):
                _add_to_keys(total, block, share)
        return of_query, *(total.to(key.dtype) for total in totals), None, None


def _by_key_head(states: Tensor, key: Tensor) -> Tensor:
    """View [tokens, heads, size] as [1, key heads, tokens, heads for each key head, size]."""
    grouped: Tensor = states.unflatten(1, (key.shape[1], -1))
    return grouped.transpose(0, 1)[None]


def _rows(states: Tensor, block: Block) -> Tensor:
    """Return a block's queries. The heads that share a key head count as further queries of it."""
    return states[:, :, block.queries].flatten(2, 3)


def _set_rows(states: Tensor, block: Block, rows: Tensor) -> None:
    states[:, :, block.queries] = rows.unflatten(2, (-1, states.shape[3]))


def _keys(states: Tensor, block: Block) -> Tensor:
    spans = [states[:, :, span] for span in block.keys]
    return torch.cat(spans, dim=2) if len(spans) > 1 else spans[0]


def _add_to_keys(total: Tensor, block: Block, values: Tensor) -> None:
    parts = values.split_with_sizes([span.stop - span.start for span in block.keys], dim=2)
    for span, part in zip(block.keys, parts, strict=True):
        total[:, :, span].add_(part)


def _mask(block: Block) -> Tensor:
    return nn.functional.pad(block.mask, (block.unmasked, 0)) if block.unmasked else block.mask

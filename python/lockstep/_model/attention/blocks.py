"""Attention on a CPU, with one call of a kernel for each block of consecutive queries.

The CPU's causal kernel works in tiles of 512 keys, so it scores all pairs of a shorter sample and
discards half. A call for each segment would also be too small in a tree of many short segments.
Blocks avoid both losses: a long segment is divided into several blocks, and short segments share
one. ``block_plan`` chooses the blocks. A block's keys are gathered again in the backward pass, so
no copy of a shared prefix is held in between.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from lockstep._model.attention.block_plan import Block, plan_blocks
from lockstep._model.attention.call import AttentionCall
from lockstep._model.attention.capped import capped_backward, capped_forward
from lockstep._model.attention.explicit import ExplicitKernel, states_by_token
from lockstep._upstream.torch.attention import cpu_flash_backward, cpu_flash_forward


def attention_in_blocks(call: AttentionCall) -> Tensor:
    """Compute a call block by block. Queries that are not wanted get an output of zeros."""
    kernel, (query, key, value) = InBlocks(call), states_by_token(call)
    if call.wanted_queries is None:
        return kernel(query, key, value, call.sinks)[None]
    indices = torch.from_numpy(call.wanted_queries)
    output = kernel(query.index_select(0, indices), key, value, call.sinks)
    return output.new_zeros(len(query), *output.shape[1:]).index_copy_(0, indices, output)[None]


class InBlocks(ExplicitKernel):
    """The blocks of one call. The kernel takes only the wanted queries."""

    def __init__(self, call: AttentionCall) -> None:
        super().__init__(call)
        wanted = None if call.wanted_queries is None else call.wanted_queries.tobytes()
        kind = call.query.shape, call.key.shape, call.dtype, call.window, call.bidirectional, wanted
        self._blocks = call.key_bounds.cached(("blocks", *kind), partial(plan_blocks, call))
        self._attend: Callable[..., tuple[Tensor, ...]] = cpu_flash_forward
        self._differentiate: Callable[..., tuple[Tensor, ...]] = cpu_flash_backward
        if call.is_capped:
            self._attend = partial(capped_forward, cap=call.options["softcap"])
            self._differentiate = partial(capped_backward, cap=call.options["softcap"])

    def _forward(self, *states: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = states[0], _by_head(states[1]), _by_head(states[2])
        output = query.new_empty(query.shape)
        sum_dtype = torch.promote_types(query.dtype, torch.float32)
        log_sums = query.new_empty(query.shape[:-1], dtype=sum_dtype)
        queries = _by_key_head(query, key).contiguous()
        results = _by_key_head(output, key), _by_key_head(log_sums, key)
        for block in self._blocks:
            own = _rows(queries, block), _keys(key, block), _keys(value, block)
            parts = self._attend(*own, mask=_mask(block), scale=self.scale)
            for result, part in zip(results, parts, strict=True):
                _set_rows(result, block, part)
        return output, log_sums

    def _backward(self, *tensors: Tensor, log_sums: Tensor) -> tuple[Tensor, ...]:
        gradient, query, key, value, output = tensors
        key, value = _by_head(key), _by_head(value)
        incoming, queries, outputs, log_sums = (
            _by_key_head(tensor, key).contiguous() for tensor in (gradient, query, output, log_sums)
        )
        of_query = query.new_empty(query.shape)
        of_queries = _by_key_head(of_query, key)
        totals = [torch.zeros_like(states, dtype=log_sums.dtype) for states in (key, value)]
        for block in self._blocks:
            states = _rows(queries, block), _keys(key, block), _keys(value, block)
            results = _rows(outputs, block), _rows(log_sums, block)
            of_block, *shares = self._differentiate(
                _rows(incoming, block), *states, *results, mask=_mask(block), scale=self.scale
            )
            _set_rows(of_queries, block, of_block)
            for total, share in zip(totals, shares, strict=True):
                _add_to_keys(total, block, share)
        return of_query, *(total[0].transpose(0, 1).to(key.dtype) for total in totals)


def _by_head(states: Tensor) -> Tensor:
    """View [tokens, heads, size] as [1, heads, tokens, size]."""
    return states.transpose(0, 1)[None]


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

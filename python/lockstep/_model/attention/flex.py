"""Attention with a soft cap on a GPU, by FlexAttention. PyTorch's flash attention has no soft cap.

Among the keys of ``AttentionCall.keys_and_values``, each query sees one range. That holds with
windows, chunks and bidirectional ranges too, so one mask function serves every call, and the kernel
is not compiled again for another batch.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from lockstep._model.attention.by_sample import attend_by_sample
from lockstep._model.attention.call import AttentionCall
from lockstep._model.segments import Indices
from lockstep._upstream.torch.attention import independent_sizes, is_under_dispatch_mode

# The side of a block of the mask. The queries and the keys are padded to a multiple of it, and to
# at least two blocks, because other lengths would each compile a kernel of their own.
_BLOCK = 128


def attention_with_soft_cap(call: AttentionCall) -> Tensor:
    """Compute all samples in one call of FlexAttention."""
    states = (each.to(call.dtype) for each in (call.query, call.key, call.value))
    output: Tensor = _Recomputed.apply(call.without_states(), *states)
    return output


class _Recomputed(torch.autograd.Function):
    """Runs the forward pass again within the backward pass, which costs about a quarter more.

    Autograd then holds no padded states and no copies of keys. Nor does the caller's graph have a
    compiled function in it, which would refuse ``retain_graph=True``, and would be compiled again
    for each set of states that need gradients.
    """

    @staticmethod
    def forward(context: Any, layout: AttentionCall, *states: Tensor) -> Tensor:
        context.save_for_backward(*states)
        context.layout = layout
        return _output(layout, *(each.detach() for each in states))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        states = [each.detach().requires_grad_() for each in context.saved_tensors]
        with torch.enable_grad():
            output = _output(context.layout, *states)
        return None, *torch.autograd.grad(output, states, gradients)


def _output(layout: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    call = replace(layout, query=query, key=key, value=value)
    device, cap = query.device, call.options["softcap"]
    scale = query.shape[-1] ** -0.5 if call.scale is None else call.scale
    kind = "flex", call.window, call.bidirectional, device
    mask = call.key_bounds.cached(kind, partial(_block_mask, call))
    factors = call.key_bounds.cached(
        ("cap", scale, cap, device),
        lambda: [torch.full((), x, dtype=torch.float32, device=device) for x in (scale / cap, cap)],
    )
    with torch.autocast(device.type, enabled=False), independent_sizes():
        states = map(_padded, (query, *call.keys_and_values()))
        output = _compiled(_attend, "inductor")(*states, mask, *factors)
        if output is None:
            return attend_by_sample(call)
    return output.transpose(1, 2)[:, : query.shape[2]]


def compiler_is_on() -> bool:
    """Report whether ``torch.compile`` would compile a function that is called now.

    It would not under the stance ``force_eager``, or under a ``TorchDispatchMode``. Some releases
    never compile a function that was once called under such a mode, so none is called there.
    """
    return not is_under_dispatch_mode() and _compiled(_is_compiled, "eager")() is not None


@cache
def _compiled(function: Callable[..., Tensor | None], backend: str) -> Callable[..., Tensor | None]:
    return torch.compile(function, backend=backend, dynamic=True)


def _is_compiled() -> Tensor | None:
    return torch.empty(0, device="cpu") if torch.compiler.is_compiling() else None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, inner: Tensor, cap: Tensor
) -> Tensor | None:
    """Return the output, or None if the compiler has reached its limit on compiling again."""
    if not torch.compiler.is_compiling():
        return None  # FlexAttention would hold the scores of all pairs in the row.

    def capped(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (score * inner).tanh() * cap

    output = flex_attention(query, key, value, capped, mask, scale=1.0, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output


def _padded_length(length: int) -> int:
    return max(length + -length % _BLOCK, 2 * _BLOCK)


def _padded(states: Tensor) -> Tensor:
    """Pad the tokens of some states. The result always has the same order in memory."""
    missing = _padded_length(states.shape[2]) - states.shape[2]
    by_token = nn.functional.pad(states.squeeze(0).transpose(0, 1), (0, 0, 0, 0, 0, missing))
    return by_token.contiguous()[None].transpose(1, 2)


def _block_mask(call: AttentionCall) -> BlockMask:
    """Make the mask from each query's range of keys, without looking at single pairs."""
    queries = _padded_length(call.query.shape[2])
    keys = _padded_length(sum(call.key_bounds.lengths))
    offsets = np.cumsum([0, *call.key_bounds.lengths[:-1]]).repeat(call.query_bounds.lengths)
    first, stop = (
        np.pad(offsets + ends, (0, queries - len(ends)), "edge") for ends in call.visible_keys()
    )
    firsts, stops = first.reshape(-1, _BLOCK, 1), stop.reshape(-1, _BLOCK, 1)
    starts = np.arange(0, keys, _BLOCK)
    some = (firsts.min(1) < starts + _BLOCK) & (starts < stops.max(1))
    every = (firsts.max(1) <= starts) & (starts + _BLOCK <= stops.min(1))

    def on_device(array: Indices) -> Tensor:
        return torch.from_numpy(array.astype(np.int32)).to(call.query.device, non_blocking=True)

    # For each block of queries: the number of blocks of keys, and a list that begins with those.
    partly, partly_at, fully, fully_at = (
        on_device(array)[None, None]
        for blocks in (some & ~every, every)
        for array in (blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable"))
    )
    first_key, stop_key = on_device(first), on_device(stop)

    def is_visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (first_key[row] <= column) & (column < stop_key[row])

    return BlockMask.from_kv_blocks(partly, partly_at, fully, fully_at, _BLOCK, is_visible)

"""Attention for segments on a CPU, which copies no keys and needs no mask.

A segment attends to itself and to each of its ancestors in separate calls of a kernel. The results
are then averaged, with the sums of their exponentiated scores as weights, as in Ring Attention (Liu
et al., 2023). If the kernel's backward pass is given the merged output and the merged sums, it
returns exactly the share of the gradient that belongs to its part.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep._model.attention.call import AttentionCall, group_heads, ungroup_heads
from lockstep._model.segments import AttentionPart
from lockstep._upstream.torch.attention import cpu_flash_backward, cpu_flash_forward


def attention_in_parts(call: AttentionCall) -> Tensor:
    """Compute each part of the segments' attention separately, and merge the results."""
    assert call.segment_keys
    states = group_heads(*(s.to(call.dtype) for s in (call.query, call.key, call.value)))
    return ungroup_heads(_InParts.apply(*states, call.segment_keys.parts, call.scale))


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        parts: Sequence[AttentionPart],
        scale: float | None,
    ) -> Tensor:
        sum_dtype = torch.promote_types(query.dtype, torch.float32)
        output = torch.zeros(query.shape, dtype=sum_dtype)
        log_sums = torch.full(query.shape[:3], -torch.inf, dtype=sum_dtype)
        for queries, keys, causal in parts:
            states = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            part, log_sum = cpu_flash_forward(*states, causal=causal, scale=scale)
            merged = torch.logaddexp(log_sums[:, :, queries], log_sum)
            output[:, :, queries].lerp_(part.to(sum_dtype), (log_sum - merged).exp()[..., None])
            log_sums[:, :, queries] = merged
        output = output.to(query.dtype)
        context.save_for_backward(query, key, value, output, log_sums)
        context.parts, context.scale = parts, scale
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = context.saved_tensors
        totals = [torch.zeros(states.shape, dtype=log_sums.dtype) for states in (query, key, value)]
        for queries, keys, causal in context.parts:
            states = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            results = output[:, :, queries], log_sums[:, :, queries]
            shares = cpu_flash_backward(
                gradients[0][:, :, queries], *states, *results, causal=causal, scale=context.scale
            )
            for total, where, share in zip(totals, (queries, keys, keys), shares, strict=True):
                total[:, :, where] += share
        return *(total.to(query.dtype) for total in totals), None, None

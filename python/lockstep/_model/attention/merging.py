"""Attention for segments on a CPU, which copies no keys and needs no mask.

A segment attends to itself and to each run of its ancestors apart, and the results are weighed by
the sums of their exponentiated scores, as in Ring Attention (Liu et al., 2023). Given the merged
output and sum, the kernel's backward pass of a part gives that part's exact share of the gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep._model.segments import Part

# What scaled_dot_product_attention runs on a CPU. Only these give and take the sums.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attend_in_parts(
    query: Tensor, key: Tensor, value: Tensor, parts: Sequence[Part], scale: float | None
) -> Tensor:
    """Take states of shape [1, heads, tokens, size], and return [1, tokens, heads, size]."""
    grouped = query[0].unflatten(0, (key.shape[1], -1))
    key, value = (s.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for s in (key, value))
    output: Tensor = _InParts.apply(grouped, key, value, parts, scale)
    return output.flatten(0, 1).transpose(0, 1)[None]


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        parts: Sequence[Part],
        scale: float | None,
    ) -> Tensor:
        exact = torch.promote_types(query.dtype, torch.float32)
        output = torch.zeros(query.shape, dtype=exact)
        log_sums = torch.full(query.shape[:3], -torch.inf, dtype=exact)
        for queries, keys, causal in parts:
            states = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            part, log_sum = _FORWARD(*states, is_causal=causal, scale=scale)
            merged = torch.logaddexp(log_sums[:, :, queries], log_sum)
            output[:, :, queries].lerp_(part.to(exact), (log_sum - merged).exp()[..., None])
            log_sums[:, :, queries] = merged
        output = output.to(query.dtype)
        context.save_for_backward(query, key, value, output, log_sums)
        context.parts, context.scale = parts, scale
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = context.saved_tensors
        sums = [torch.zeros(states.shape, dtype=log_sums.dtype) for states in (query, key, value)]
        for queries, keys, causal in context.parts:
            states = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            results = output[:, :, queries], log_sums[:, :, queries]
            shares = _BACKWARD(
                gradients[0][:, :, queries], *states, *results, 0.0, causal, scale=context.scale
            )
            for total, where, share in zip(sums, (queries, keys, keys), shares, strict=True):
                total[:, :, where] += share
        return *(total.to(query.dtype) for total in sums), None, None

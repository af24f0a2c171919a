"""Attention on a GPU, in a few calls of PyTorch's variable-length flash attention.

``part_plan`` divides the pairs of queries and keys into *parts*, each of which is one call of the
kernel. A row of whole samples is a single part. The outputs of several parts are merged by their
log-sum-exps. Given the merged output and log-sum-exp, the kernel's backward pass returns exactly a
part's share of the gradients, as it does in ring attention.
"""

from functools import partial

import torch
from torch import Tensor

from lockstep._model.attention.call import AttentionCall
from lockstep._model.attention.explicit import ExplicitKernel, states_by_token
from lockstep._model.attention.part_plan import Part, plan_parts
from lockstep._upstream.torch.attention import (
    HAS_CUDA_FLASH,
    cuda_flash_backward,
    cuda_flash_forward,
)

# What FlashAttention 2 needs of the GPU and of the size of a head.
_CAPABILITY, _LARGEST_HEAD, _HEAD_MULTIPLE = (8, 0), 256, 8


def has_flash_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Report whether PyTorch's variable-length kernel takes such states."""
    return (
        device.type == "cuda"
        and HAS_CUDA_FLASH
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(device) >= _CAPABILITY
        and dtype in (torch.float16, torch.bfloat16)
        and head_size <= _LARGEST_HEAD
    )


def variable_length_attention(call: AttentionCall) -> Tensor:
    """Compute a call part by part."""
    query, key, value = (states.contiguous() for states in states_by_token(call))
    return VariableLength(call)(query, key, value, call.sinks)[None]


class VariableLength(ExplicitKernel):
    """The parts of one call."""

    size_multiple = _HEAD_MULTIPLE

    def __init__(self, call: AttentionCall) -> None:
        super().__init__(call)
        kind = call.query.shape, call.key.shape, call.query.device, call.window, call.bidirectional
        self._own, self._further = call.key_bounds.cached(
            ("parts", *kind), partial(plan_parts, call)
        )

    def _forward(self, *states: Tensor) -> tuple[Tensor, Tensor]:
        results = [self._forward_of(part, *states) for part in self._own]
        output, log_sums = (_joined(list(each)) for each in zip(*results, strict=True))
        del results
        for part in self._further:
            more, more_sums = self._forward_of(part, *states)
            if part.keyless is not None:
                more_sums.masked_fill_(part.keyless, -torch.inf)
            sums = log_sums[part.queries]
            excess = (more_sums - sums)[..., None]
            output[part.queries].mul_((-excess).sigmoid()).addcmul_(more, excess.sigmoid())
            torch.logaddexp(sums, more_sums, out=sums)
        return output, log_sums

    def _forward_of(
        self, part: Part, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        states = query[part.queries], _keys(key, part), _keys(value, part)
        output, log_sums = cuda_flash_forward(*states, layout=part.layout, scale=self.scale)
        return output, log_sums.T

    def _backward(self, *tensors: Tensor, log_sums: Tensor) -> tuple[Tensor, ...]:
        gradient, query, key, value, output = (tensor.contiguous() for tensor in tensors)

        def shares(part: Part) -> tuple[Tensor, ...]:
            rows = part.queries
            states = query[rows], _keys(key, part), _keys(value, part)
            results = output[rows], log_sums[rows].T.contiguous()
            return cuda_flash_backward(
                gradient[rows], *states, *results, layout=part.layout, scale=self.scale
            )

        first, *others = *self._own, *self._further
        if not others and first.keys is None:
            return shares(first)

        # A shared key's gradient may have hundreds of terms, too many to add up in 16 bits.
        totals = [torch.zeros_like(states, dtype=log_sums.dtype) for states in (key, value)]

        def add_to_keys(part: Part) -> Tensor:
            of_queries, *of_keys = shares(part)
            for total, share in zip(totals, of_keys, strict=True):
                if part.keys is None:
                    total += share
                else:
                    total.index_add_(0, part.keys, share.to(total.dtype))
            return of_queries

        of_query = _joined([add_to_keys(part) for part in self._own])
        for part in self._further:
            of_query[part.queries].add_(add_to_keys(part))
        return of_query, *(total.to(key.dtype) for total in totals)


def _keys(states: Tensor, part: Part) -> Tensor:
    return states if part.keys is None else states.index_select(0, part.keys)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

"""The private kernels behind ``scaled_dot_product_attention`` on a CPU.

The public function returns only the attention's output. These kernels also return and accept each
query's log-sum-exp of scores, so the backward pass can run without autograd holding the inputs.
Tested with torch 2.6 to 2.16.
"""

import torch
from torch import Tensor

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def cpu_flash_forward(
    query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the attention's output, and the log-sum-exp of each query's scores."""
    output, log_sums = _FORWARD(query, key, value, attn_mask=mask, scale=scale)
    return output, log_sums


def cpu_flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    *,
    mask: Tensor,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """Return the gradients of the queries, the keys and the values, given that of the output."""
    dropout, causal = 0.0, False
    tensors = gradient, query, key, value, output, log_sums
    return tuple(_BACKWARD(*tensors, dropout, causal, attn_mask=mask, scale=scale))

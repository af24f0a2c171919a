"""The private flash attention kernels behind ``scaled_dot_product_attention`` and ``varlen_attn``.

The public functions have no backward pass that can be called by itself. These kernels return and
accept each query's log-sum-exp of scores, so partial results can be merged, and the backward pass
can run without autograd holding the inputs. ``varlen_attn`` also needs a copy of the keys for each
query head in torch 2.11, and from 2.15 may choose cuDNN, which builds a plan for nearly each batch.
The CPU's kernels are tested with torch 2.6 to 2.16. CUDA's are called as ``varlen_attn`` calls them
in torch 2.11 to 2.16.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

HAS_CUDA_FLASH = torch.__version__ >= "2.11" and torch.version.hip is None
UNLIMITED = -1

_CUDA_FORWARD = torch.ops.aten._flash_attention_forward
_CUDA_BACKWARD = torch.ops.aten._flash_attention_backward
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


class FlashLayout(NamedTuple):
    """How the queries and the keys of a variable-length call form sequences.

    Attributes:
        query_offsets: Where each sequence's queries begin, followed by where the last ones end.
        key_offsets: The same for the keys. A sequence without keys gets zeros as its output and its
            gradients, and an infinite log-sum-exp.
        window: How many keys before and after its own a query sees, or ``UNLIMITED``. The last key
            of a sequence is the last query's own.
    """

    query_offsets: Tensor
    key_offsets: Tensor
    most_queries: int
    most_keys: int
    window: tuple[int, int]


def cuda_flash_forward(
    query: Tensor, key: Tensor, value: Tensor, *, layout: FlashLayout, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the output for states of the shape [tokens, heads, size], and the log-sum-exps.

    The log-sum-exps have the shape [heads, tokens]. Several query heads may share a key head.
    """
    output, log_sums, *_ = _CUDA_FORWARD(
        query, key, value, *_arguments(layout), return_debug_mask=False, **_options(layout, scale)
    )
    return output, log_sums


def cuda_flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    *,
    layout: FlashLayout,
    scale: float,
) -> tuple[Tensor, ...]:
    """Return the gradients of the queries, the keys and the values, given that of the output."""
    tensors = gradient, query, key, value, output, log_sums
    seed = query.new_empty(2, dtype=torch.uint64)  # Only dropout reads the random state.
    return tuple(
        _CUDA_BACKWARD(*tensors, *_arguments(layout), seed, seed, **_options(layout, scale))
    )


def _arguments(layout: FlashLayout) -> tuple[object, ...]:
    # If no sequence has two queries, the kernel would take a path for decoding, which lays out the
    # log-sum-exps differently.
    longest = max(layout.most_queries, 2), layout.most_keys
    dropout, causal = 0.0, layout.window == (UNLIMITED, 0)
    return layout.query_offsets, layout.key_offsets, *longest, dropout, causal


def _options(layout: FlashLayout, scale: float) -> dict[str, float]:
    left, right = layout.window
    return {"scale": scale, "window_size_left": left, "window_size_right": right}


def is_under_dispatch_mode() -> bool:
    """Report whether a ``TorchDispatchMode`` other than PyTorch's own is active."""
    return is_in_torch_dispatch_mode(include_infra_modes=False)


def independent_sizes() -> AbstractContextManager[None]:
    """Stop the compiler from assuming that sizes which are equal in one call are always equal.

    FlexAttention would be compiled again after a batch that had as many keys as queries, or as many
    blocks as heads. PyTorch's message about such a compilation names this private setting.
    """
    config: Any = shape_config  # The module gets its methods when it is imported.
    context: AbstractContextManager[None] = config.patch(use_duck_shape=False)
    return context

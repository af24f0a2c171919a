"""Attention on each sample of a packed batch, in the form that transformers calls.

transformers' own ``sdpa`` and ``eager`` score every pair of tokens in the batch and then mask
most of them. Here the model's own attention function is called on one sample at a time, so soft
caps, sinks and whatever else it does stay exactly as they are. On CUDA one call of PyTorch's
variable-length kernel takes the place of those calls, where it computes the same.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

# The name under which each of transformers' implementations is registered for packed batches.
PACKED = {"sdpa": "lockstep_sdpa", "eager": "lockstep_eager"}

# The fewest queries in a block, where a sample is cut up to skip keys that are masked anyway.
# Smaller blocks skip more, but on a CPU lose that again to the calls.
_BLOCK = 256

Attend = Callable[..., tuple[Tensor, Any]]


class Samples:
    """Where the samples of a packed batch lie. All layers of a forward pass share one."""

    def __init__(self, bounds: Tensor, longest: int) -> None:
        self.bounds, self.longest = bounds, longest

    @cached_property
    def lengths(self) -> list[int]:
        return self.bounds.diff().tolist()  # which waits for a GPU, and so is done once


class Window:
    """Stands in for the mask of a layer that sees only the last ``size`` tokens, or its chunk."""

    def __init__(self, size: int, chunked: bool) -> None:
        self.size, self.chunked = size, chunked


def _describe_mask(
    *, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Window | None:
    """Learn a layer's window from the mask that it asks for, since not all layers pass it on."""
    if use_vmap:
        raise NotImplementedError("its layers need a mask of their own making")
    if local_size is None:
        return None
    return Window(local_size, local_size == getattr(config, "attention_chunk_size", None))


@torch.compiler.disable  # type: ignore[untyped-decorator]  # or each batch would be compiled anew
def _attend(
    eager: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | None,
    lockstep_samples: Samples | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Take states of shape [1, heads, tokens, size], and return [1, tokens, heads, size]."""
    samples, window = lockstep_samples, attention_mask
    if samples is None or not isinstance(window, Window | None):
        raise NotImplementedError("its layers need a mask of the whole batch")
    if window and window.size >= samples.longest:
        window = None
    if not (eager or kwargs.get("dropout") or (window and window.chunked)) and _fits_kernel(
        query, value
    ):
        return _in_one_call(query, key, value, samples, window, kwargs.get("scaling")), None

    lengths = samples.lengths
    if window and window.chunked:  # each chunk is as good as a sample
        size, window = window.size, None
        lengths = [min(size, n - start) for n in lengths for start in range(0, n, size)]
    attend = partial(_own_eager(type(module)) if eager else AttentionInterface()["sdpa"], module)
    outputs = [
        attend(*block, **kwargs)[0]
        for sample in zip(*(s.split(lengths, dim=2) for s in (query, key, value)), strict=True)
        for block in _blocks(*sample, window=window.size if window else None, eager=eager)
    ]
    return torch.cat(outputs, dim=1), None


def _blocks(
    query: Tensor, key: Tensor, value: Tensor, *, window: int | None, eager: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Cut a sample into runs of queries, each with the keys that it can see and a mask."""
    length = query.shape[2]
    reach = min(window or length, length)
    if reach == length and not eager:
        yield query, key, value, None  # the causal kernel skips what it can by itself
        return
    start = 0
    for queries in query.split(max(_BLOCK, reach // 4), dim=2):
        first, stop = max(start - reach + 1, 0), start + queries.shape[2]
        mask = query.new_ones(1, 1, stop - start, stop - first, dtype=torch.bool)
        mask = mask.tril(start - first).triu(start - first - reach + 1)
        if eager:
            mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
        yield queries, key[:, :, first:stop], value[:, :, first:stop], mask
        start = stop


def _own_eager(layer: type) -> Attend:
    """Find the eager attention that is defined beside a layer's class."""
    for base in layer.__mro__:
        if found := getattr(sys.modules[base.__module__], "eager_attention_forward", None):
            attend: Attend = found
            return attend
    raise NotImplementedError(f"{layer.__name__} has no eager_attention_forward")


@cache
def _kernel() -> Callable[..., Tensor] | None:
    """Return the variable-length kernel, which takes a scale and a window from torch 2.11 on."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    kernel: Any = varlen_attn
    return kernel if "window_size" in inspect.signature(kernel).parameters else None


def _compute_dtype(states: Tensor) -> torch.dtype:
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype


def _fits_kernel(query: Tensor, value: Tensor) -> bool:
    """Report whether FlashAttention 2, which is behind the kernel, can take these states."""
    size = query.shape[-1]
    return (
        query.is_cuda
        and _kernel() is not None
        and torch.version.hip is None
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and _compute_dtype(query) in (torch.float16, torch.bfloat16)
        and size == value.shape[-1] <= 256
        and size % 8 == 0
    )


def _in_one_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    samples: Samples,
    window: Window | None,
    scale: float | None,
) -> Tensor:
    kernel: Any = _kernel()
    dtype, shared = _compute_dtype(query), query.shape[1] // key.shape[1]
    query, key, value = (s[0].transpose(0, 1).to(dtype).contiguous() for s in (query, key, value))
    behind = window.size - 1 if window else -1
    options: dict[str, Any] = {"scale": scale, "window_size": (behind, 0)}
    if _kernel_shares_keys():
        options["enable_gqa"] = shared > 1
    elif shared > 1:
        key, value = (states.repeat_interleave(shared, dim=1) for states in (key, value))
    bounds, longest = samples.bounds.to(query.device), samples.longest
    output: Tensor = kernel(query, key, value, bounds, bounds, longest, longest, **options)
    return output[None]


@cache
def _kernel_shares_keys() -> bool:
    kernel: Any = _kernel()
    return "enable_gqa" in inspect.signature(kernel).parameters


for _own, _name in PACKED.items():
    AttentionInterface.register(_name, partial(_attend, _own == "eager"))
    AttentionMaskInterface.register(_name, _describe_mask)

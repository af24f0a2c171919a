"""Attention on each sample of a packed batch, in the form that transformers calls.

transformers' own ``sdpa`` and ``eager`` score every pair of tokens in the batch and then mask
most of them. Here the model's own attention function is called on one sample at a time, so soft
caps, sinks and whatever else it does stay exactly as they are. On CUDA one call of PyTorch's
variable-length kernel takes the place of those calls, where it computes the same.

A segment is a sample with more keys than queries: those of its ancestors come first.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lockstep._model.merging import attend_in_parts
from lockstep._model.samples import Samples, Window
from lockstep._model.segments import Segments

# The name under which each of transformers' implementations is registered for packed batches.
PACKED = {"sdpa": "lockstep_sdpa", "eager": "lockstep_eager"}
# That for any other, such as flash attention, which packs by itself but knows no segments.
OTHER = "lockstep_other"

# The fewest and the most queries in a block, where a sample is cut up to skip keys that are masked
# anyway. Smaller blocks skip more, but on a CPU lose that again to the calls.
_BLOCK, _LARGEST_BLOCK = 256, 1024

Attend = Callable[..., tuple[Tensor, Any]]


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
    eager: bool | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | None,
    lockstep_samples: Samples | Segments | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Take states of shape [1, heads, tokens, size], and return [1, tokens, heads, size]."""
    layout, window = lockstep_samples, attention_mask
    if layout is None or not isinstance(window, Window | None):
        raise NotImplementedError("its layers need a mask of the whole batch")
    if eager is None:  # sdpa has neither soft caps nor sinks
        eager = kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None
    if isinstance(layout, Segments):
        both, found = layout.fetch(_joined(key, value), window)  # in one exchange
        sizes = [key.shape[-1], value.shape[-1]]
        plain = not (eager or window or kwargs.get("dropout")) and sizes[0] == sizes[1]
        if plain and query.is_cpu:
            key, value = _apart(both, sizes)
            return attend_in_parts(query, key, value, found.parts, kwargs.get("scaling")), None
        key, value = _apart(both.index_select(0, found.index), sizes)
        queries, keys = layout.queries, found.samples
    else:
        queries = keys = layout
    if window and window.size >= keys.longest:
        window = None
    if not (eager or kwargs.get("dropout") or (window and window.chunked)) and _fits_kernel(
        query, value
    ):
        return _in_one_call(query, key, value, queries, keys, window, kwargs.get("scaling")), None

    asking, seen = queries.lengths, keys.lengths
    if window and window.chunked:
        (asking, seen), window = _by_chunk(asking, seen, window.size), None
    own = partial(_own_eager(type(module)) if eager else AttentionInterface()["sdpa"], module)
    samples = zip(query.split(asking, 2), key.split(seen, 2), value.split(seen, 2), strict=True)
    outputs = [
        (own if eager or mask is None else _masked_sdpa)(q, k, v, mask, **kwargs)[0]
        for sample in samples
        for q, k, v, mask in _blocks(*sample, keys, window, eager)
    ]
    return torch.cat(outputs, dim=1), None


def _joined(key: Tensor, value: Tensor) -> Tensor:
    """Return keys and values side by side, with a row for each token."""
    return torch.cat([s[0].transpose(0, 1).to(_compute_dtype(s)) for s in (key, value)], dim=-1)


def _apart(joined: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    return tuple(joined.transpose(0, 1)[None].split(sizes, dim=-1))


def _by_chunk(queries: list[int], keys: list[int], size: int) -> tuple[list[int], list[int]]:
    """Divide samples into chunks, each of which is as good as a sample."""
    chunks = [
        (min(size, seen - start) - (0 if start else seen - asking), min(size, seen - start))
        for asking, seen in zip(queries, keys, strict=True)
        for start in range(0, seen, size)
    ]
    return [asking for asking, _ in chunks], [seen for _, seen in chunks]


def _blocks(
    query: Tensor, key: Tensor, value: Tensor, keys: Samples, window: Window | None, eager: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Cut a sample's queries into runs, each with the keys that it can see and a mask."""
    start = key.shape[2] - query.shape[2]
    reach = window.size if window else keys.longest
    if not (start or eager) and reach >= key.shape[2]:
        yield query, key, value, None  # the causal kernel skips what it can by itself
        return
    size = min(max(_BLOCK, reach // 8), _LARGEST_BLOCK)
    mask = keys.mask(size, reach, query.dtype if eager else _compute_dtype(query), query.device)
    for queries in query.split(size, dim=2):
        first, stop = max(start - reach + 1, 0), start + queries.shape[2]
        seen = slice(first, stop)
        yield queries, key[:, :, seen], value[:, :, seen], mask[..., start - stop :, first - stop :]
        start = stop


def _masked_sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Compute what transformers' sdpa does. Given a mask, that copies the keys for each head."""
    grouped = query[0].unflatten(0, (key.shape[1], -1))
    key, value = (s.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for s in (key, value))
    output = nn.functional.scaled_dot_product_attention(
        grouped, key, value, mask, kwargs.get("dropout") or 0.0, scale=kwargs.get("scaling")
    )
    return output.flatten(0, 1).transpose(0, 1)[None], None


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
    queries: Samples,
    keys: Samples,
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
    # With more keys than queries, the kernel lines up their ends.
    bounds = (samples.bounds.to(query.device) for samples in (queries, keys))
    output: Tensor = kernel(query, key, value, *bounds, queries.longest, keys.longest, **options)
    return output[None]


@cache
def _kernel_shares_keys() -> bool:
    kernel: Any = _kernel()
    return "enable_gqa" in inspect.signature(kernel).parameters


for _name, _eager in {PACKED["sdpa"]: False, PACKED["eager"]: True, OTHER: None}.items():
    AttentionInterface.register(_name, partial(_attend, _eager))
    AttentionMaskInterface.register(_name, _describe_mask)

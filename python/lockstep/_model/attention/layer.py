"""The function that replaces a layer's attention in every call that carries a layout."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.attention.by_sample import attend_by_sample
from lockstep._model.attention.call import AttentionCall, compute_dtype
from lockstep._model.attention.kernels import choose_kernel
from lockstep._model.attention.masks import LayerMask, LayoutMask, PackedRow, make_layer_mask
from lockstep._model.bounds import PACKING_KEYS, AttentionWindow
from lockstep._model.compiling import not_compiled
from lockstep._model.compiling.opaque import OpaqueFunction
from lockstep._model.segments import Segments
from lockstep._upstream.torch.compiler import as_constant
from lockstep._upstream.transformers import divert_attention, divert_masks

# A model passes the arguments of its own call on to each layer. Only the loss reads these ones.
FOR_THE_LOSS = "labels", "shift_labels", "num_items_in_batch", "lockstep_targets", "skip_logits"
# Flash attention would infer other boundaries than the layout's from the positions.
_NOT_FOR_KERNELS = *FOR_THE_LOSS, *PACKING_KEYS, "position_ids"


def mask_for(row: PackedRow, tokens: Tensor, eager_sources: Iterable[str]) -> LayoutMask:
    """Return the ``attention_mask`` that makes a model compute some tokens in this layout.

    Every call makes sure that transformers' functions are diverted. The model may have been
    unpickled in a new process, or been given another attention, since its last call.
    """
    divert_masks(row.implementation, LayoutMask, make_layer_mask)
    divert_attention(row.implementation, eager_sources, LayerMask, attend)
    return LayoutMask.of(row, tokens.shape[1], tokens.device)


def attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute a layer's attention on a packed row, with the signature that transformers calls.

    The states have the shape [1, heads, tokens, size]. The result is an output of the shape
    [1, tokens, heads, size], and None in place of the attention weights.
    """
    options = {name: options[name] for name in options if name not in _NOT_FOR_KERNELS}
    if not torch.compiler.is_compiling():
        return _attend(layer, attention_mask, query, key, value, **options), None
    # In this order of dimensions, the states and their gradients are contiguous as they are.
    states = [each.transpose(1, 2).to(compute_dtype(each)) for each in (query, key, value)]
    window = attention_mask.window
    args = states, (window.size, window.chunked) if window else None, attention_mask.both_ways
    result = (*states[0].shape[:-1], value.shape[-1]), compute_dtype(query)
    is_random = as_constant(options.get("dropout") or 0) > 0
    return _opaque_attend(layer, attention_mask.handle, args, options, *result, is_random), None


def _attend_in_graph(
    layer: nn.Module,
    row: PackedRow,
    states: Sequence[Tensor],
    window: tuple[int, bool] | None,
    both_ways: bool,
    /,
    **options: Any,
) -> Tensor:
    """Run a layer's attention from a compiled graph, which holds only the parts of the mask."""
    ranges = row.bidirectional if both_ways else ()
    mask = LayerMask(row, AttentionWindow(*window) if window else None, ranges)
    query, key, value = (each.transpose(1, 2) for each in states)
    return _attend(layer, mask, query, key, value, **options)


_opaque_attend = OpaqueFunction(_attend_in_graph, runs_children=False)


@not_compiled
def _attend(
    layer: nn.Module,
    attention_mask: LayerMask,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /,
    **options: Any,
) -> Tensor:
    row, window = attention_mask.row, attention_mask.window
    if row.on_use:
        row.on_use()
    if row.padding:
        query, key, value = (states[:, :, : -row.padding] for states in (query, key, value))
    if isinstance(row.samples, Segments):
        bounds, segment_keys = row.samples.bounds, row.samples.keys(window, key.device)
        if row.samples.exchanges:
            key, value = _with_other_ranks(row.samples, key, value, window)
    else:
        bounds, segment_keys = row.samples, None
    if window and window.size >= (segment_keys.bounds if segment_keys else bounds).longest:
        window = None
    wanted = None
    if row.chosen and row.chosen.layer.attention is layer:
        wanted = row.chosen.indices[row.chosen.indices < query.shape[2]]
    layout = bounds, segment_keys, window, options, wanted, attention_mask.bidirectional
    call = AttentionCall(layer, row.implementation, query, key, value, *layout)
    output = attend_by_sample(call) if row.by_sample else choose_kernel(call)(call)
    if row.padding:
        output = nn.functional.pad(output, (0, 0, 0, 0, 0, row.padding))
    return output


def _with_other_ranks(
    segments: Segments, key: Tensor, value: Tensor, window: AttentionWindow | None
) -> tuple[Tensor, Tensor]:
    """Append the keys and values of the segments' ancestors on other ranks, in one exchange."""
    both = torch.cat([s[0].transpose(0, 1).to(compute_dtype(s)) for s in (key, value)], dim=-1)
    both = segments.fetch(both, window).transpose(0, 1)[None]
    key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
    return key, value

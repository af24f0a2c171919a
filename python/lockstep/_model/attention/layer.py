"""Takes the place of a layer's attention function, in calls that have a layout."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.attention.call import AttentionCall, compute_dtype
from lockstep._model.attention.kernels import choose_kernel
from lockstep._model.attention.masks import LayerMask, LayoutMask, PackedRow, make_layer_mask
from lockstep._model.samples import Window
from lockstep._model.segments import Keys, Segments
from lockstep._upstream.transformers import divert_attention, divert_masks


def mask_for(row: PackedRow, tokens: Tensor, eager_sources: Iterable[str]) -> LayoutMask:
    """Return the ``attention_mask`` that has a model compute some tokens in this layout.

    The functions are diverted for each call, since the model may have been unpickled in another
    process, or been given another implementation.
    """
    divert_masks(row.implementation, LayoutMask, make_layer_mask)
    divert_attention(row.implementation, eager_sources, LayerMask, attend)
    return LayoutMask.of(row, tokens.shape[1], tokens.device)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # or each batch would be compiled anew
def attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask,
    **options: Any,
) -> tuple[Tensor, None]:
    """Take states of shape [1, heads, tokens, size], and return [1, tokens, heads, size]."""
    row, window = attention_mask.row, attention_mask.window
    if row.on_use:
        row.on_use()
    if row.unattending:
        query, key, value = (states[:, :, : -row.unattending] for states in (query, key, value))
    if isinstance(row.samples, Segments):
        queries, (key, value, keys) = row.samples.queries, _fetch(row.samples, key, value, window)
    else:
        queries, keys = row.samples, None
    if window and window.size >= (keys.samples if keys else queries).longest:
        window = None
    options.pop("position_ids", None)  # from which flash attention would guess other boundaries
    call = AttentionCall(
        layer, row.implementation, query, key, value, queries, keys, window, options
    )
    output = choose_kernel(call)(call)
    if row.unattending:
        output = nn.functional.pad(output, (0, 0, 0, 0, 0, row.unattending))
    return output, None


def _fetch(
    segments: Segments, key: Tensor, value: Tensor, window: Window | None
) -> tuple[Tensor, Tensor, Keys]:
    """Add the keys and values that the segments see on other ranks, in one exchange."""
    keys = segments.keys(window, key.device)
    if segments.exchanges:
        both = torch.cat([s[0].transpose(0, 1).to(compute_dtype(s)) for s in (key, value)], dim=-1)
        both = segments.fetch(both, window).transpose(0, 1)[None]
        key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
    return key, value, keys

"""The masks that carry a call's layout to the attention layers.

Lockstep passes a ``LayoutMask`` as the model's ``attention_mask``. Where the model would build the
dense mask of a layer from that argument, ``make_layer_mask`` builds a ``LayerMask`` instead. The
layer passes the ``LayerMask`` to its attention function, which is diverted by the mask's type.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep._model.attention.chosen import ChosenTokens
from lockstep._model.bounds import AttentionWindow, Ranges, SampleBounds
from lockstep._model.compiling import not_compiled
from lockstep._model.compiling.handles import handle_for, value_of
from lockstep._model.images.masks import attends_both_ways, has_window, require_window_in_images
from lockstep._model.segments import Segments
from lockstep._upstream.torch.compiler import allow_any_size
from lockstep._upstream.torch.tensors import NO_TORCH_FUNCTION
from lockstep._upstream.transformers import plain_mask


@dataclass(frozen=True)
class PackedRow:
    """The layout of one call.

    Attributes:
        samples: Where the samples, or their segments, lie in the row.
        implementation: The name of the attention that the model was loaded with.
        padding: How many tokens follow the samples. They attend to nothing.
        unpack: A function that gives the call's outputs the shape that the caller expects.
        on_use: A function that is called whenever a layer's attention uses this layout.
        may_skip: Whether ``skipping.only_at`` may choose tokens, and check the model for that.
        chosen: The only tokens whose outputs the last layer must compute, or None for all tokens.
        bidirectional: The ranges of the row whose tokens may attend both ways, as those of an image
            do in Gemma. Each range lies within one sample or segment.
        by_sample: Whether attention must run on one sample at a time, so that no NaN can reach
            another sample.
    """

    samples: SampleBounds | Segments
    implementation: str
    padding: int = 0
    unpack: Callable[[Any], Any] | None = None
    on_use: Callable[[], None] | None = None
    may_skip: bool = False
    chosen: ChosenTokens | None = None
    bidirectional: Ranges = ()
    by_sample: bool = False

    @property
    def bounds(self) -> SampleBounds:
        """The bounds of the row's samples or segments, which also keep the plans for the row."""
        return self.samples.bounds if isinstance(self.samples, Segments) else self.samples


class LayoutMask(Tensor):
    """An ``attention_mask`` that hides no token, and tells Lockstep's attention the layout.

    Other code that reads the mask, such as a router's loss, finds an ordinary tensor. Only ``to``
    and ``view``, which models apply before they build their layers' masks, keep the layout.

    The mask's values are ones, or else the number of samples that share each token. A router's loss
    weighs each token by its value, and so counts a shared token as often as it occurs.

    Attributes:
        handle: A tensor that stands for the row in a compiled graph. Traced code must read nothing
            from the row itself, or the graph would be compiled again for each batch.
        has_ranges: Whether the row has any bidirectional ranges.
    """

    __torch_function__: Any = NO_TORCH_FUNCTION  # Operations on the mask return plain tensors.

    row: PackedRow
    handle: Tensor
    has_ranges: bool

    @classmethod
    def of(cls, row: PackedRow, tokens: int, device: torch.device) -> "LayoutMask":
        if isinstance(row.samples, Segments) and row.samples.shares:
            counts = row.samples.row_indices.bincount(minlength=tokens).clamp(min=1)  # 1 at padding
            return cls._wrap(counts.to(device, non_blocking=True)[None], row)
        return cls._wrap(torch.ones(1, tokens, dtype=torch.bool, device=device), row)

    def with_row(self, row: PackedRow) -> "LayoutMask":
        """Return a mask that has the same values, but another layout."""
        return self._wrap(self.detach(), row)

    def without_counts(self) -> "LayoutMask":
        """Return a mask that has the same layout, and ones for all its values."""
        return self._wrap(torch.ones_like(self, dtype=torch.bool), self.row)

    @classmethod
    def _wrap(cls, values: Tensor, row: PackedRow) -> "LayoutMask":
        mask = values.as_subclass(cls)
        allow_any_size(mask, mask.ndim - 1)
        mask.row, mask.handle, mask.has_ranges = row, handle_for(row), bool(row.bidirectional)
        return mask

    def to(self, *args: Any, **kwargs: Any) -> "LayoutMask":
        return self._with_values(Tensor.to(self, *args, **kwargs))

    def view(self, *args: Any) -> "LayoutMask":
        return self._with_values(Tensor.view(self, *args))

    def _with_values(self, values: Tensor) -> "LayoutMask":
        """Wrap a conversion of this mask. One that changes nothing does not break a graph."""
        if (values.shape, values.dtype, values.device) == (self.shape, self.dtype, self.device):
            return self
        return _wrap_outside_graph(values, self.row)


_wrap_outside_graph = not_compiled(LayoutMask._wrap)


class LayerMask:
    """Takes the place of one layer's dense mask.

    It is not a tensor, so a layer that computes with its mask raises an error, and fails the check.

    Attributes:
        bidirectional: The row's bidirectional ranges if this layer attends both ways in them, and
            otherwise no ranges.
        request: The arguments with which the model asked for the dense mask.
        both_ways: Whether ``bidirectional`` has any ranges, which traced code may ask.
        handle: The ``LayoutMask``'s handle of the row.
    """

    handle: Tensor

    def __init__(
        self,
        row: PackedRow | Tensor,
        window: AttentionWindow | None,
        bidirectional: Ranges = (),
        request: dict[str, Any] | None = None,
    ) -> None:
        self._row, self.window, self.bidirectional = row, window, bidirectional
        self.request, self.both_ways = request or {}, len(bidirectional) > 0
        self._dtype: torch.dtype | None = None

    @property
    def row(self) -> PackedRow:
        """The layout of the call. A mask that traced code has made holds only the row's handle."""
        row: PackedRow = value_of(self._row) if isinstance(self._row, Tensor) else self._row
        return row

    def for_plain_batch(self, rows: int, width: int) -> Any:
        """Return the mask that the model would have built for a batch without padding."""
        if self.bidirectional:
            raise NotImplementedError("a layer that runs on each sample apart must be causal")
        mask = plain_mask(self.row.implementation, self.request, rows, width)
        return mask if self._dtype is None else mask.to(self._dtype)

    def to(self, dtype: torch.dtype) -> "LayerMask":
        """Return a mask whose dense form has another type. MPT converts its mask in this way."""
        converted = copy.copy(self)
        converted._dtype = dtype
        return converted

    def __getitem__(self, index: Any) -> "LayerMask":
        """Allow a slice that keeps everything, which Gemma 4 takes before it reuses keys."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part in (slice(None), slice(0, None)) for part in parts):
            raise NotImplementedError("its layers take a part of their mask")
        return self


def make_layer_mask(*, attention_mask: LayoutMask, **request: Any) -> LayerMask:
    """Answer a model's request for a layer's mask, with the arguments that transformers passes.

    The window is taken from this request, because not all layers pass it to their attention.
    """
    may_be_changed = attention_mask.has_ranges and not request.get("allow_is_causal_skip", True)
    if request.get("use_vmap") or may_be_changed:
        return _changed_mask(attention_mask, request)
    return _layer_mask(attention_mask, request, request.get("local_size"), ())


@not_compiled
def _changed_mask(layout: LayoutMask, request: dict[str, Any]) -> LayerMask:
    """Return the mask for a request whose mask function the model may have changed."""
    row, function, local_size = layout.row, request["mask_function"], request.get("local_size")
    bounds = row.bounds
    both_ways = attends_both_ways(function, row.bidirectional, bounds.offsets, layout.device)
    if request.get("use_vmap") and not local_size:
        size = getattr(request["config"], "sliding_window", None)
        local_size = size if has_window(function, size, layout.device) else None
    if both_ways and local_size:
        require_window_in_images(function, row.bidirectional, local_size, layout.device)
    return _layer_mask(layout, request, local_size, row.bidirectional if both_ways else ())


def _layer_mask(
    layout: LayoutMask, request: dict[str, Any], local_size: int | None, bidirectional: Ranges
) -> LayerMask:
    chunked = local_size == getattr(request["config"], "attention_chunk_size", None)
    window = AttentionWindow(local_size, chunked) if local_size else None
    row = layout.handle if torch.compiler.is_compiling() else layout.row
    mask = LayerMask(row, window, bidirectional, request)
    mask.handle = layout.handle
    return mask

"""The masks that carry a call's layout to the attention layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep._model.samples import Samples, Window
from lockstep._model.segments import Segments


@dataclass(frozen=True)
class PackedRow:
    """The layout of one call.

    Attributes:
        samples: Where the samples, or their segments, lie.
        implementation: The name of the attention that the model was loaded with.
        unattending: How many tokens follow the samples and attend to nothing, as padding does.
        unpack: Turns the call's outputs into the shape that the caller expects.
        on_use: Is called whenever a layer's attention uses the layout.
    """

    samples: Samples | Segments
    implementation: str
    unattending: int = 0
    unpack: Callable[[Any], Any] | None = None
    on_use: Callable[[], None] | None = None


class LayoutMask(Tensor):
    """An ``attention_mask`` that hides no token, and tells Lockstep's attention the layout.

    Anything else that reads the mask, such as a router's loss, finds an ordinary tensor of ones.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl  # results are plain tensors

    row: PackedRow

    @classmethod
    def of(cls, row: PackedRow, tokens: int, device: torch.device) -> "LayoutMask":
        return cls._wrap(torch.ones(1, tokens, dtype=torch.bool, device=device), row)

    @classmethod
    def _wrap(cls, ones: Tensor, row: PackedRow) -> "LayoutMask":
        mask = ones.as_subclass(cls)
        mask.row = row
        return mask

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def to(self, *args: Any, **kwargs: Any) -> "LayoutMask":
        return self._wrap(super().to(*args, **kwargs), self.row)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def view(self, *args: Any) -> "LayoutMask":
        return self._wrap(super().view(*args), self.row)


class LayerMask:
    """Stands in for one layer's mask. A layer that computes with its mask fails on this one."""

    def __init__(self, row: PackedRow, window: Window | None) -> None:
        self.row, self.window = row, window


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_layer_mask(
    *,
    attention_mask: LayoutMask,
    config: Any,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> LayerMask:
    """Learn a layer's window from the mask that it asks for, since not all layers pass it on."""
    if use_vmap:
        raise NotImplementedError("its layers need a mask of their own making")
    chunked = local_size == getattr(config, "attention_chunk_size", None)
    return LayerMask(attention_mask.row, Window(local_size, chunked) if local_size else None)

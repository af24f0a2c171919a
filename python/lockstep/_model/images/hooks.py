"""The hooks that prepare a packed batch from Lockstep's loader for a backbone that takes images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.attention.masks import LayoutMask
from lockstep._model.bounds import PACKING_KEYS
from lockstep._model.compiling import not_compiled
from lockstep._model.images.format import ImageFormat
from lockstep._model.images.image import IMAGE_OUTPUTS, is_image_input
from lockstep._model.info import ModelInfo
from lockstep._upstream.sharding import is_sharded

# The key under which a batch without images holds the tokens and the inputs of an image. The vision
# tower runs on that image only so that the rank takes part in the tower's collectives.
FILLER_IMAGE = "filler_image"

_ATTRIBUTE = "_lockstep_images"


def ranks_wait_for_tower(model: ModelInfo) -> bool:
    """Report whether other ranks might wait for a rank that does not run the vision tower."""
    if model.core is None:
        return False
    of_text = set(model.core.get_decoder().parameters())
    trains_tower = any(p.requires_grad and p not in of_text for p in model.backbone.parameters())
    return trains_tower or is_sharded(model.module)


class ImageHooks:
    """The hooks on one backbone. They are methods, so a copy of the model has its own."""

    def __init__(self, format: ImageFormat) -> None:
        self._format = format

    @classmethod
    def install(cls, model: ModelInfo) -> None:
        """Put the hooks on a model that takes images, unless it has them."""
        backbone = model.backbone
        if _ATTRIBUTE not in vars(backbone) and (format := ImageFormat.of(model)):
            hooks = vars(backbone)[_ATTRIBUTE] = cls(format)
            backbone.register_forward_pre_hook(hooks._before, with_kwargs=True, prepend=True)
            backbone.register_forward_hook(hooks._after, with_kwargs=True, prepend=True)

    # torch.compile traces these two hooks, so they add no graph break to a call without images.

    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(kwargs.get("attention_mask"), LayoutMask):
            return None
        if FILLER_IMAGE in kwargs:
            return (), _with_filler(dict(zip(["input_ids"], args, strict=False)) | kwargs)
        has_images = [name for name, v in kwargs.items() if v is not None and is_image_input(name)]
        return (args, self._with_images(args, kwargs)) if has_images else None

    def _after(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if FILLER_IMAGE not in kwargs:
            return None
        return _without_filler(output, kwargs["attention_mask"])

    @not_compiled
    def _with_images(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        mask, tokens = kwargs["attention_mask"], args[0] if args else kwargs["input_ids"]
        row = self._format.with_images(mask.row, tokens[0].cpu().numpy())
        return _for_tower(kwargs) | {"attention_mask": mask.with_row(row)}


def _for_tower(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove the samples' boundaries, which the vision tower would take for those of its images."""
    return {name: value for name, value in kwargs.items() if name not in PACKING_KEYS}


@not_compiled
def _with_filler(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Append the filler image to the packed row, as padding that attends to nothing."""
    mask, tokens = kwargs["attention_mask"], kwargs["input_ids"]
    filler = {name: value.to(tokens.device) for name, value in kwargs[FILLER_IMAGE].items()}
    added = filler["input_ids"].shape[1]
    by_token = {
        name: nn.functional.pad(value, (0, added))
        for name, value in kwargs.items()
        if name.endswith(("position_ids", "token_type_ids")) and value is not None
    }
    tokens = torch.cat([tokens, filler["input_ids"]], dim=1)
    mask = LayoutMask.of(replace(mask.row, padding=added), tokens.shape[1], tokens.device)
    layout = {"input_ids": tokens, "attention_mask": mask, FILLER_IMAGE: True}
    return _for_tower(kwargs) | by_token | filler | layout


@not_compiled
def _without_filler(value: Any, mask: LayoutMask) -> Any:
    """Remove the filler image's tokens from each tensor of an output."""
    if isinstance(value, Mapping):
        items = (item for item in value.items() if item[0] not in IMAGE_OUTPUTS)
        return type(value)(**{name: _without_filler(item, mask) for name, item in items})
    if isinstance(value, tuple):
        return tuple(_without_filler(item, mask) for item in value)
    if not isinstance(value, Tensor):
        return value
    is_flat = value.shape[:2] != mask.shape  # A router's logits have no batch dimension.
    return value[: -mask.row.padding] if is_flat else value[:, : -mask.row.padding]

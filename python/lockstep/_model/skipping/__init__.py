"""Skips the work of a model's last layer for the tokens whose outputs nobody reads.

The last layer needs the keys and values of all tokens. But everything that follows them, which is
most of the layer, matters only for the *chosen* tokens, such as those that predict a label.

``check`` finds the modules that follow the last attention, and verifies that they can be given only
the chosen tokens. ``layer`` has the hooks that then do so. The choice travels in the call's mask,
so it is still there when activation checkpointing repeats the layer in the backward pass.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lockstep._model.attention.chosen import ChosenTokens
from lockstep._model.attention.masks import LayoutMask
from lockstep._model.call_state import CallState, install_once
from lockstep._model.check.conditions import is_checking
from lockstep._model.compiling import not_compiled
from lockstep._model.info import ModelInfo
from lockstep._model.segments import Indices
from lockstep._model.skipping.check import (
    checked_last_layer,
    needs_other_ranks,
    returns_only_last_states,
)

# Picking the chosen tokens out and putting their outputs back costs about half as much as skipping
# this fraction of the tokens saves. That was measured on a CPU, with a model of width 256.
_WORTH_SKIPPING = 1 / 16


class _Request(NamedTuple):
    backbone: nn.Module
    indices: Tensor


_request = CallState[_Request]()


@contextlib.contextmanager
def only_at(model: nn.Module, indices: Tensor) -> Iterator[None]:
    """Within a block, let a model compute its last hidden states only at some tokens.

    The other tokens' last hidden states are finite, but meaningless, and must get no gradient.
    Nothing is skipped in a padded batch, in a call that returns other layers' outputs, or in a
    model that fails its check or may not be checked. The backward pass may run outside the
    block.

    If the model is sharded, all ranks must use this function for the same calls.

    Args:
        model: The model, with any wrapper, that is about to be called with a batch of Lockstep's.
        indices: Indices into the flattened ``input_ids``. They may repeat, and there may be none.
    """
    info = ModelInfo(model)
    if info.core is None:
        yield
        return
    backbone = info.backbone
    install_once(backbone, _before_backbone, before=True, with_kwargs=True)
    with _request.holding(_Request(backbone, indices)):
        yield


def choose_tokens(backbone: nn.Module, kwargs: dict[str, Any], indices: Indices) -> dict[str, Any]:
    """Return a packed call's arguments, changed so that only some tokens get their outputs."""
    mask: LayoutMask = kwargs["attention_mask"]
    tokens, chosen = mask.shape[1], np.unique(indices)
    if len(chosen) < 2:
        # Each module must still run, for its gradient and its collectives. With a single token, the
        # shapes [1, tokens] and [tokens, 1] could not be told apart.
        chosen = np.union1d(chosen, [0, 1])
    pays = tokens - len(chosen) >= _WORTH_SKIPPING * tokens
    if not (pays or needs_other_ranks(backbone)):
        return kwargs
    layer = checked_last_layer(backbone, kwargs, mask.device)
    if layer is None or not pays:
        return kwargs
    row = replace(mask.row, chosen=ChosenTokens(layer, chosen, tokens))
    return {**kwargs, "attention_mask": mask.with_row(row)}


def _before_backbone(backbone: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return _apply_request(backbone, args, kwargs) if _request.in_use else None


@not_compiled
def _apply_request(backbone: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    request, mask = _request.get(), kwargs.get("attention_mask")
    if request is None or request.backbone is not backbone or is_checking():
        return None
    if not (isinstance(mask, LayoutMask) and mask.row.may_skip):
        return None
    if not returns_only_last_states(backbone, kwargs):
        return None
    return args, choose_tokens(backbone, kwargs, request.indices.cpu().numpy())

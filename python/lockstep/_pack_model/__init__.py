"""Packs inside a model's call, so that the caller sees only its own batch and its own shapes.

``hooks`` puts hooks on the model's backbone, the part that turns tokens into hidden states. For
each call of the backbone, ``planner`` goes through these stages:

1. ``arguments`` separates the call's tokens from its other arguments.
2. ``batch`` finds the samples among the tokens, and ``images`` finds their images.
3. ``check`` finds out what the model allows, and ``check_cache`` decides when to check again.
4. ``positions`` gives each token its position.
5. ``tree`` finds the prefixes that the samples share, and ``balancing`` divides them among ranks.
6. ``packed`` makes the arguments for one packed row, and later unpacks the outputs.

The docstring of ``lockstep._model`` defines the words that this package uses.
"""

import logging
from typing import TYPE_CHECKING, TypeVar

import torch.distributed as dist
from torch import nn

from lockstep import _distributed
from lockstep._model.info import ModelInfo
from lockstep._pack_model.arguments import cannot_be_packed

if TYPE_CHECKING:
    from lockstep._pack_model.hooks import PackingHooks

Model = TypeVar("Model", bound=nn.Module)

log = logging.getLogger("lockstep")


def pack_model(
    model: Model, *, process_group: "dist.ProcessGroup | None" = None, fallback: bool = True
) -> Model:
    """Make a causal transformers model skip padding, and compute common prefixes only once.

    Call the model as before, under any trainer or in your own loop. A batch may be padded on either
    side. It may also be packed already, with its samples marked by ``position_ids``, by
    ``cu_seq_lens_q`` or by an ``attention_mask`` that numbers them. The outputs have the usual
    shapes, and up to rounding they have the usual values at every token that is not padding.

    A model or a call that cannot be packed exactly runs as it did before, and the logger
    ``lockstep`` says why. The outputs at padding are not computed. If a loss of your own depends on
    them, the backward pass raises a RuntimeError.

    Args:
        model: The model, with any head, adapter or wrapper. It is changed in place.
        process_group: The data-parallel ranks, which then exchange samples in each call so that all
            have about equal work. These ranks must have the same weights, and must all make the
            same forward and backward passes. By default each rank computes its own samples.
        fallback: Whether a model or a call that cannot be packed exactly runs unpacked. If this is
            false, either raises a RuntimeError. Generation, a call under ``torch.func``, and a
            batch that has nothing to gain from packing run unpacked in both cases.

    Returns:
        The same model.

    Raises:
        TypeError: If ``model`` is not a ``torch.nn.Module``.
        ValueError: If this rank is not a member of ``process_group``.
    """
    info = ModelInfo(model)
    if process_group is not None:
        _distributed.find_ranks(None, None, process_group, None)  # This rank must be a member.
    if hooks := hooks_for(info, fallback):
        hooks.install(process_group, fallback)
    return model


def hooks_for(model: ModelInfo, fallback: bool = True) -> "PackingHooks | None":
    """Return the hooks that would pack a model, and log any reason why it cannot be packed."""
    hooks = None
    if model.core:
        from lockstep._pack_model.hooks import PackingHooks  # This import needs transformers.

        hooks = PackingHooks(model)
    reason = hooks.obstacle if hooks else "holds no transformers model"
    if reason and not fallback:
        raise cannot_be_packed(model.name, f"it {reason}")
    if reason and _distributed.is_first():
        log.warning("lockstep: %s runs unpacked, since it %s", model.name, reason)
    return hooks

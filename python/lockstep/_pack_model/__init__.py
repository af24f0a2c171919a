"""Packs inside a model's call, so that the caller sees only its own batch and its own shapes.

``hooks`` sit on the model's *backbone*, the part before any head. ``planner`` takes each call
through these stages:

1. ``arguments`` separates the call's tokens from its other arguments.
2. ``batch`` finds the samples among the tokens.
3. ``check`` finds out what the model allows, and ``checked`` says when to check again.
4. ``tree`` finds the prefixes that the samples share, and ``balancing`` divides them among ranks.
5. ``packed`` makes the arguments for one packed row, and later unpacks the outputs.
"""

import logging
from typing import TypeVar

import torch.distributed as dist
from torch import nn

from lockstep import _distributed
from lockstep._model.info import ModelInfo

Model = TypeVar("Model", bound=nn.Module)

log = logging.getLogger("lockstep")


def pack_model(model: Model, *, process_group: "dist.ProcessGroup | None" = None) -> Model:
    """Have a causal transformers model skip padding, and compute common prefixes only once.

    Call the model as before, under any trainer. A batch may be padded on either side, or be packed
    already by ``position_ids``, ``cu_seq_lens_q`` or a mask that numbers its samples. The outputs
    have the usual shapes, and the usual values at every token that is not padding. A model or a
    call that cannot be packed exactly runs as it did, and the logger ``lockstep`` says why.

    Args:
        model: The model, with any head, adapter or wrapper. It is changed in place and returned.
        process_group: Data-parallel ranks, which then exchange samples so that each has equal
            work. All of them must make the same forward and backward passes.
    """
    info = ModelInfo(model)
    if process_group is not None:
        _distributed.find_ranks(None, None, process_group, None)  # which refuses a stranger's group
    if info.core is None:
        reason: str | None = "holds no transformers model"
    else:
        from lockstep._pack_model.hooks import install  # which needs transformers

        reason = install(info, process_group)
    if reason and _distributed.is_first():
        log.warning("lockstep: %s runs unpacked, since it %s", info.name, reason)
    return model

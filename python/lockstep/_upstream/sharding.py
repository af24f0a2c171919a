"""Private names of FSDP and DeepSpeed.

Tested with torch 2.6 to 2.16, and DeepSpeed 0.20.
"""

import sys
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._dynamo_utils import _annotate_modules_for_dynamo
from torch.distributed.tensor import DTensor
from torch.overrides import wrap_torch_function

from lockstep._upstream import require
from lockstep._upstream.torch.modules import all_modules, parameters_of


def is_sharded(model: nn.Module) -> bool:
    """Report whether FSDP, DeepSpeed, tensor parallelism or offloading needs other ranks to run.

    The model may be only a part of what the user wrapped. The wrapper is then out of reach, so this
    function looks for the marks that the libraries leave on modules and parameters.
    """
    if _is_deepspeed_engine(model):
        return True
    modules, mark = all_modules(model), _fsdp_mark()
    if any(mark in vars(module) for module in modules):
        return True
    return any(
        isinstance(p, DTensor) or _is_zero_parameter(p) or offloading_ranks(p) > 1
        for p in parameters_of(modules)
    )


def offloading_ranks(parameter: nn.Parameter) -> int:
    """Return how many ranks share a weight that is offloaded for training, or 0 for any other."""
    return getattr(parameter, "offloading_ranks", 0)


def sharding_groups(model: nn.Module) -> list[dist.ProcessGroup | None]:
    """Return groups that together connect the ranks which make a sharded model's passes.

    Only a ``DTensor`` says which ranks those are. For any other model they are the whole world.
    """
    shard = next((p for p in model.parameters() if isinstance(p, DTensor)), None)
    return [dist.group.WORLD] if shard is None else [*shard.device_mesh.get_all_groups()]


def gathers_weights(module: nn.Module) -> bool:
    """Report whether FSDP or ZeRO-3 may free a module's whole weights once its call has ended."""
    is_managed = any(_fsdp_mark() in vars(part) for part in module.modules())
    return is_managed or any(map(_is_zero_parameter, module.parameters()))


def shards_children(module: nn.Module) -> bool:
    """Report whether a module inside this one gathers its own weights each time that it runs."""
    return any(
        isinstance(part, FSDPModule | FullyShardedDataParallel)
        or any(map(_is_zero_parameter, part.parameters(recurse=False)))
        for part in all_modules(module)[1:]
    )


def let_subclasses_override_linear() -> None:
    """Make ``nn.functional.linear`` consult ``__torch_function__`` again, if ZeRO-3 replaced it.

    ZeRO-3 puts an autograd function in its place for the rest of the process.
    """
    zero = sys.modules.get("deepspeed.runtime.zero.linear")
    if zero and nn.functional.linear is zero.zero3_linear_wrap:
        consulting = wrap_torch_function(lambda input, weight, bias=None: (input,))
        nn.functional.linear = consulting(zero.zero3_linear_wrap)


def has_checkpoint_wrappers(model: nn.Module) -> bool:
    """Report whether FSDP's own activation checkpointing is on. Its wrapper has no public name."""
    return any(isinstance(module, CheckpointWrapper) for module in model.modules())


def reset_fsdp_after_error(model: nn.Module) -> None:
    """Let FSDP2 start a new forward pass after one that raised an error halfway."""
    root = next((module for module in model.modules() if isinstance(module, FSDPModule)), None)
    # This method is public, but older releases of torch lack it and offer no other way.
    if root is not None and hasattr(root, "reset_iter_state"):
        root.reset_iter_state()


def forget_order_of_calls(model: Any) -> None:
    """Make ZeRO-3 forget in which order the modules ran, if the model is a ZeRO-3 engine.

    ZeRO-3 prefetches weights in the order that it saw last. After a check, it would prefetch the
    head's weight for a trainer that gathers that weight itself, and the trainer would then fail.
    """
    if _is_deepspeed_engine(model) and model.zero_optimization_partition_weights():
        # An engine for inference has no optimizer around the object that moves the weights.
        offload = getattr(model.optimizer, "parameter_offload", model.optimizer)
        if not (coordinator := offload.get_param_coordinator()).is_invalid_trace():
            coordinator._invalidate_trace()


@cache
def _fsdp_mark() -> str:
    """Return the attribute that FSDP1 and FSDP2 set on every module whose weights they manage.

    FSDP marks a spare module first, so that a new name for the attribute is an error.
    """
    name, spare = "_is_fsdp_managed_module", nn.Identity()
    _annotate_modules_for_dynamo(spare, ignored_modules=set(), use_orig_params=True)
    require(spare, name)
    return name


def _is_zero_parameter(parameter: nn.Parameter) -> bool:
    if not sys.modules.get("deepspeed"):  # Importing DeepSpeed takes seconds.
        return False
    return bool(sys.modules["deepspeed.runtime.zero.utils"].is_zero_param(parameter))


def _is_deepspeed_engine(model: nn.Module) -> bool:
    library = sys.modules.get("deepspeed")
    return library is not None and isinstance(model, library.DeepSpeedEngine)

"""Runs a model without leaving a trace on it."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lockstep._model.info import ModelInfo
from lockstep._upstream.sharding import forget_order_of_calls

# The most elements in a buffer that is copied. Larger buffers hold weights or tables, not state.
_STATE_SIZE = 2**16


@contextlib.contextmanager
def same_draws(gpus: Sequence[int] = ()) -> Iterator[None]:
    """Have all ranks draw the same random numbers inside, and afterwards those they would have."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Put back the modes, the buffers and the random state afterwards.

    This changes no weights, and may be used in the middle of a call of the model.
    """
    modes = [(module, module.training) for module in model.modules()]
    restorers = [_save_state(module) for module in model.modules()]
    try:
        with same_draws(gpus_of(model)):
            yield
    finally:
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)
        for restore in restorers:
            restore()
        torch.clear_autocast_cache()  # whose casts of the weights would carry no gradient


@contextlib.contextmanager
def as_in_training(model: ModelInfo) -> Iterator[None]:
    """Put a whole model in training mode for a while, between two of the user's calls."""
    _reshard(model.module)
    try:
        with untouched(model.module), _autocast_for(model):
            model.module.train()
            yield
    finally:
        _reshard(model.module)
        forget_order_of_calls(model.module)


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """Record a graph whatever the caller's mode, and hide it from activation checkpointing."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def gpus_of(model: nn.Module) -> list[int]:
    return sorted({p.device.index for p in model.parameters() if p.is_cuda})


def _autocast_for(model: ModelInfo) -> contextlib.AbstractContextManager[Any]:
    """Flash attention refuses float32, so a loop that trains such a model must have autocast."""
    device = model.weight.device.type
    needed = "flash" in (model.attention or "") and model.weight.dtype == torch.float32
    if needed and device == "cuda" and not torch.is_autocast_enabled(device):
        return torch.autocast(device, torch.bfloat16)
    return contextlib.nullcontext()


def _save_state(module: nn.Module) -> Callable[[], None]:
    """Return a function that puts back a module's buffers, and its attributes that are numbers.

    Batch normalization updates its buffers in place. Dynamic RoPE replaces its own, and remembers
    the length that they are for.
    """
    buffers = dict(module._buffers)
    small = [b for b in buffers.values() if type(b) is Tensor and b.numel() <= _STATE_SIZE]
    copies = [buffer.clone() for buffer in small]
    numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}

    def restore() -> None:
        module._buffers.update(buffers)
        vars(module).update(numbers)
        for buffer, copy in zip(small, copies, strict=True):
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(copy)

    return restore


def call(model: ModelInfo, batch: Mapping[str, Any]) -> Any:
    """Call the model on its device, and leave it fit for another call if this one fails."""
    device = model.weight.device
    inputs = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}
    try:
        return model.module(**inputs)
    except Exception:
        roots = (m for m in model.module.modules() if isinstance(m, FSDPModule))
        if reset := getattr(next(roots, None), "reset_iter_state", None):
            reset()
        raise


def _reshard(model: nn.Module) -> None:
    # FSDP2 keeps some weights gathered until the backward pass. An optimizer that was made now
    # would hold those copies, and train nothing.
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()

"""Runs a model for Lockstep's own purposes, and leaves it as it was."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lockstep._model.info import ModelInfo
from lockstep._upstream.sharding import forget_order_of_calls, reset_fsdp_after_error
from lockstep._upstream.torch.modules import buffer_table

# A buffer is copied only if it has at most this many elements. Larger buffers hold weights or
# tables, which a forward pass does not change.
_LARGEST_COPIED_BUFFER = 2**16

# A check changes the model's training flags for a while, so two checks must not overlap.
one_check_at_a_time = threading.Lock()


@contextlib.contextmanager
def fixed_random_state(gpus: Sequence[int] = ()) -> Iterator[None]:
    """Seed the CPU's generators alike on all ranks, and restore every generator afterwards.

    Args:
        gpus: The GPUs whose generators are also restored.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def preserving_state(model: nn.Module) -> Iterator[None]:
    """Restore the modules' training flags, their buffers and the random state after a block.

    This changes no weights, and may be used in the middle of a call of the model.
    """
    modes = [(module, module.training) for module in model.modules()]
    restorers = [_save_state(module) for module in model.modules()]
    try:
        with fixed_random_state(gpus_of(model)):
            yield
    finally:
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)
        for restore in restorers:
            restore()
        # Autocast may have cached casts of the weights that were made without gradients.
        torch.clear_autocast_cache()


@contextlib.contextmanager
def as_in_training(model: ModelInfo) -> Iterator[None]:
    """Put a whole model in training mode for a block. Use this only between the user's calls."""
    _reshard(model.module)
    try:
        with preserving_state(model.module), _autocast_for(model):
            model.module.train()
            yield
    finally:
        _reshard(model.module)
        forget_order_of_calls(model.module)


@contextlib.contextmanager
def separate_autograd() -> Iterator[None]:
    """Record a graph whatever the caller's mode is, and hide it from the caller's checkpointing.

    A backward pass inside the block runs on the caller's thread, even on a GPU. Any layers that it
    recomputes then see the same context variables as they did in the forward pass.
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def gpus_of(model: nn.Module) -> list[int]:
    """Return the numbers of the GPUs that hold a model's parameters."""
    return sorted({p.device.index for p in model.parameters() if p.is_cuda})


def call_model(model: ModelInfo, batch: Mapping[str, Any]) -> Any:
    """Move a batch to the model's device and call the model, which stays usable after an error."""
    device = model.weight.device
    inputs = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}
    try:
        return model.module(**inputs)
    except Exception:
        reset_fsdp_after_error(model.module)
        raise


def _autocast_for(model: ModelInfo) -> contextlib.AbstractContextManager[Any]:
    """Return the autocast that the training loop must have, since flash attention needs 16 bits."""
    device = model.weight.device.type
    needed = "flash" in (model.attention or "") and model.weight.dtype == torch.float32
    if needed and device == "cuda" and not torch.is_autocast_enabled(device):
        return torch.autocast(device, torch.bfloat16)
    return contextlib.nullcontext()


def _save_state(module: nn.Module) -> Callable[[], None]:
    """Return a function that restores a module's buffers, and its attributes that are numbers.

    Batch normalization updates its buffers in place. Dynamic RoPE replaces its buffers, and keeps
    the length that they were computed for in an attribute. Qwen-VL keeps the ``rope_deltas`` of its
    last call with images for later calls, so those are restored too.
    """
    buffers = dict(buffer_table(module))
    plain = (buffer for buffer in buffers.values() if type(buffer) is Tensor)
    copies = [(b, b.clone()) for b in plain if b.numel() <= _LARGEST_COPIED_BUFFER]
    attributes = {
        name: value
        for name, value in vars(module).items()
        if type(value) in (int, float) or name == "rope_deltas"
    }

    def restore() -> None:
        buffer_table(module).update(buffers)
        vars(module).update(attributes)
        for buffer, copy in copies:
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(copy)

    return restore


def _reshard(model: nn.Module) -> None:
    """Free the gathered weights that FSDP2 keeps until the backward pass.

    An optimizer that the user made afterwards would otherwise hold those copies, and train nothing.
    """
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()

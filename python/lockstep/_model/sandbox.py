"""Runs a model without leaving a trace on it."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lockstep._model.info import ModelInfo

# The spread of the values that stand in for zeros. Enough for a LoRA to show above bf16's rounding.
_AWAKE = 0.05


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
def untouched(model: ModelInfo, *, training: bool) -> Iterator[None]:
    """Put back modes, shards and random state afterwards."""
    _reshard(model.module)
    torch.clear_autocast_cache()
    modes = [(module, module.training) for module in model.module.modules()]
    gpus = {p.device.index for p in model.module.parameters() if p.is_cuda}
    try:
        with same_draws(sorted(gpus)):
            model.module.train(training)
            yield
    finally:
        for module, was_training in modes:
            module.train(was_training)
        torch.clear_autocast_cache()  # whose casts of the weights would carry no gradient
        _reshard(model.module)


@contextlib.contextmanager
def awake(model: ModelInfo) -> Iterator[None]:
    """Give small values to the trained weights that are all zero, and take them away afterwards.

    A new adapter starts at zero. It then changes no output, but has a gradient all the same, so
    a fault in it would not show until training had begun. Use this inside ``untouched``.
    """
    trained = (p.data for p in model.module.parameters() if p.requires_grad)
    shards = (p.to_local() if isinstance(p, DTensor) else p for p in trained)
    zeros = [s for s in shards if type(s) is Tensor and s.is_floating_point() and not s.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for shard in zeros:
            shard.copy_(_AWAKE * torch.randn(shard.shape, generator=generator))
        yield
    finally:
        for shard in zeros:
            shard.zero_()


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

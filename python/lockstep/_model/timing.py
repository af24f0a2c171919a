"""Times a model's forward and backward passes."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lockstep._model.info import ModelInfo
from lockstep._model.loss import loss_of
from lockstep._model.sandbox import as_in_training, call_model

# Each batch is timed this often. Only its quickest time counts, which leaves out warming up and
# most disturbances.
_REPEATS = 3


def time_batches(model: ModelInfo, batches: Sequence[Mapping[str, Any]]) -> list[float]:
    """Return the seconds that a forward and a backward pass take on each batch.

    The model's gradients and buffers are the same afterwards as before.
    """
    with as_in_training(model), torch.enable_grad():
        gradients = [(p, p.grad) for p in model.module.parameters()]
        try:
            rounds = [[_time(model, batch) for batch in batches] for _ in range(_REPEATS)]
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient
    return [min(times) for times in zip(*rounds, strict=True)]


def _time(model: ModelInfo, batch: Mapping[str, Any]) -> float:
    model.module.zero_grad(set_to_none=True)
    start = _now()
    output = call_model(model, batch)
    if (loss := loss_of(output)) is None:
        loss = (output if isinstance(output, torch.Tensor) else output[0]).float().mean()
    loss.backward()
    return _now() - start


def _now() -> float:
    """Return the time once the GPU has finished the work that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()

"""Runs a frozen model on many batches, and loads each weight only once for all of them."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lockstep._model.segments import segments_in
from lockstep._offload.scoring.interleave import run_interleaved
from lockstep._offload.scoring.model_state import ModelState
from lockstep._offload.tensor.offloaded import reloads_weights


def score(
    model: nn.Module, batches: Iterable[Any], function: Callable[[Any, Any], Any] | None = None
) -> list[Any]:
    """Run a model on several batches without gradients, loading each offloaded weight only once.

    The result is ``[function(model, batch) for batch in batches]``. The batches go through an
    offloaded model together, a few operators at a time, so the activations of all batches are in
    memory at once. A model whose weights all stay in memory runs the batches one after another.

    Each batch runs on its own thread, with the caller's autocast, inference mode, CUDA stream and a
    copy of the caller's context variables. Only one of the threads runs at a time.

    Args:
        model: Any module, usually one that ``offload`` or ``offload_pretrained`` returned.
        batches: The batches, such as those of one optimizer step.
        function: Takes the model and a batch, and returns that batch's result. ``log_probs`` is
            such a function. The default calls ``model(**batch)`` if the batch is a mapping, and
            ``model(batch)`` otherwise.

    Returns:
        The result for each batch, in the order of the batches.

    Raises:
        TypeError: If ``batches`` is a single mapping or tensor.
    """
    if isinstance(batches, Mapping | torch.Tensor):
        raise TypeError("batches is a single batch\nhint: pass a list of them")
    batches = list(batches)
    calls = [functools.partial(function or _call_model, model, batch) for batch in batches]
    can_share_loads = len(calls) > 1 and reloads_weights(model)
    with torch.no_grad():
        # Interleaved batches could reach their collectives in another order on each rank.
        if can_share_loads and not any(map(_exchanges_keys_with_other_ranks, batches)):
            return run_interleaved(calls, ModelState(model))
        return [call() for call in calls]


def _exchanges_keys_with_other_ranks(batch: Any) -> bool:
    """Report whether a batch uses context parallelism. Offloading asks packing nothing else."""
    segments = segments_in(batch)
    return segments is not None and segments.exchanges


def _call_model(model: nn.Module, batch: Any) -> Any:
    return model(**batch) if isinstance(batch, Mapping) else model(batch)

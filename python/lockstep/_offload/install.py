"""Replaces a model's parameters with tensors that load themselves."""

import os
import warnings
from pathlib import Path
from typing import TypeVar

import torch

from lockstep._model.info import is_pretrained
from lockstep._offload import fourbit, frameworks, huggingface
from lockstep._offload.catalog import Catalog
from lockstep._offload.match import initial_buffers, match, missing_buffers
from lockstep._offload.memory import choose_memory
from lockstep._offload.stored import Stored
from lockstep._offload.streamer import Streamer
from lockstep._offload.tensor import OffloadedTensor
from lockstep._offload.weight import Weight
from lockstep._planner import bytes_in

Model = TypeVar("Model", bound=torch.nn.Module)


@torch.inference_mode(False)
def offload(
    model: Model,
    checkpoint: str | os.PathLike[str],
    *,
    budget: int | str,
    device: torch.device | str | int = "cpu",
) -> Model:
    """Make a model run from its checkpoint, with at most ``budget`` bytes of it in memory.

    The first call loads weights on demand and records their order. Later calls follow a plan that
    loads them ahead of time. ``model.offload_stats`` counts ``bytes_read`` and ``seconds_stalled``.
    Offloaded weights are read-only, and the checkpoint must not change while the model is in use.

    Args:
        model: A model built on the meta device. It is changed in place and returned. Parameters
            that are not on the meta device keep their values and can be trained.
        checkpoint: A safetensors file, or a Hugging Face directory, which may be sharded.
        budget: Bytes, or a size such as ``"2GiB"``. Activations are not counted.
        device: Where the model runs. For a CUDA device, the budget is of its memory.
    """
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(
            f"checkpoint must be a path, not {type(checkpoint).__name__}\n"
            "hint: save tensors with safetensors.torch.save_file; for shards, give their directory"
        )
    size, path = bytes_in("budget", budget), Path(checkpoint).expanduser()
    memory, device = choose_memory(device)
    parameters = {n: p for n, p in model.named_parameters(remove_duplicate=False) if p.is_meta}
    if not parameters:
        raise ValueError(
            "the model has no parameter on the meta device, so it is loaded or offloaded already\n"
            "hint: build it under `with torch.device('meta'):`, or use offload_pretrained"
        )

    catalog = Catalog(model, parameters, path, memory, device)
    buffers, reserved = _load_buffers(model, catalog.stored, path)
    streamer = Streamer(catalog.contents(), memory, device, size, reserved + catalog.reserved)

    # Nothing can be refused from here on, so an error leaves the model as it was.
    stand_ins: dict[Weight, torch.nn.Parameter] = {}
    for name, weight in catalog.weights.items():
        if weight not in stand_ins:
            stand_in = OffloadedTensor.for_weight(streamer, weight)
            stand_ins[weight] = stand_in.as_parameter(parameters[name].requires_grad)
        _assign(model, name, stand_ins[weight])
    for name, value in catalog.resident.items():
        _assign(model, name, torch.nn.Parameter(value, parameters[name].requires_grad))
    for name, (state, absmax) in catalog.packed.items():
        scales = OffloadedTensor.for_weight(streamer, absmax)
        fourbit.complete(model.get_submodule(name), state, scales)
    for name, buffer in buffers.items():
        _assign(model, name, buffer)
    model.to(device)
    streamer.calls.watch(model)
    frameworks.accommodate(model)
    model.offload_stats = streamer.stats  # type: ignore[assignment]
    return model


def _load_buffers(
    model: torch.nn.Module, stored: dict[str, Stored], path: Path
) -> tuple[dict[str, torch.Tensor], int]:
    """Return the buffers' values, and the bytes of those that come from the checkpoint.

    Buffers stay in memory, because models write to them.
    """
    buffers = dict(model.named_buffers(remove_duplicate=False))
    persistent = {name: buffers[name] for name in model.state_dict() if name in buffers}
    values: dict[str, torch.Tensor] = {}
    loaded: dict[Stored, torch.Tensor] = {}
    found = match(persistent, stored, path)
    for name, source in found.items():
        if source not in loaded:
            loaded[source] = source.read(buffers[name].dtype)
        values[name] = loaded[source]
    empty = [name for name, buffer in buffers.items() if buffer.is_meta and name not in values]
    if empty and is_pretrained(model):
        values |= huggingface.compute_buffers(model, empty)
    if missing := [name for name in empty if name not in values]:
        raise missing_buffers(missing, path)
    if absent := [name for name in persistent if name not in found]:
        warnings.warn(initial_buffers(absent, path), stacklevel=4)
    return values, sum(buffer.nbytes for buffer in loaded.values())


def _assign(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)

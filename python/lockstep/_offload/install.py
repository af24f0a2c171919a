"""Replaces a model's parameters with tensors that load themselves."""

import os
import warnings
from pathlib import Path
from typing import TypeVar

import torch

from lockstep._offload import frameworks, huggingface
from lockstep._offload.checkpoint import open_checkpoint
from lockstep._offload.match import initial_buffers, match, missing_buffers, missing_parameters
from lockstep._offload.memory import choose_memory
from lockstep._offload.stored import Stored
from lockstep._offload.streamer import Streamer
from lockstep._offload.tensor import OffloadedTensor
from lockstep._offload.weight import Step, Weight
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
        device: Where the model runs. For a CUDA device, the budget is of its memory, and the
            weights wait in host memory.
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

    stored = open_checkpoint(path)
    if huggingface.is_transformers_model(model):
        stored = huggingface.convert(model, stored)
    sources = match(parameters, stored, path)
    if missing := [name for name in parameters if name not in sources]:
        raise missing_parameters(missing, [name for name in stored if name not in sources], path)
    buffers, reserved = _load_buffers(model, stored, path)

    weights: dict[Stored, Weight] = {}
    for name, source in sources.items():
        if source.runs and source not in weights:
            dtype = parameters[name].dtype
            weights[source] = Weight(name, source, dtype, memory.slot_size(source, dtype))
    streamer = Streamer(list(weights.values()), memory, device, size, reserved)
    if steps := _certain_steps(model, sources, weights):
        streamer.require_room(max(steps, key=lambda step: sum(w.slot_size for w in step)))

    # Nothing can be refused from here on, so an error leaves the model as it was.
    replacements: dict[Stored, torch.nn.Parameter] = {}
    for name, source in sources.items():
        if source not in replacements:
            replacements[source] = _stand_in(parameters[name], weights.get(source), streamer)
        _assign(model, name, replacements[source])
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
    if empty and huggingface.is_transformers_model(model):
        values |= huggingface.compute_buffers(model, empty)
    if missing := [name for name in empty if name not in values]:
        raise missing_buffers(missing, path)
    if absent := [name for name in persistent if name not in found]:
        warnings.warn(initial_buffers(absent, path), stacklevel=4)
    return values, sum(buffer.nbytes for buffer in loaded.values())


def _certain_steps(
    model: torch.nn.Module, sources: dict[str, Stored], weights: dict[Stored, Weight]
) -> list[Step]:
    """Return each weight that is more than a lookup table, as a step: the budget must hold it."""
    return [
        (weights[source],)
        for name, source in sources.items()
        if source in weights
        and not isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
    ]


def _stand_in(
    parameter: torch.nn.Parameter, weight: Weight | None, streamer: Streamer
) -> torch.nn.Parameter:
    if weight is None:  # it has no elements
        return torch.nn.Parameter(
            torch.empty_like(parameter, device="cpu"), parameter.requires_grad
        )
    meta = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    return OffloadedTensor.of(streamer, weight, meta).as_parameter(parameter.requires_grad)


def _assign(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)

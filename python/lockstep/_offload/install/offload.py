"""Replaces a model's parameters with tensors that load themselves."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from lockstep._offload.checkpoint.stored import StoredTensor
from lockstep._offload.install import fourbit, frameworks
from lockstep._offload.install.catalog import Catalog
from lockstep._offload.install.match import initial_buffers_warning, match, missing_buffers_error
from lockstep._offload.memory.devices import choose_memory
from lockstep._offload.source import WeightSource
from lockstep._offload.streamer import Streamer
from lockstep._offload.tensor.offloaded import OffloadedTensor
from lockstep._offload.training.parameter import TrainedTensor
from lockstep._offload.training.saving import save_pretrained
from lockstep._offload.training.source import TrainingOptions, TrainingSource
from lockstep._offload.weight import Weight
from lockstep._planner import bytes_in
from lockstep._upstream.transformers_loading import compute_buffers, is_transformers_model

Model = TypeVar("Model", bound=torch.nn.Module)


@torch.inference_mode(False)
def offload(
    model: Model,
    checkpoint: str | os.PathLike[str],
    *,
    budget: int | str,
    device: torch.device | str | int = "cpu",
    train: bool = False,
    directory: str | os.PathLike[str] | None = None,
    offload_activations: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
) -> Model:
    """Make a model read its weights from a checkpoint, keeping at most ``budget`` bytes in memory.

    The model's first call loads weights on demand and records their order. Later calls follow a
    plan, which keeps some weights in memory and loads the others ahead of their use. The results
    equal those of the same model in memory.

    Offloaded weights are read-only unless ``train`` is set. The checkpoint is never written to, and
    must not change while the model is in use. For a transformers model, ``offload_pretrained``
    builds the model and calls this function.

    Args:
        model: A model that was built on the meta device. It is changed in place, and stays in
            training or evaluation mode. Parameters that are not on the meta device keep their
            values, do not count against the budget, and can be trained.
        checkpoint: A safetensors file, an index of shards, or a directory that holds either.
        budget: The memory for weights, as a number of bytes or a size such as ``"2GiB"``.
            Activations do not count against it.
        device: Where the model runs. With a CUDA device, the budget is of that device's memory.
        train: Whether the weights will be trained, with ``offload_optimizer``. The budget then
            also covers the gradients and the optimizer's state, and the weights are kept in
            float32 whatever dtype the model computes in.
        directory: Where to keep the training state that does not fit in the budget. The default is
            the host's memory. Nothing is left in the directory when the process ends.
        offload_activations: Whether the activations that are saved for the backward pass are kept
            like the training state, and within the same budget.
        process_group: The ranks that share the training state. The default is all ranks.

    Returns:
        The same model. Its new attribute ``offload_stats`` has the running totals ``bytes_read``,
        ``bytes_written``, ``seconds_stalled``, ``unplanned_steps`` and ``plans``.

    Raises:
        FileNotFoundError: If ``checkpoint`` does not exist, or holds no safetensors file.
        OSError: If ``directory`` has no room for the weights and the gradients.
        TypeError: If ``checkpoint`` is not a path, or an argument for training lacks ``train``.
        ValueError: If the checkpoint is damaged or does not match the model, the budget cannot hold
            the largest weight, the device is unavailable, or no parameter is on the meta device.
    """
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(
            f"checkpoint must be a path, not {type(checkpoint).__name__}\n"
            "hint: save tensors with safetensors.torch.save_file; for shards, give their directory"
        )
    size, path = bytes_in("budget", budget), Path(checkpoint).expanduser()
    memory, device = choose_memory(device)
    training = training_options(train, directory, offload_activations, process_group)
    parameters = {n: p for n, p in model.named_parameters(remove_duplicate=False) if p.is_meta}
    if not parameters:
        raise ValueError(
            "the model has no parameter on the meta device, so it is loaded or offloaded already\n"
            "hint: build it under `with torch.device('meta'):`, or use offload_pretrained"
        )

    catalog = Catalog(model, parameters, path, memory, device)
    buffers, buffer_bytes = _read_buffers(model, catalog.stored, path)
    reserved = catalog.reserved + buffer_bytes
    streamer: WeightSource
    if training:
        _require_trainable(catalog, path)
        streamer = TrainingSource(model, catalog.weights, device, size, reserved, training)
    else:
        streamer = Streamer(catalog.grouped_weights(), memory, device, size, reserved)

    # All input has been checked by now, so a refusal never leaves the model half changed.
    _replace_parameters(model, parameters, catalog, streamer)
    for name, buffer in buffers.items():
        _assign(model, name, buffer)
    model.to(device)
    streamer.calls.watch(model)
    frameworks.prepare_for_ddp()
    frameworks.prepare_for_peft(model)
    model.offload_stats = streamer.stats  # type: ignore[assignment]
    if isinstance(streamer, TrainingSource) and is_transformers_model(model):
        model.save_pretrained = partial(save_pretrained, model, streamer)  # type: ignore[assignment]
    return model


def training_options(
    train: bool,
    directory: str | os.PathLike[str] | None,
    offload_activations: bool,
    process_group: "dist.ProcessGroup | None",
) -> TrainingOptions | None:
    """Return the arguments for training as one value, or None for a frozen model."""
    path = None if directory is None else Path(directory).expanduser()
    options = TrainingOptions(path, offload_activations, process_group)
    if not train and (given := [name for name, value in options._asdict().items() if value]):
        raise TypeError(
            f"{given[0]} applies only to a model that is trained\n"
            "hint: pass train=True, or leave it out; frozen weights are read from the checkpoint"
        )
    return options if train else None


def _require_trainable(catalog: Catalog, path: Path) -> None:
    for weight in catalog.weights.values():
        if weight.dtype.itemsize == 1 or not weight.dtype.is_floating_point:
            raise ValueError(
                f"{path}: {weight.name} is {weight.dtype}, which cannot be trained\n"
                "hint: use a checkpoint that is not quantized, or train a LoRA without train=True"
            )


def _read_buffers(
    model: torch.nn.Module, stored: dict[str, StoredTensor], path: Path
) -> tuple[dict[str, torch.Tensor], int]:
    """Return the buffers' new values, and the size in bytes of those read from the checkpoint.

    Buffers are not offloaded, because models write to them.
    """
    buffers = dict(model.named_buffers(remove_duplicate=False))
    persistent = {name: buffers[name] for name in model.state_dict() if name in buffers}
    sources = match(persistent, stored, path)
    by_source: dict[StoredTensor, torch.Tensor] = {}
    for name, source in sources.items():
        if source not in by_source:
            by_source[source] = source.read(buffers[name].dtype)
    values = {name: by_source[source] for name, source in sources.items()}

    empty = [name for name, buffer in buffers.items() if buffer.is_meta and name not in values]
    if empty and is_transformers_model(model):
        values |= compute_buffers(model, empty)
    if missing := [name for name in empty if name not in values]:
        raise missing_buffers_error(missing, path)
    if absent := [name for name in persistent if name not in sources]:
        warnings.warn(initial_buffers_warning(absent, path), stacklevel=4)
    return values, sum(buffer.nbytes for buffer in by_source.values())


def _replace_parameters(
    model: torch.nn.Module,
    originals: dict[str, torch.nn.Parameter],
    catalog: Catalog,
    streamer: WeightSource,
) -> None:
    kind = TrainedTensor if isinstance(streamer, TrainingSource) else OffloadedTensor
    by_weight: dict[Weight, torch.nn.Parameter] = {}  # Tied names get the same parameter.
    for name, weight in catalog.weights.items():
        if weight not in by_weight:
            tensor = kind.for_weight(streamer, weight)
            by_weight[weight] = tensor.as_parameter(originals[name].requires_grad)
        _assign(model, name, by_weight[weight])
    for name, value in catalog.resident.items():
        _assign(model, name, torch.nn.Parameter(value, originals[name].requires_grad))
    for name, state in catalog.four_bit_states.items():
        fourbit.finish_layer(model.get_submodule(name), state)


def _assign(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, tensor)

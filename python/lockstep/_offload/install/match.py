"""Finds each of a model's tensors in a checkpoint, and words the errors when one is missing."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path

import torch

from lockstep._offload.checkpoint.stored import StoredTensor


def match(
    wanted: Mapping[str, torch.Tensor], checkpoint: Mapping[str, StoredTensor], path: Path
) -> dict[str, StoredTensor]:
    """Return the stored tensor for each wanted name that the checkpoint can supply.

    A tied tensor is usually stored under only one of its names, and that entry then serves all its
    names. If it is stored under several names, each name gets its own entry, as they may differ.

    Raises:
        ValueError: If a stored tensor has another shape, or is quantized and the wanted one is not.
    """
    tied: dict[int, StoredTensor] = {}
    for name, tensor in wanted.items():
        if name in checkpoint:
            _require_compatible(name, tensor, checkpoint[name], path)
            tied.setdefault(id(tensor), checkpoint[name])
    return {
        name: checkpoint.get(name, tied[id(tensor)])
        for name, tensor in wanted.items()
        if id(tensor) in tied
    }


def missing_parameters_error(names: list[str], unused: list[str], path: Path) -> ValueError:
    """Return the error for parameters that a checkpoint lacks, with a similar name that it has."""
    similar = get_close_matches(names[0], unused, n=1)
    instead = f"; it has {similar[0]}" if similar else ""
    return ValueError(
        f"{path} lacks the parameter {_first_of(names)}{instead}\n"
        "hint: build the model that the checkpoint was saved from, and add adapters afterwards; "
        "for a new head, build the model on the meta device, give it a real head, and call offload"
    )


def missing_buffers_error(names: list[str], path: Path) -> ValueError:
    """Return the error for buffers that have no value in the model or in the checkpoint."""
    return ValueError(
        f"the buffer {_first_of(names)} is on the meta device, and {path} lacks it\n"
        "hint: assign its value before offloading, or build the model under "
        "accelerate.init_empty_weights(), which keeps buffers real"
    )


def initial_buffers_warning(names: list[str], path: Path) -> UserWarning:
    """Return the warning for buffers that a checkpoint lacks, but that have an initial value."""
    return UserWarning(f"{path} lacks the buffer {_first_of(names)}, which keeps its initial value")


def _require_compatible(name: str, tensor: torch.Tensor, stored: StoredTensor, path: Path) -> None:
    if stored.shape != tensor.shape:
        raise ValueError(
            f"{path}: {name} has the shape {tuple(stored.shape)}, "
            f"but the model's is {tuple(tensor.shape)}\n"
            "hint: build the model with the configuration that the checkpoint was saved with"
        )
    for dtype in stored.dtypes - {tensor.dtype}:
        # Quantized values cannot simply be converted, because their scales are stored elsewhere.
        quantized = dtype.itemsize == 1 or not dtype.is_floating_point
        if quantized and isinstance(tensor, torch.nn.Parameter):
            raise ValueError(
                f"{path}: {name} is {dtype}, but the model's is {tensor.dtype}\n"
                "hint: a quantized weight needs its scales in the file, a quantization_config "
                "in config.json, and offload_pretrained"
            )


def _first_of(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1:,} more)" if len(names) > 1 else "")

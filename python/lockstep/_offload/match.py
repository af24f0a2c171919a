"""Finds each of a model's tensors in a checkpoint."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path

import torch

from lockstep._offload.stored import Stored


def match(
    wanted: Mapping[str, torch.Tensor], checkpoint: Mapping[str, Stored], path: Path
) -> dict[str, Stored]:
    """Return what the checkpoint has for the wanted names.

    A tied tensor is usually stored under one of its names, which then serves the others. If it is
    stored under several, each name gets its own, as the values may differ.
    """
    tied: dict[int, Stored] = {}
    for name, tensor in wanted.items():
        if name in checkpoint:
            _check(name, tensor, checkpoint[name], path)
            tied.setdefault(id(tensor), checkpoint[name])
    return {
        name: checkpoint.get(name, tied[id(tensor)])
        for name, tensor in wanted.items()
        if id(tensor) in tied
    }


def missing_parameters(names: list[str], unused: list[str], path: Path) -> ValueError:
    similar = get_close_matches(names[0], unused, n=1)
    instead = f"; it has {similar[0]}" if similar else ""
    return ValueError(
        f"{path} lacks the parameter {_some(names)}{instead}\n"
        "hint: build the model that the checkpoint was saved from, and add adapters afterwards; "
        "for a new head, build it on the meta device, assign a real head, and call offload"
    )


def missing_buffers(names: list[str], path: Path) -> ValueError:
    return ValueError(
        f"the buffer {_some(names)} is on the meta device, and {path} lacks it\n"
        "hint: assign its value before offloading, or build the model under "
        "accelerate.init_empty_weights(), which keeps buffers real"
    )


def initial_buffers(names: list[str], path: Path) -> UserWarning:
    return UserWarning(f"{path} lacks the buffer {_some(names)}, which keeps its initial value")


def _check(name: str, tensor: torch.Tensor, stored: Stored, path: Path) -> None:
    if stored.shape != tensor.shape:
        raise ValueError(
            f"{path}: {name} has the shape {tuple(stored.shape)}, "
            f"but the model's is {tuple(tensor.shape)}\n"
            "hint: build the model with the configuration that the checkpoint was saved with"
        )
    for dtype in {run.dtype for run in stored.runs} - {tensor.dtype}:
        # Such values mean nothing without scales that are stored elsewhere.
        quantized = dtype.itemsize == 1 or not dtype.is_floating_point
        if quantized and isinstance(tensor, torch.nn.Parameter):
            raise ValueError(
                f"{path}: {name} is {dtype}, but the model's is {tensor.dtype}\n"
                "hint: a quantized weight needs its scales in the file, a quantization_config "
                "in config.json, and offload_pretrained"
            )


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1:,} more)" if len(names) > 1 else "")

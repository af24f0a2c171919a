"""Gives a transformers model's weights the names and shapes that its checkpoint has.

Those are what an engine's loader knows. Since release 5, transformers renames weights as it loads
them, and stacks and fuses experts. Its own conversion for saving is traced on tensors with no data,
and each result is located in the weights that it came from.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from lockstep._weightsync.layout import Box, Index
from lockstep._weightsync.pieces import Piece, Weight, storage_of


class _Region(NamedTuple):
    """A box of one of the model's weights, and where it is in one of the checkpoint's."""

    name: str
    box: Box
    start: Index
    dims: tuple[int | None, ...]  # the box's dimension for each of the checkpoint's, if it is long

    def take(self, piece: Piece) -> Piece | None:
        if (part := piece.within(self.box)) is None:
            return None
        ndim = part.tensor.ndim

        def rearrange(tensor: torch.Tensor) -> torch.Tensor:
            axes = [(1, 1) if d is None else (tensor.size(d), tensor.stride(d)) for d in self.dims]
            axes += zip(tensor.shape[ndim:], tensor.stride()[ndim:], strict=True)
            return tensor.as_strided([n for n, _ in axes], [step for _, step in axes])

        moved = [0 if d is None else part.start[d] - self.box.start[d] for d in self.dims]
        return part.map(rearrange, tuple(map(sum, zip(self.start, moved, strict=True))))


class Renaming:
    def __init__(self, model: Module, weights: Mapping[str, Weight]) -> None:
        with _Trace(weights) as trace:
            saved = _as_saved(model, dict(trace.inputs))
        self._weights = [(name, t.shape, [*trace.locate(name, t)]) for name, t in saved.items()]
        order = {name: index for index, name in enumerate(weights)}
        self._weights.sort(key=lambda weight: order[weight[2][0].name])

    def apply(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        renamed = {}
        for name, shape, regions in self._weights:
            taken = [r.take(piece) for r in regions for piece in weights[r.name].pieces]
            dtype = weights[regions[0].name].dtype
            renamed[name] = Weight(tuple(shape), dtype, [piece for piece in taken if piece])
        return renamed


def _as_saved(model: Module, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or not hasattr(model, "save_pretrained"):
        return state
    # Some conversions are listed by the name of a model's class, which FSDP2 changes.
    sharded = {module: type(module) for module in model.modules() if isinstance(module, FSDPModule)}
    try:
        for module, kind in sharded.items():
            module.__class__ = kind.__bases__[-1]
        return dict(loading.revert_weight_conversion(model, state))
    finally:
        for module, kind in sharded.items():
            module.__class__ = kind


class _Trace(TorchFunctionMode):
    """Keeps results as views of the inputs, and remembers what is concatenated."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self.inputs = {name: torch.empty(w.shape, device="meta") for name, w in weights.items()}
        self._names = {storage_of(tensor): name for name, tensor in self.inputs.items()}
        self._joined: dict[torch.Tensor, tuple[list[torch.Tensor], int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.cat:
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            self._joined[result] = list(args[0]), dim
        return result

    def locate(self, name: str, tensor: torch.Tensor) -> Iterator[_Region]:
        if tensor in self._joined:
            (parts, dim), offset = self._joined[tensor], 0
            for part in parts:
                for region in self.locate(name, part):
                    start = list(region.start)
                    start[dim] += offset
                    yield region._replace(start=tuple(start))
                offset += part.size(dim)
            return
        source = self._names.get(storage_of(tensor))
        found = _region(source, self.inputs[source], tensor) if source else None
        if found is None:
            raise ValueError(
                f"{name}: transformers computes it when saving, so no rank has a slice of it\n"
                "hint: pass a function as send= that returns the weights as the checkpoint has them"
            )
        yield found


def _region(name: str, whole: torch.Tensor, view: torch.Tensor) -> _Region | None:
    """Return the box of a contiguous tensor that a view shows, if it shows one."""
    offset, axes = int(view.storage_offset()), [*zip(whole.shape, whole.stride(), strict=True)]
    start = [offset // step % max(n, 1) for n, step in axes]
    long = {step: d for d, (n, step) in enumerate(axes) if n > 1}
    dims = [long.get(s) if n > 1 else None for n, s in zip(view.shape, view.stride(), strict=True)]
    size = [view.size(dims.index(d)) if d in dims else min(n, 1) for d, (n, _) in enumerate(axes)]
    fits = all(low + n <= end for low, n, end in zip(start, size, whole.shape, strict=True))
    if not fits or math.prod(size) != view.numel():
        return None
    return _Region(name, Box.of(start, size), (0,) * view.ndim, tuple(dims))

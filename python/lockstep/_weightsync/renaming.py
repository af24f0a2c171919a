"""Gives a transformers model's weights the names and shapes that its checkpoint has.

An inference engine's loader knows only the checkpoint's names. Since release 5, transformers
renames weights as it loads them, and stacks and fuses experts. This module runs transformers' own
conversion for saving on tensors that have no data, and works out which box of the model's weights
each saved tensor comes from. So a sharded model is converted without gathering anything.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from lockstep._upstream.transformers_saving import as_saved
from lockstep._weightsync.layout import Box, Index
from lockstep._weightsync.views import LocalWeight, WeightView, storage_of


class _Region(NamedTuple):
    """A box of one of the model's weights, and its place in one of the checkpoint's.

    Attributes:
        name: The name of the model's weight.
        box: The box of the model's weight.
        start: Where the box starts in the checkpoint's weight.
        dims: For each dimension of the checkpoint's weight, the dimension of the box that it comes
            from, or None if its size is 1.
    """

    name: str
    box: Box
    start: Index
    dims: tuple[int | None, ...]

    def take(self, view: WeightView) -> WeightView | None:
        """Return the part of a view that lies in this region, as the checkpoint arranges it."""
        if (part := view.within(self.box)) is None:
            return None
        ndim = part.tensor.ndim

        def rearrange(tensor: torch.Tensor) -> torch.Tensor:
            axes = [(1, 1) if d is None else (tensor.size(d), tensor.stride(d)) for d in self.dims]
            axes += zip(tensor.shape[ndim:], tensor.stride()[ndim:], strict=True)
            return tensor.as_strided([n for n, _ in axes], [step for _, step in axes])

        moved = [0 if d is None else part.start[d] - self.box.start[d] for d in self.dims]
        return part.map(rearrange, tuple(map(sum, zip(self.start, moved, strict=True))))


class Renaming:
    """The conversion of one model. It is traced once, and applied in each run."""

    def __init__(self, model: Module, weights: Mapping[str, LocalWeight]) -> None:
        with _ViewTracer(weights) as trace:
            saved = as_saved(model, dict(trace.inputs))
        self._weights = [(name, t.shape, [*trace.locate(name, t)]) for name, t in saved.items()]
        order = {name: index for index, name in enumerate(weights)}
        self._weights.sort(key=lambda weight: order[weight[2][0].name])

    def apply(self, weights: Mapping[str, LocalWeight]) -> dict[str, LocalWeight]:
        renamed = {}
        for name, shape, regions in self._weights:
            taken = [r.take(view) for r in regions for view in weights[r.name].views]
            dtype = weights[regions[0].name].dtype
            renamed[name] = LocalWeight(tuple(shape), dtype, [view for view in taken if view])
        return renamed


class _ViewTracer(TorchFunctionMode):
    """Skips copies, so that results stay views of the inputs, and records each concatenation."""

    def __init__(self, weights: Mapping[str, LocalWeight]) -> None:
        self.inputs = {name: torch.empty(w.shape, device="meta") for name, w in weights.items()}
        self._names = {storage_of(tensor): name for name, tensor in self.inputs.items()}
        self._concatenated: dict[torch.Tensor, tuple[list[torch.Tensor], int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.cat:
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            self._concatenated[result] = list(args[0]), dim
        return result

    def locate(self, name: str, tensor: torch.Tensor) -> Iterator[_Region]:
        """Yield the regions of the inputs that a result of the conversion consists of."""
        if tensor in self._concatenated:
            (parts, dim), offset = self._concatenated[tensor], 0
            for part in parts:
                for region in self.locate(name, part):
                    start = list(region.start)
                    start[dim] += offset
                    yield region._replace(start=tuple(start))
                offset += part.size(dim)
            return
        source = self._names.get(storage_of(tensor))
        found = _region_of_view(source, self.inputs[source], tensor) if source else None
        if found is None:
            raise ValueError(
                f"{name}: transformers computes it when saving, so no rank has a slice of it\n"
                "hint: pass a function as send= that returns the weights as the checkpoint has them"
            )
        yield found


def _region_of_view(name: str, whole: torch.Tensor, view: torch.Tensor) -> _Region | None:
    """Return the box of a contiguous tensor that a view covers, or None if that is not a box."""
    offset, axes = int(view.storage_offset()), [*zip(whole.shape, whole.stride(), strict=True)]
    start = [offset // step % max(n, 1) for n, step in axes]
    dim_by_stride = {step: d for d, (n, step) in enumerate(axes) if n > 1}
    dims = [
        dim_by_stride.get(s) if n > 1 else None
        for n, s in zip(view.shape, view.stride(), strict=True)
    ]
    size = [view.size(dims.index(d)) if d in dims else min(n, 1) for d, (n, _) in enumerate(axes)]
    fits = all(low + n <= end for low, n, end in zip(start, size, whole.shape, strict=True))
    if not fits or math.prod(size) != view.numel():
        return None
    return _Region(name, Box.of(start, size), (0,) * view.ndim, tuple(dims))

"""Views of the parts of weights that this rank holds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from lockstep._upstream import deepspeed
from lockstep._weightsync import dtensor, zero
from lockstep._weightsync.layout import Box, Entry, Index, Layout
from lockstep._weightsync.slices import Slice

_BLOCK_ELEMENTS = 1 << 24
"""How many elements are merged with an adapter at once. In float32 this is one default bucket."""


class WeightView(NamedTuple):
    """A view of one box of a weight.

    Attributes:
        tensor: The view.
        start: The index, in the whole weight, of the view's first element.
        factors: Empty, unless a low-rank adapter is to be merged into the weight. The first two
            factors are the adapter's matrices, and an optional third scales the merged values, as
            DoRA does. Each factor is expanded, without copying, to the view's shape plus a last
            dimension for the adapter's rank. So an index into the view also fits the factors.
    """

    tensor: torch.Tensor
    start: Index
    factors: tuple[torch.Tensor, ...] = ()

    @property
    def box(self) -> Box:
        return Box(self.start, tuple(self.tensor.shape))

    def map(self, select: Callable[[torch.Tensor], torch.Tensor], start: Index) -> "WeightView":
        """Apply the same indexing to the tensor and the factors. The result begins at ``start``."""
        return WeightView(select(self.tensor), start, tuple(map(select, self.factors)))

    def within(self, box: Box) -> "WeightView | None":
        """Return the part of this view that lies inside a box, or None if no part does."""
        if box == self.box:
            return self
        index, start = [], []
        for low, n, first, length in zip(*box, *self.box, strict=True):
            low, high = max(low, first), min(low + n, first + length)
            if low >= high:
                return None
            index.append(slice(low - first, high - first))
            start.append(low)
        return self.map(lambda tensor: tensor[tuple(index)], tuple(start))

    def values(self) -> torch.Tensor:
        """Return the view itself, or a new tensor with the adapter merged if there is one."""
        if not self.factors:
            return self.tensor
        dtype = torch.promote_types(self.tensor.dtype, torch.float32)
        left, right, *scale = (
            unexpanded(factor).to(self.tensor.device, dtype) for factor in self.factors
        )
        with torch.autocast(self.tensor.device.type, enabled=False):
            merged = self.tensor + torch.einsum("...r,...r->...", left, right)
        return merged * scale[0][..., 0] if scale else merged

    def blocks(self, dim: int = 0) -> Iterator[torch.Tensor]:
        """Yield the values in blocks along a dimension, so that merging needs little memory."""
        if not self.factors:
            yield self.tensor
            return
        count = -(-self.tensor.numel() // _BLOCK_ELEMENTS)
        chunks = (tensor.chunk(count, dim) for tensor in (self.tensor, *self.factors))
        for tensor, *factors in zip(*chunks, strict=True):
            yield WeightView(tensor, self.start, tuple(factors)).values()


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Undo ``expand``: give each dimension whose stride is 0 the size 1."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


class LocalWeight(NamedTuple):
    """The shape and dtype of a whole weight, with views of the boxes that this rank holds."""

    shape: Index
    dtype: torch.dtype
    views: list[WeightView]

    @property
    def identity(self) -> Hashable:
        """A value that is equal for tied weights: they share memory, and so do their adapters."""
        return tuple((v.start, *map(_memory, (v.tensor, *v.factors))) for v in self.views)

    @classmethod
    def of(cls, value: Any) -> "LocalWeight":
        """Read one value of a state dict."""
        if isinstance(value, DTensor):
            shape, dtype, slices = tuple(value.shape), value.dtype, dtensor.slices_of(value)
        elif deepspeed.is_partitioned(value):
            shape, dtype, slices = deepspeed.whole_shape(value), value.dtype, zero.slices_of(value)
        else:
            if isinstance(value, torch.Tensor):
                value = Slice(value, value.shape, [0] * value.ndim)
            slices = list(value) if isinstance(value, list | tuple) else [value]
            if not slices or not all(isinstance(each, Slice) for each in slices):
                raise ValueError(
                    f"expected a tensor, a Slice or a list of slices, not {value!r:.60}\n"
                    "hint: name it in ignore if it is not a weight"
                )
            shape, dtype = tuple(map(int, slices[0].shape)), slices[0].tensor.dtype
            if any((tuple(each.shape), each.tensor.dtype) != (shape, dtype) for each in slices):
                raise ValueError("its slices differ in the whole shape or in dtype")
        views = [WeightView(s.tensor, tuple(map(int, s.start))) for s in slices if s.tensor.numel()]
        for view in views:
            _require_plain_memory(view.tensor)
        return cls(shape, dtype, views)


class LocalWeights:
    """This rank's weights by name. The views are valid for one run only."""

    def __init__(self, weights: Mapping[str, LocalWeight]) -> None:
        self.weights = weights

    def layout(self) -> Layout:
        entries, names_by_memory = {}, defaultdict(list)
        for name, weight in self.weights.items():
            entries[name] = Entry(weight.shape, weight.dtype, tuple(v.box for v in weight.views))
            if weight.views:
                names_by_memory[weight.identity].append(name)
        ties = [sorted(names) for names in names_by_memory.values() if len(names) > 1]
        return Layout(entries, ties)

    def require_writable(self) -> None:
        for name, weight in self.weights.items():
            for tensor in (view.tensor for view in weight.views):
                if any(n > 1 and tensor.stride(dim) == 0 for dim, n in enumerate(tensor.shape)):
                    raise ValueError(
                        f"{name}: it is expanded, so its elements share memory and cannot be "
                        "received\nhint: name it in ignore, or make it contiguous in the model"
                    )

    def tensors(self, name: str, box: Box) -> list[torch.Tensor]:
        """Return a box of a weight, once for each view that holds it."""
        found = (view.within(box) for view in self.weights[name].views)
        return [view.values() for view in found if view]

    def within(self, layout: Layout) -> "LocalWeights":
        """Return only the boxes of a layout. Each box must lie inside one view."""

        def find(weight: LocalWeight, box: Box) -> WeightView:
            parts = (view.within(box) for view in weight.views)
            return next(part for part in parts if part and part.box == box)

        return LocalWeights(
            {
                name: weight._replace(views=[find(weight, b) for b in layout.entries[name].boxes])
                for name, weight in self.weights.items()
            }
        )

    def snapshot(self) -> "LocalWeights":
        """Return a copy in the host's memory, in which tied weights are still tied."""
        copies: dict[Hashable, torch.Tensor] = {}

        def copy(view: WeightView) -> WeightView:
            if (key := _memory(view.tensor)) not in copies:
                copies[key] = view.tensor.to("cpu", copy=True)
            factors = (unexpanded(f).to("cpu", copy=True).expand_as(f) for f in view.factors)
            return WeightView(copies[key], view.start, tuple(factors))

        return LocalWeights(
            {name: w._replace(views=[*map(copy, w.views)]) for name, w in self.weights.items()}
        )


NO_WEIGHTS = LocalWeights({})


def _memory(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.stride(), tensor.shape


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Return a key that a tensor shares with its views. The key does not keep the memory alive."""
    return StorageWeakRef(tensor.untyped_storage())


def is_plain(tensor: torch.Tensor) -> bool:
    """Report whether a tensor is a strided array, and not sparse, quantized or a wrapper."""
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not wrapper and tensor.layout == torch.strided and not tensor.is_quantized


def _require_plain_memory(tensor: torch.Tensor) -> None:
    if not is_plain(tensor):
        raise ValueError(
            f"this {type(tensor).__name__} is not a plain array of elements\n"
            "hint: pass its inner tensors, described by lockstep.layouts if they are slices; "
            "an offloaded model cannot be synced, so load it into memory"
        )
    if tensor.is_meta or tensor.untyped_storage().nbytes() == 0:
        raise ValueError(
            "it has no memory: it is on the meta device, or its storage was freed\n"
            "hint: load or wake the model first"
        )

"""Views of the parts of weights that one rank has."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from lockstep._weightsync import dtensor, zero
from lockstep._weightsync.layout import Box, Entry, Index, Layout
from lockstep.layouts import Slice

_BLOCK_ELEMENTS = 1 << 24


class Piece(NamedTuple):
    """A view, with the place of its first element in the whole weight.

    Under a low-rank adapter it also has two factors, which are expanded to its shape and have the
    adapter's rank as a last dimension. Whatever picks from the view then picks from them too. A
    third, of rank 1, scales the sum.
    """

    tensor: torch.Tensor
    start: Index
    factors: tuple[torch.Tensor, ...] = ()

    @property
    def box(self) -> Box:
        return Box(self.start, tuple(self.tensor.shape))

    def map(self, pick: Callable[[torch.Tensor], torch.Tensor], start: Index) -> "Piece":
        return Piece(pick(self.tensor), start, tuple(map(pick, self.factors)))

    def within(self, box: Box) -> "Piece | None":
        """Return what this piece has of a box, if anything."""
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
        """Return the view, or if it has an adapter, a new tensor with that merged."""
        if not self.factors:
            return self.tensor
        dtype = torch.promote_types(self.tensor.dtype, torch.float32)
        left, right, *gain = (
            unexpanded(factor).to(self.tensor.device, dtype) for factor in self.factors
        )
        with torch.autocast(self.tensor.device.type, enabled=False):
            merged = self.tensor + torch.einsum("...r,...r->...", left, right)
        return merged * gain[0][..., 0] if gain else merged

    def blocks(self, dim: int = 0) -> Iterator[torch.Tensor]:
        """Yield the values in slabs, so that about a bucket's worth is merged at once."""
        if not self.factors:
            yield self.tensor
            return
        count = -(-self.tensor.numel() // _BLOCK_ELEMENTS)
        slabs = (tensor.chunk(count, dim) for tensor in (self.tensor, *self.factors))
        for tensor, *factors in zip(*slabs, strict=True):
            yield Piece(tensor, self.start, tuple(factors)).values()


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


class Weight(NamedTuple):
    shape: Index
    dtype: torch.dtype
    pieces: list[Piece]

    @property
    def identity(self) -> Hashable:
        """What is equal for tied weights: their memory, and that of their adapters."""
        return tuple((p.start, *map(_memory, (p.tensor, *p.factors))) for p in self.pieces)

    @classmethod
    def of(cls, value: Any) -> "Weight":
        """Read one value of a state dict."""
        if isinstance(value, DTensor):
            shape, dtype, slices = tuple(value.shape), value.dtype, dtensor.slices_of(value)
        elif zero.is_partitioned(value):
            shape, dtype, slices = zero.shape_of(value), value.dtype, zero.slices_of(value)
        else:
            if isinstance(value, torch.Tensor):
                value = Slice(value, value.shape, [0] * value.ndim)
            slices = list(value) if isinstance(value, list | tuple) else [value]
            if not slices or not all(isinstance(piece, Slice) for piece in slices):
                raise ValueError(
                    f"expected a tensor, a Slice or a list of slices, not {value!r:.60}\n"
                    "hint: name it in ignore if it is not a weight"
                )
            shape, dtype = tuple(map(int, slices[0].shape)), slices[0].tensor.dtype
            if any((tuple(piece.shape), piece.tensor.dtype) != (shape, dtype) for piece in slices):
                raise ValueError("its slices differ in the whole shape or in dtype")
        pieces = [Piece(s.tensor, tuple(map(int, s.start))) for s in slices if s.tensor.numel()]
        for piece in pieces:
            _check_memory(piece.tensor)
        return cls(shape, dtype, pieces)


class Pieces:
    """A rank's weights by name, as they are now."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self.weights = weights

    def layout(self) -> Layout:
        entries, names = {}, defaultdict(list)
        for name, (shape, dtype, pieces) in self.weights.items():
            entries[name] = Entry(shape, dtype, tuple(piece.box for piece in pieces))
            if pieces:
                names[self.weights[name].identity].append(name)
        return Layout(entries, [sorted(group) for group in names.values() if len(group) > 1])

    def require_writable(self) -> None:
        for name, weight in self.weights.items():
            for tensor in (piece.tensor for piece in weight.pieces):
                if any(n > 1 and tensor.stride(dim) == 0 for dim, n in enumerate(tensor.shape)):
                    raise ValueError(
                        f"{name}: it is expanded, so its elements share memory and cannot be "
                        "received\nhint: name it in ignore, or make it contiguous in the model"
                    )

    def views(self, name: str, box: Box) -> list[torch.Tensor]:
        """Return the values of a part, from each piece that has it."""
        found = (piece.within(box) for piece in self.weights[name].pieces)
        return [piece.values() for piece in found if piece]

    def within(self, layout: Layout) -> "Pieces":
        """Return only the boxes of a layout, each of which lies inside one piece."""

        def find(weight: Weight, box: Box) -> Piece:
            parts = (piece.within(box) for piece in weight.pieces)
            return next(part for part in parts if part and part.box == box)

        return Pieces(
            {
                name: weight._replace(pieces=[find(weight, b) for b in layout.entries[name].boxes])
                for name, weight in self.weights.items()
            }
        )

    def snapshot(self) -> "Pieces":
        """Return a copy in the host's memory, in which tied weights are still tied."""
        copies: dict[Hashable, torch.Tensor] = {}

        def copy(piece: Piece) -> Piece:
            if (key := _memory(piece.tensor)) not in copies:
                copies[key] = piece.tensor.to("cpu", copy=True)
            factors = (unexpanded(f).to("cpu", copy=True).expand_as(f) for f in piece.factors)
            return Piece(copies[key], piece.start, tuple(factors))

        return Pieces(
            {n: w._replace(pieces=[*map(copy, w.pieces)]) for n, w in self.weights.items()}
        )


def _memory(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.stride(), tensor.shape


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Return what a tensor and its views have in common, without keeping their memory."""
    return StorageWeakRef(tensor.untyped_storage())


def is_plain(tensor: torch.Tensor) -> bool:
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not wrapper and tensor.layout == torch.strided and not tensor.is_quantized


def _check_memory(tensor: torch.Tensor) -> None:
    if not is_plain(tensor):
        raise ValueError(
            f"this {type(tensor).__name__} is not a plain array of elements\n"
            "hint: pass its inner tensors, described by lockstep.layouts if they are slices"
        )
    if tensor.is_meta or tensor.untyped_storage().nbytes() == 0:
        raise ValueError(
            "it has no memory: it is on the meta device, or its storage was freed\n"
            "hint: load or wake the model first"
        )

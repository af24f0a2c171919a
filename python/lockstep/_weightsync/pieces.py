"""Reads what one rank sends or receives."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from lockstep._weightsync.dtensor import slices_of
from lockstep.layouts import Slice

Source = torch.nn.Module | Mapping[str, Any] | Callable[[], Mapping[str, Any]]
Index = tuple[int, ...]

# What torch.compile and activation checkpointing add to names.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


class Box(NamedTuple):
    start: Index
    size: Index


class Entry(NamedTuple):
    """What a rank has of one weight, without the data."""

    shape: Index
    dtype: torch.dtype
    boxes: tuple[Box, ...]


@dataclass(frozen=True)
class Layout:
    """What a rank tells the planner of one state dict."""

    entries: dict[str, Entry]
    ties: list[list[str]]  # names of the same memory


class Pieces:
    """The slices in a state dict, as they are now."""

    def __init__(self, source: Source | None, ignore: Sequence[str]) -> None:
        self._slices: dict[str, list[Slice]] = {}
        entries = {}
        for key, value in _state_dict(source).items():
            name = _WRAPPERS.sub("", key)
            if name.endswith("_extra_state") or any(fnmatch.fnmatchcase(name, p) for p in ignore):
                continue
            try:
                entries[name], self._slices[name] = _read(value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        self.layout = Layout(entries, _ties(self._slices))

    def require_writable(self) -> None:
        for name, pieces in self._slices.items():
            for tensor in (piece.tensor for piece in pieces):
                if any(n > 1 and tensor.stride(dim) == 0 for dim, n in enumerate(tensor.shape)):
                    raise ValueError(
                        f"{name}: it is expanded, so its elements share memory and cannot be "
                        "received\nhint: name it in ignore, or make it contiguous in the model"
                    )

    def views(self, name: str, box: Box) -> list[torch.Tensor]:
        """Return a view of a box of a weight in each slice that contains it."""
        views = []
        for piece in self._slices[name]:
            index = []
            for low, n, first, length in zip(*box, piece.start, piece.tensor.shape, strict=True):
                if not 0 <= low - first <= length - n:
                    break
                index.append(slice(low - first, low - first + n))
            else:
                views.append(piece.tensor[tuple(index)])
        return views


def _state_dict(source: Source | None) -> Mapping[str, Any]:
    if isinstance(source, torch.nn.parallel.DistributedDataParallel):
        source = source.module
    if isinstance(source, torch.nn.Module):
        return source.state_dict()
    state = source() if callable(source) else {} if source is None else source
    if not isinstance(state, Mapping):
        raise TypeError(
            f"expected a module, a state dict or a function that returns one, not {type(state)}\n"
            "hint: wrap named_parameters() in dict()"
        )
    return state


def _read(value: Any) -> tuple[Entry, list[Slice]]:
    if isinstance(value, DTensor):
        shape, dtype, slices = tuple(value.shape), value.dtype, slices_of(value)
    else:
        if isinstance(value, torch.Tensor):
            value = Slice(value, value.shape, [0] * value.ndim)
        slices = list(value) if isinstance(value, list | tuple) else [value]
        if not slices or not all(isinstance(piece, Slice) for piece in slices):
            raise ValueError(
                f"expected a tensor, a Slice or a list of slices, not {value!r:.60}\n"
                "hint: name it in ignore if it is not a weight"
            )
        shape, dtype = _index(slices[0].shape), slices[0].tensor.dtype
        if any((_index(piece.shape), piece.tensor.dtype) != (shape, dtype) for piece in slices):
            raise ValueError("its slices differ in the whole shape or in dtype")
    slices = [piece for piece in slices if piece.tensor.numel()]
    for piece in slices:
        _check_memory(piece.tensor)
    boxes = tuple(Box(_index(piece.start), tuple(piece.tensor.shape)) for piece in slices)
    return Entry(shape, dtype, boxes), slices


def _index(numbers: Iterable[int]) -> Index:
    return tuple(map(int, numbers))


def _check_memory(tensor: torch.Tensor) -> None:
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapper or tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError(
            f"this {type(tensor).__name__} is not a plain array of elements\n"
            "hint: pass its inner tensors, described by lockstep.layouts if they are slices"
        )
    if tensor.is_meta or tensor.untyped_storage().nbytes() == 0:
        raise ValueError(
            "it has no memory: it is on the meta device, or its storage was freed\n"
            "hint: load or wake the model first"
        )


def _ties(slices: Mapping[str, list[Slice]]) -> list[list[str]]:
    names = defaultdict(list)
    for name, pieces in slices.items():
        views = [(piece.tensor, _index(piece.start)) for piece in pieces]
        memory = tuple((t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), i) for t, i in views)
        names[memory].append(name)
    return [sorted(group) for memory, group in names.items() if memory and len(group) > 1]

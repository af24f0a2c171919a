"""What a rank tells the others of its weights: everything but their values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Index = tuple[int, ...]

CASTABLE = {torch.float64, torch.float32, torch.bfloat16, torch.float16}
"""Any other dtype comes with scales or a meaning that a cast would lose."""

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Box(NamedTuple):
    start: Index
    size: Index

    @classmethod
    def of(cls, start: Iterable[int], size: Iterable[int]) -> "Box":
        return cls(tuple(map(int, start)), tuple(map(int, size)))


class Entry(NamedTuple):
    """What a rank has of one weight."""

    shape: Index
    dtype: torch.dtype
    boxes: tuple[Box, ...] = ()

    def whole(self) -> "Entry":
        box = Box((0,) * len(self.shape), self.shape)
        return self._replace(boxes=(box,) if math.prod(self.shape) else ())


@dataclass(frozen=True)
class Layout:
    entries: dict[str, Entry] = field(default_factory=dict)
    ties: list[list[str]] = field(default_factory=list)  # names of the same memory
    streamed: list[str] | None = None  # the names that come in later waves, if this is a loader's

    def to_json(self) -> Any:
        entries = {name: (e.shape, str(e.dtype), e.boxes) for name, e in self.entries.items()}
        return entries, self.ties, self.streamed

    @classmethod
    def from_json(cls, value: Any) -> "Layout":
        listed, ties, streamed = value
        entries = {
            name: Entry(tuple(shape), DTYPES[dtype], tuple(Box.of(*box) for box in boxes))
            for name, (shape, dtype, boxes) in listed.items()
        }
        return cls(entries, ties, streamed)

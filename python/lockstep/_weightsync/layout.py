"""Describes a rank's weights to the other ranks: everything except the values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Index = tuple[int, ...]

CASTABLE = {torch.float64, torch.float32, torch.bfloat16, torch.float16}
"""The dtypes among which a sync casts. Any other has scales or a meaning that a cast would lose."""

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Box(NamedTuple):
    """A rectangular part of a weight."""

    start: Index
    size: Index

    @classmethod
    def of(cls, start: Iterable[int], size: Iterable[int]) -> "Box":
        return cls(tuple(map(int, start)), tuple(map(int, size)))


class Entry(NamedTuple):
    """The shape and dtype of a whole weight, and the boxes of it that one rank holds."""

    shape: Index
    dtype: torch.dtype
    boxes: tuple[Box, ...] = ()

    def whole(self) -> "Entry":
        """Return the entry of a rank that holds all of this weight."""
        box = Box((0,) * len(self.shape), self.shape)
        return self._replace(boxes=(box,) if math.prod(self.shape) else ())


@dataclass(frozen=True)
class Layout:
    """The weights that one rank sends or receives.

    Attributes:
        entries: The weights by name.
        ties: Each list has the names of weights that are the same memory.
        streamed: For a loader, the names of the weights that it receives whole, in later waves.
            For any other sender or receiver, None.
    """

    entries: dict[str, Entry] = field(default_factory=dict)
    ties: list[list[str]] = field(default_factory=list)
    streamed: list[str] | None = None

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

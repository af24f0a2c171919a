"""Divides a model's weights into layers, and a rank's part of each layer into pieces."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep._offload.checkpoint.file import PAGE
from lockstep._offload.training.arena import StateChunk
from lockstep._offload.training.updates import Update
from lockstep._offload.weight import Weight, round_up

# A shard starts at a multiple of this many elements, as a tensor of PyTorch's allocator does.
_SHARD_ALIGNMENT = 128
# A piece takes about this share of the budget, so that several pieces can be on their way at once.
_PIECE_SHARE = 1 / 32
# Larger transfers are no faster, on a disk or over PCIe.
_MAX_PIECE_BYTES = 2**26
# An update needs one piece's gradient and up to three moments beside the layer's weights.
_PIECES_IN_A_STEP = 4
_MAX_PIECES_IN_A_LAYER = 256


class WeightGroup(NamedTuple):
    """The weights of one layer, and whether that layer is an entry of a ``ModuleList``."""

    name: str
    is_repeated: bool
    weights: list[Weight]


@dataclass(eq=False)
class Shard:
    """This rank's part of a flattened weight, and what is known of that part's state.

    Attributes:
        start: The index of the shard's first element within its layer.
        size: The number of elements, which is the same on every rank. Zeros pad the last ranks.
        factor: The gradient is the stored gradient times this number, or None if there is none.
        squared_norm: The sum of the squares of the stored gradient.
        update: The optimizer's step that has yet to be applied, if there is one.
        moments: The names of the moments that have values.
        scalars: The rest of the optimizer's state, such as the count of steps.
    """

    weight: Weight
    start: int
    size: int
    factor: float | None = None
    squared_norm: torch.Tensor | float = 0.0
    update: Update | None = None
    moments: list[str] = field(default_factory=list)
    scalars: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_gradient(self) -> bool:
        """Whether the stored gradient will be read again."""
        return self.factor is not None or self.update is not None


class Segment(NamedTuple):
    """The elements that a shard and a piece have in common, by their indices in each."""

    shard: Shard
    in_shard: slice
    in_piece: slice
    in_layer: slice


@dataclass(eq=False)
class Piece:
    """A range of a layer's elements, with a chunk for its gradient and for each moment.

    Attributes:
        is_trained: Whether an optimizer updates any of the piece's segments.
    """

    name: str
    size: int
    segments: list[Segment]
    gradient: StateChunk = field(init=False)
    moments: dict[str, StateChunk] = field(default_factory=dict)
    is_trained: bool = False


class Layer:
    """This rank's shards of some weights that are loaded together.

    Attributes:
        size: How many elements the shards take, with the gaps that align them.
        weights: The chunk that holds the shards' weights.
        is_imported: Whether the weights have been read from the checkpoint.
        is_due: Whether the layer has not been opened since the optimizer's last step.
    """

    weights: StateChunk

    def __init__(self, group: WeightGroup, ranks: int) -> None:
        self.name, self.is_repeated = group.name, group.is_repeated
        self.shards: list[Shard] = []
        self.pieces: list[Piece] = []
        self.size = 0
        for weight in group.weights:
            self.shards.append(Shard(weight, self.size, -(-weight.stored.shape.numel() // ranks)))
            self.size += round_up(self.shards[-1].size, _SHARD_ALIGNMENT)
        self.is_imported, self.is_due = False, True

    def cut(self, most: int) -> None:
        """Divide the layer into equal pieces of at most so many elements."""
        count = -(-self.size // most)
        size = min(round_up(-(-self.size // count), _SHARD_ALIGNMENT), most)
        for start in range(0, self.size, size):
            stop, segments = min(start + size, self.size), []
            for shard in self.shards:
                low, high = max(start, shard.start), min(stop, shard.start + shard.size)
                if low < high:
                    spans = (slice(low - base, high - base) for base in (shard.start, start, 0))
                    segments.append(Segment(shard, *spans))
            self.pieces.append(Piece(f"{self.name}[{len(self.pieces)}]", stop - start, segments))


def group_by_layer(model: nn.Module, weights: Mapping[str, Weight]) -> list[WeightGroup]:
    """Put each weight in the outermost entry of a ``ModuleList`` that holds it, or its module."""
    lists = {name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    groups: dict[tuple[str, bool], list[Weight]] = defaultdict(list)
    for weight in dict.fromkeys(weights.values()):
        path = weight.name.split(".")[:-1]
        depth = next((n + 1 for n in range(len(path)) if ".".join(path[:n]) in lists), None)
        groups[".".join(path[:depth]) or type(model).__name__, depth is not None].append(weight)
    return [WeightGroup(*key, members) for key, members in groups.items()]


def divide_budget(
    layers: Sequence[Layer], budget: int, reserved: int, itemsize: int, ranks: int
) -> tuple[int, int]:
    """Return the size of the arena and the largest size of a piece, in bytes.

    Autograd delivers a layer's gradient outside the arena, and several ranks also gather the
    layer's weights outside it. The budget covers both for the repeated layers.

    Raises:
        ValueError: If the budget is too small.
    """
    largest = max(layers, key=lambda layer: layer.size)
    weights = round_up(largest.size * itemsize, PAGE)
    repeated = max((layer.size for layer in layers if layer.is_repeated), default=0)
    outside = reserved + repeated * itemsize * ranks * (1 if ranks == 1 else 2)
    smallest_piece = round_up(weights // _MAX_PIECES_IN_A_LAYER + 1, PAGE)
    if budget < (needed := outside + weights + _PIECES_IN_A_STEP * smallest_piece):
        raise ValueError(
            f"a budget of {budget:,} bytes cannot hold {largest.name} while it is trained\n"
            f"hint: raise budget to at least {needed:,}"
        )
    arena = (budget - outside) // PAGE * PAGE
    piece = min(int(arena * _PIECE_SHARE), _MAX_PIECE_BYTES, (arena - weights) // _PIECES_IN_A_STEP)
    return arena, max(piece // PAGE * PAGE, smallest_piece)

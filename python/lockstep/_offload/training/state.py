"""Reads and changes this rank's shards of the weights, the gradients and the optimizer's state."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lockstep._offload.checkpoint.file import PAGE
from lockstep._offload.checkpoint.stored import StoredTensor
from lockstep._offload.placement.plan import Access
from lockstep._offload.training.arena import StateChunk
from lockstep._offload.training.cache import ChunkCache
from lockstep._offload.training.layout import (
    Layer,
    Piece,
    Segment,
    Shard,
    WeightGroup,
    divide_budget,
)
from lockstep._offload.training.stores import DiskStore, HostStore
from lockstep._offload.training.updates import State, Update, is_moment
from lockstep._offload.weight import OffloadStats, Weight

WEIGHTS = "weights"
"""Where a moment's name is expected, this name stands for the master weights."""


class ShardedState:
    """This rank's part of the training state. No method talks to other ranks.

    Args:
        reserved: How many bytes of the budget go to buffers.
        directory: Where the store is, or None for the host's memory.

    Attributes:
        dtype: The dtype of the master weights, the gradients and the moments.
        piece_bytes: The largest size of a piece's chunk.
    """

    def __init__(
        self,
        groups: Sequence[WeightGroup],
        rank: int,
        ranks: int,
        device: torch.device,
        budget: int,
        reserved: int,
        directory: Path | None,
        stats: OffloadStats,
    ) -> None:
        self._rank = rank
        self.layers = [Layer(group, ranks) for group in groups]
        self.shards = {shard.weight: shard for layer in self.layers for shard in layer.shards}
        self.layer_of = {shard.weight: layer for layer in self.layers for shard in layer.shards}
        is_double = any(weight.dtype == torch.float64 for weight in self.shards)
        self.dtype = torch.float64 if is_double else torch.float32

        itemsize = self.dtype.itemsize
        arena, self.piece_bytes = divide_budget(self.layers, budget, reserved, itemsize, ranks)
        for layer in self.layers:
            layer.cut(self.piece_bytes // itemsize)
        pieces = [piece for layer in self.layers for piece in layer.pieces]
        sizes = {layer.name: layer.size * itemsize for layer in self.layers}
        sizes |= {f"{piece.name}.grad": piece.size * itemsize for piece in pieces}
        # A budget may be far larger than the state, which even three moments do not triple.
        arena = min(arena, 3 * sum(size + PAGE for size in sizes.values()))
        store = HostStore(device) if directory is None else DiskStore(directory, device)
        self.cache = ChunkCache(arena // PAGE * PAGE, device, store, stats)
        chunks = iter(self.cache.new_chunks(sizes, "weights and gradients"))
        for layer in self.layers:
            layer.weights = next(chunks)
        for piece in pieces:
            piece.gradient = next(chunks)

    def reserve_moments(self, names: Mapping[Weight, Iterable[str]]) -> None:
        """Note that some weights are trained, and make any chunks that their moments lack."""
        lacking: dict[str, tuple[Piece, str]] = {}
        for piece in (piece for layer in self.layers for piece in layer.pieces):
            for weight in (each.shard.weight for each in piece.segments):
                if weight in names:
                    piece.is_trained = True
                    new = (name for name in names[weight] if name not in piece.moments)
                    lacking |= {f"{piece.name}.{name}": (piece, name) for name in new}
        sizes = {key: piece.size * self.dtype.itemsize for key, (piece, _) in lacking.items()}
        chunks = self.cache.new_chunks(sizes, "the optimizer's state")
        for (piece, name), chunk in zip(lacking.values(), chunks, strict=True):
            piece.moments[name] = chunk

    def schedule(self, updates: Mapping[Shard, Update]) -> None:
        """End an optimizer step. Each update is applied when its layer is next needed."""
        for layer in self.layers:
            self.apply_pending_update(layer)  # A layer has one if no pass has opened the layer.
            layer.is_due = True
        for shard, update in updates.items():
            shard.update = update
        self.cache.end_trace()

    def forget_moments(self, shards: Iterable[Shard]) -> None:
        """Let a new optimizer start afresh, after any last update of the optimizer before it."""
        for shard in shards:
            if shard.update:
                self.bring_up_to_date(self.layer_of[shard.weight])
            shard.moments, shard.scalars = [], {}

    def apply_pending_update(self, layer: Layer) -> None:
        """Bring a layer up to date if it has an update, and otherwise load nothing."""
        if any(shard.update for shard in layer.shards):
            self.bring_up_to_date(layer)

    def bring_up_to_date(self, layer: Layer) -> None:
        """Read a layer's weights from the checkpoint the first time, and apply its update."""
        if not layer.is_imported:
            self.fill(layer, {(shard, WEIGHTS): shard.weight.stored for shard in layer.shards})
        if layer.is_due:
            self._update(layer)

    def add_gradients(self, layer: Layer, gradients: Mapping[Shard, Tensor]) -> None:
        """Add to the gradients of some of a layer's shards, and note their new norms."""
        self.bring_up_to_date(layer)  # The update needs the gradient as it was.
        squares: dict[Shard, list[Tensor]] = {shard: [] for shard in gradients}
        for piece in layer.pieces:
            if segments := [segment for segment in piece.segments if segment.shard in gradients]:
                chunks, is_fresh = (piece.gradient,), not _is_gradient_needed(piece)
                (stored,) = self._use(Access(chunks, writes=chunks, overwrites=chunks * is_fresh))
                for shard, in_shard, in_piece, _ in segments:
                    total, part = stored[in_piece], gradients[shard][in_shard]
                    if shard.factor:
                        torch.add(part, total, alpha=shard.factor, out=total)
                    else:
                        total.copy_(part)
                    squares[shard].append(torch.dot(total, total))
                piece.gradient.is_changed = True
        for shard, parts in squares.items():
            shard.factor, shard.squared_norm = 1.0, torch.stack(parts).sum()

    def clear_gradient(self, shard: Shard) -> None:
        """Do what setting a parameter's ``grad`` to None does."""
        shard.factor = None
        _discard_unneeded_gradients(self.layer_of[shard.weight])

    def fill(self, layer: Layer, sources: Mapping[tuple[Shard, str], StoredTensor]) -> None:
        """Read this rank's part of whole tensors into the named moments or weights of shards."""
        for chunk, (shard, in_shard, *_), name, values in self.parts(layer, sources):
            source = sources[shard, name]
            start = self._rank * shard.size + in_shard.start
            count = min(max(source.shape.numel() - start, 0), len(values))
            if values.is_cpu:
                source.span(start, start + count).read_into(values[:count])
            else:
                values[:count] = source.span(start, start + count).read(self.dtype)
            values[count:] = 0
            chunk.is_changed = True
        layer.is_imported = True

    def parts(
        self, layer: Layer, wanted: Iterable[tuple[Shard, str]]
    ) -> Iterator[tuple[StateChunk, Segment, str, Tensor]]:
        """Yield the values of the named moments or weights of shards, one segment at a time."""
        wanted = set(wanted)
        for piece in layer.pieces:
            for name, chunk in {WEIGHTS: layer.weights, **piece.moments}.items():
                for segment in piece.segments:
                    if (segment.shard, name) in wanted:
                        span = segment.in_layer if name == WEIGHTS else segment.in_piece
                        (values,) = self.cache.get((chunk,))
                        yield chunk, segment, name, values.view(self.dtype)[span]

    def _update(self, layer: Layer) -> None:
        """Apply a layer's pending updates.

        A trained layer takes these steps even before it has any update, which loads nothing. The
        first optimizer step then has the same trace as all later ones, and so gives their plan.
        """
        states: dict[Shard, tuple[list[str], State]] = {}
        for piece in layer.pieces:
            if not piece.is_trained:
                continue
            changed = (layer.weights, *piece.moments.values())
            *values, gradient = self._use(Access((*changed, piece.gradient), writes=changed))
            moments = dict(zip(piece.moments, values[1:], strict=True))
            for segment in piece.segments:
                if segment.shard.update:
                    states[segment.shard] = _update_segment(segment, values[0], gradient, moments)
                    for chunk in changed:
                        chunk.is_changed = True
            if all(segment.shard.factor is None for segment in piece.segments):
                piece.gradient.discard()
        for shard, (names, scalars) in states.items():
            shard.update, shard.moments, shard.scalars = None, names, scalars
        layer.is_due = False

    def _use(self, step: Access[StateChunk]) -> list[Tensor]:
        return [values.view(self.dtype) for values in self.cache.use(step)]


def _update_segment(
    segment: Segment, weights: Tensor, gradient: Tensor, moments: Mapping[str, Tensor]
) -> tuple[list[str], State]:
    """Update a segment, and return the names of its moments and the rest of its new state."""
    shard, weights, gradient = segment.shard, weights[segment.in_layer], gradient[segment.in_piece]
    assert shard.update
    rule, options, factor = shard.update
    if not factor:
        gradient = torch.zeros_like(gradient)
    elif shard.factor is not None:  # The user has not cleared the gradient, so it must not change.
        gradient = gradient * factor
    elif factor != 1:
        gradient.mul_(factor)
    views = {name: values[segment.in_piece] for name, values in moments.items()}
    # Each segment of a shard starts from the same scalars, such as the count of steps.
    state = copy.deepcopy(shard.scalars) | {name: views[name] for name in shard.moments}
    state = rule.apply(options, weights, gradient, state)
    names = [name for name, value in state.items() if is_moment(value, weights)]
    for name in names:
        if (value := state.pop(name)) is not views[name]:
            views[name].copy_(value)
    return names, state


def _is_gradient_needed(piece: Piece) -> bool:
    return any(segment.shard.needs_gradient for segment in piece.segments)


def _discard_unneeded_gradients(layer: Layer) -> None:
    for piece in layer.pieces:
        if not _is_gradient_needed(piece):
            piece.gradient.discard()

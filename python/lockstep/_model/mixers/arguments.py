"""Moves a mixer's arguments from a packed row to a rectangle, and its outputs back.

Models pass their mixers all sorts of tensors, such as rotary angles, masks and biases. What each
dimension means is learned by comparing two calls on the same few samples: one with a packed row,
and one with a plain batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep._model.attention.masks import LayerMask

# The keys and indices that lead to a value through nested tuples, lists and dictionaries.
Path = tuple[Any, ...]


class Arguments(NamedTuple):
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield everything inside nested tuples, lists and dictionaries, with its path."""
    if isinstance(value, dict | tuple | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def with_leaves(value: Any, new: dict[Path, Any], path: Path = ()) -> Any:
    """Replace some leaves. A container without any of them stays the same object."""
    if path in new or not any(each[: len(path)] == path for each in new):
        return new.get(path, value)
    if isinstance(value, dict):
        return type(value)(**{k: with_leaves(v, new, (*path, k)) for k, v in value.items()})
    items = [with_leaves(item, new, (*path, key)) for key, item in enumerate(value)]
    return getattr(value, "_make", type(value))(items)


@dataclass(frozen=True)
class Axes:
    """Which dimensions of a tensor count samples and tokens.

    Attributes:
        batch: The dimension that grows with the number of samples, if there is one.
        tokens: The dimensions that grow with the number of tokens. A dense mask has two.
        is_flat: Whether one dimension counts the tokens of all samples, one sample after another.
        by_index: Whether the values depend only on a token's index, as those of a causal mask do.
            Every sample then gets the values of the row's first tokens, and not of its own tokens.
    """

    batch: int | None
    tokens: tuple[int, ...]
    is_flat: bool = False
    by_index: bool = False

    def take(self, values: Tensor, indices: Tensor, row_length: int) -> Tensor:
        """Return the values for a rectangle, given those for the packed row."""
        rows, width = indices.shape
        if self.by_index:
            for dim in self.tokens:
                values = values.narrow(dim, 0, values.shape[dim] - row_length + width)
            if self.batch is not None:
                return values.repeat([rows if d == self.batch else 1 for d in range(values.ndim)])
            return values
        indices = indices.flatten().to(values.device)
        if self.is_flat:
            return values.index_select(self.tokens[0], indices)
        assert self.batch is not None
        dims = self.batch, *self.tokens
        taken = values.movedim(dims, (0, 1))[0].index_select(0, indices)
        return taken.view(rows, width, *taken.shape[1:]).movedim((0, 1), dims).contiguous()

    def by_token(self, values: Tensor, rows: int) -> Tensor:
        """Return a rectangle's values with one dimension in front that counts all its tokens."""
        if self.batch is not None:
            return values.movedim((self.batch, *self.tokens), (0, 1)).flatten(0, 1)
        values = values.movedim(self.tokens[0], 0)
        return values if self.is_flat else torch.cat([values] * rows)

    def as_row(self, values: Tensor) -> Tensor:
        """Give the values of a packed row, in the form of ``by_token``, the mixer's own shape."""
        if self.batch is None:
            return values.movedim(0, self.tokens[0])
        return values[None].movedim((0, 1), (self.batch, *self.tokens))


@dataclass(frozen=True)
class ByRectangle:
    """Takes the place of a mixer's output that has no place in a packed row.

    Attention weights are such an output, and so are the keys that an indexer has selected. A later
    mixer that receives this object gets the output for its rectangle. Other code fails on it.
    """

    values: Sequence[Any]


@dataclass(frozen=True)
class Signature:
    """What the tensors in a mixer's calls mean.

    Attributes:
        inputs: The axes of each argument that depends on the layout.
        outputs: The axes of each output that has values for each token.
    """

    inputs: dict[Path, Axes]
    outputs: dict[Path, Axes]

    @classmethod
    def learn(
        cls, packed: Arguments, plain: Arguments, plain_output: Any, indices: Tensor
    ) -> "Signature":
        """Compare two calls on the same samples.

        Args:
            indices: For each token of the plain batch, its index in the packed row.
        """
        in_plain = dict(leaves(plain))
        inputs = {
            path: axes
            for path, value in leaves(packed)
            if isinstance(value, Tensor) and isinstance(in_plain.get(path), Tensor)
            if (axes := _input_axes(value, in_plain[path], indices))
        }
        return cls(inputs, output_axes(plain_output, *indices.shape))

    def for_rectangle(
        self, packed: Arguments, number: int, indices: Tensor, row_length: int
    ) -> Arguments:
        """Return the arguments for one of a row's rectangles."""
        new = {}
        for path, value in leaves(packed):
            if isinstance(value, LayerMask):
                new[path] = value.for_plain_batch(*indices.shape)
            elif isinstance(value, ByRectangle):
                new[path] = value.values[number]
            elif isinstance(value, Tensor) and path in self.inputs:
                new[path] = self.inputs[path].take(value, indices, row_length)
        arguments: Arguments = with_leaves(packed, new)
        return arguments

    def joined(self, outputs: Sequence[Any], indices: Sequence[Tensor], order: Tensor) -> Any:
        """Return the output for the packed row, given the output for each rectangle."""
        new: dict[Path, Any] = {}
        by_path = [dict(leaves(output)) for output in outputs]
        for path, first in by_path[0].items():
            parts: list[Any] = [each.get(path) for each in by_path]
            if axes := self.outputs.get(path):
                tokens = torch.cat([*map(axes.by_token, parts, map(len, indices))])
                new[path] = axes.as_row(tokens.index_select(0, order.to(tokens.device)))
            elif any(part is not first for part in parts):
                new[path] = ByRectangle(parts)
        return with_leaves(outputs[0], new)


def _input_axes(packed: Tensor, plain: Tensor, indices: Tensor) -> Axes | None:
    """Return the axes that turn one tensor into the other, or None if no dimension differs."""
    (rows, width), row_length = indices.shape, int(indices.max()) + 1
    sizes = list(zip(packed.shape, plain.shape, strict=True))

    def dims(test: Callable[[int, int], bool]) -> tuple[int, ...]:
        return tuple(dim for dim, pair in enumerate(sizes) if test(*pair))

    if flat := dims(lambda p, q: (p, q) == (row_length, rows * width)):
        return Axes(None, flat, is_flat=True)
    batch = next(iter(dims(lambda p, q: p * rows == q)), None)
    tokens = dims(lambda p, q: p - row_length == q - width)
    if batch is None and not tokens:
        return None
    axes = Axes(batch, tokens)
    may_be_by_token = batch is not None and [sizes[d][0] for d in (batch, *tokens)] == [
        1,
        row_length,
    ]
    choices = [axes] * may_be_by_token + [replace(axes, by_index=True)]

    def error(choice: Axes) -> float:
        return float((choice.take(packed, indices, row_length).float() - plain.float()).abs().sum())

    return min(choices, key=error)


def output_axes(output: Any, rows: int, width: int) -> dict[Path, Axes]:
    """Return the axes of those outputs for a plain batch that have real values for each token."""
    found = [
        (path, axes)
        for path, value in leaves(output)
        if isinstance(value, Tensor) and value.is_floating_point()
        if (axes := _token_axes(value.shape, rows, width))
    ]
    # A further output whose tokens come after its heads holds attention weights.
    return dict(found[:1] + [(path, axes) for path, axes in found[1:] if axes.tokens[0] < 2])


def _token_axes(shape: torch.Size, rows: int, width: int) -> Axes | None:
    if rows * width in shape:
        return Axes(None, (shape.index(rows * width),), is_flat=True)
    if shape.count(width) != 1:
        return None
    return Axes(shape.index(rows) if rows in shape else None, (shape.index(width),))

"""Finds the samples in the batch that a caller passed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lockstep._model.images.table import ImageTable
from lockstep._model.segments import Indices
from lockstep._pack_model.arguments import BackboneCall, UnpackableError
from lockstep._pack_model.images import CallsImages, unpackable_attachment

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class CallersBatch:
    """The caller's batch as NumPy arrays, each of the shape [rows, width].

    A token's *index* counts through all rows, so each sample is a range of indices.

    Attributes:
        tokens: The token ids, in which any images are marked, or None if embeddings are packed.
        is_real: Which tokens are not padding.
        is_first: Which tokens begin a sample.
        given_positions: The caller's ``position_ids``, if it passed any.
        earlier_highest_position: The highest position before ``up_to`` dropped any tokens.
        images: The call's images, if it has any.
        further_axes: If the model gives images positions with several axes, those after the first,
            in the shape [axes, rows, width]. The first axis is then in ``given_positions``.
    """

    tokens: Indices | None
    is_real: Flags
    is_first: Flags
    given_positions: Indices | None
    earlier_highest_position: int = 0
    images: CallsImages | None = None
    further_axes: Indices | None = None

    @classmethod
    def of(cls, call: BackboneCall, table: ImageTable | None = None) -> "CallersBatch":
        """Read a call, or raise an UnpackableError if its samples are not known for certain.

        Args:
            table: The table that numbers the call's images, if other calls use it too.
        """
        if name := unpackable_attachment(call):
            raise UnpackableError(f"it has {name}")
        batch = cls.of_tokens(call)
        if not call.attachments:
            return batch
        assert batch.tokens is not None
        images, marked = CallsImages.read(call, batch.tokens, batch.starts, table or ImageTable())
        if (batch.tokens[~batch.is_real] == images.format.placeholder).any():
            raise UnpackableError("its attention_mask hides a part of an image")
        return replace(batch, tokens=marked, images=images)

    @classmethod
    def of_tokens(cls, call: BackboneCall) -> "CallersBatch":
        """Like ``of``, but leave the call's images out."""
        given, shape = call.given, tuple(call.tokens.shape[:2])
        for name in () if call.attachments else call.token_types:
            if given[name].any():
                raise UnpackableError(f"its {name} are not all zero")
        mask, positions = (_as_array(given, n, shape) for n in ("attention_mask", "position_ids"))
        if "cache_position" in given and given["cache_position"].tolist() != [*range(shape[1])]:
            raise UnpackableError("its cache_position does not count from zero")

        is_real = np.ones(shape, bool) if mask is None else mask != 0
        if not is_real.any():
            raise UnpackableError("it is all padding")
        is_first = _firsts_by_mask(mask, is_real)
        if "cu_seq_lens_q" in given:
            is_first |= _firsts_by_offsets(given["cu_seq_lens_q"].cpu().numpy(), is_real)
        if positions is not None:
            only_positions = mask is None and "cu_seq_lens_q" not in given
            is_first |= _firsts_by_positions(positions, is_real & ~is_first, only_positions)
        tokens = _as_array(given, "input_ids", shape) if call.packs_ids else None
        return cls(tokens, is_real, is_first, positions)

    def with_image_positions(self, call: BackboneCall) -> "CallersBatch":
        """Return the batch with any positions that the model computes from the call's images."""
        if self.images is None or self.given_positions is not None:
            return self
        if (axes := self.images.format.positions(call.given)) is None:
            return self
        highest = int(axes.max())
        return replace(
            self, given_positions=axes[0], further_axes=axes[1:], earlier_highest_position=highest
        )

    def up_to(self, is_read: Flags) -> "CallersBatch":
        """Turn the tokens after the last one that is read in each sample into padding.

        A sample in which nothing is read keeps its first token, so the samples stay the same.
        All images are kept too, with the token that follows each.
        """
        indices = np.arange(is_read.size).reshape(is_read.shape)
        is_wanted = (is_read & self.is_real) | self.is_first
        if self.images and self.tokens is not None:
            is_image = (self.tokens == self.images.format.placeholder) | (self.tokens < 0)
            is_wanted |= is_image | (np.roll(is_image, 1) & self.is_real)
        lasts = np.maximum.reduceat((indices * is_wanted).ravel(), self.starts)
        is_needed = indices <= lasts[self.is_first.cumsum().reshape(is_read.shape) - 1]
        is_real = self.is_real & is_needed
        return replace(self, is_real=is_real, earlier_highest_position=self.highest_position)

    @cached_property
    def starts(self) -> Indices:
        """The index of each sample's first token."""
        return np.flatnonzero(self.is_first)

    @cached_property
    def lengths(self) -> Indices:
        """The length of each sample."""
        return np.add.reduceat(self.is_real.ravel(), self.starts, dtype=np.int64)

    @cached_property
    def is_packed(self) -> bool:
        """Whether any row holds several samples."""
        return bool(self.is_first.sum(axis=1).max() > 1)

    @cached_property
    def last_left_padding(self) -> Indices:
        """The index of each padding token that comes right before a row's first real token.

        The model's output at that padding predicts the real token, so a loss may read it.
        """
        (rows,) = np.nonzero(self.is_real.any(axis=1) & ~self.is_real[:, 0])
        return np.asarray(rows * self.is_real.shape[1] + self.is_real[rows].argmax(axis=1) - 1)

    def positions(self, from_zero: bool) -> Indices:
        """Return each token's position. The caller's own positions are never changed.

        Args:
            from_zero: Whether a sample that is padded on the left counts from its first token,
                and not from the start of its row. The samples of a packed row always do.
        """
        if self.given_positions is not None:
            return self.given_positions
        columns = np.broadcast_to(np.arange(self.is_real.shape[1]), self.is_real.shape)
        if not (from_zero or self.is_packed):
            return columns
        first_columns = np.maximum.accumulate(columns * self.is_first, axis=1)
        return np.asarray((columns - first_columns) * self.is_real)

    @cached_property
    def highest_position(self) -> int:
        """The highest position that the model would see in the unpacked call, padding included."""
        return max(int(self.positions(from_zero=False).max()), self.earlier_highest_position)


def _as_array(given: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Indices | None:
    """Return an argument that has an integer for each token, or None if it was not passed."""
    if (value := given.get(name)) is None:
        return None
    shapes = (shape, (1, shape[1])) if name == "position_ids" else (shape,)
    if not (isinstance(value, Tensor) and value.shape in shapes):
        raise UnpackableError(f"its {name} does not have one value for each token")
    value = value.detach().cpu()
    if value.is_floating_point() and (value != value.round()).any():
        raise UnpackableError(f"its {name} has fractions")
    return np.broadcast_to(value.long().numpy(), shape)


def _firsts_by_mask(mask: Indices | None, is_real: Flags) -> Flags:
    """Find the first tokens by a mask that has 1 for real tokens, or that numbers the samples."""
    is_first = is_real.copy()
    is_first[:, 1:] &= False if mask is None else mask[:, 1:] != mask[:, :-1]
    if mask is not None and is_first.sum() > is_real.any(axis=1).sum():
        rows_and_numbers = np.stack([np.nonzero(is_first)[0], mask[is_first]])
        if np.unique(rows_and_numbers, axis=1).shape != rows_and_numbers.shape:
            raise UnpackableError("its attention_mask hides tokens in the middle of a sample")
    return is_first


def _firsts_by_offsets(offsets: Indices, is_real: Flags) -> Flags:
    """Find the first tokens by offsets that count through all rows, with or without the padding."""
    counted = np.arange(is_real.size) if offsets[-1] == is_real.size else np.flatnonzero(is_real)
    if offsets.ndim != 1 or offsets[-1] != len(counted) or (np.diff(offsets) < 0).any():
        raise UnpackableError("its cu_seq_lens_q does not end at its number of tokens")
    is_first = np.zeros_like(is_real)
    is_first.flat[counted[offsets[offsets < len(counted)]]] = True
    return is_first & is_real


def _firsts_by_positions(positions: Indices, is_inside: Flags, only_positions: bool) -> Flags:
    """Find the further first tokens, at which the positions restart.

    transformers' attention implementations disagree about some batches, which then run unpacked.

    Args:
        is_inside: Which real tokens do not begin a sample according to the other arguments.
        only_positions: Whether the call has no other argument that marks its samples.
    """
    restarts: Flags = is_inside & (positions == 0)
    if restarts.any() and not only_positions:
        raise UnpackableError("its position_ids restart where nothing else begins a sample")
    if only_positions and (is_inside & ~restarts)[:, 1:][np.diff(positions) != 1].any():
        raise UnpackableError("its position_ids jump, which may or may not begin a sample")
    return restarts

"""Finds the samples in the batch that a caller passed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lockstep._model.segments import Places
from lockstep._pack_model.arguments import Arguments, UnpackableError

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class CallersBatch:
    """A batch on the host. Each array has the shape [rows, width].

    An *index* counts through all rows, and a sample is a range of indices.

    Attributes:
        tokens: The ids, or None if embeddings are packed.
        real: Which tokens are not padding.
        begins: Which tokens are the first of a sample.
        given_positions: The caller's ``position_ids``, if it passed any.
    """

    tokens: Places | None
    real: Flags
    begins: Flags
    given_positions: Places | None

    @classmethod
    def of(cls, call: Arguments) -> "CallersBatch":
        """Read a call, or raise an UnpackableError if its samples are not known for certain."""
        given, shape = call.given, tuple(call.tokens.shape[:2])
        for name in call.attachments:
            raise UnpackableError(f"it has {name}")
        for name in call.token_types:
            if given[name].any():
                raise UnpackableError(f"its {name} are not all zero")
        mask, positions = (_on_host(given, n, shape) for n in ("attention_mask", "position_ids"))
        if "cache_position" in given and given["cache_position"].tolist() != [*range(shape[1])]:
            raise UnpackableError("its cache_position does not count from zero")

        real = np.ones(shape, bool) if mask is None else mask != 0
        if not real.any():
            raise UnpackableError("it is all padding")
        begins = _begins_by_mask(mask, real)
        if "cu_seq_lens_q" in given:
            begins |= _begins_by_bounds(given["cu_seq_lens_q"].cpu().numpy(), real)
        if positions is not None:
            alone = mask is None and "cu_seq_lens_q" not in given
            begins |= _begins_by_positions(positions, real & ~begins, alone)
        tokens = _on_host(given, "input_ids", shape) if call.packs_ids else None
        return cls(tokens, real, begins, positions)

    @cached_property
    def starts(self) -> Places:
        return np.flatnonzero(self.begins)

    @cached_property
    def lengths(self) -> Places:
        return np.add.reduceat(self.real.ravel(), self.starts, dtype=np.int64)

    @cached_property
    def is_packed(self) -> bool:
        """Whether any row holds several samples."""
        return bool(self.begins.sum(axis=1).max() > 1)

    @cached_property
    def last_left_padding(self) -> Places:
        """The index of the padding right before each row's first token, which predicts it."""
        (rows,) = np.nonzero(self.real.any(axis=1) & ~self.real[:, 0])
        return np.asarray(rows * self.real.shape[1] + self.real[rows].argmax(axis=1) - 1)

    def positions(self, from_zero: bool) -> Places:
        """Return each token's position.

        Args:
            from_zero: Whether a sample that is padded on the left counts from its first token,
                and not from the start of its row. The samples of a packed row always do.
        """
        if self.given_positions is not None:
            return self.given_positions
        columns = np.broadcast_to(np.arange(self.real.shape[1]), self.real.shape)
        if not (from_zero or self.is_packed):
            return columns
        firsts = np.maximum.accumulate(columns * self.begins, axis=1)
        return np.asarray((columns - firsts) * self.real)

    @cached_property
    def farthest_position(self) -> int:
        """The highest position that the model would have seen, in padding too."""
        return int(self.positions(from_zero=False).max())


def _on_host(given: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Places | None:
    if (value := given.get(name)) is None:
        return None
    shapes = (shape, (1, shape[1])) if name == "position_ids" else (shape,)
    if not (isinstance(value, Tensor) and value.shape in shapes):
        raise UnpackableError(f"its {name} does not have one value for each token")
    value = value.detach().cpu()
    if value.is_floating_point() and (value != value.round()).any():
        raise UnpackableError(f"its {name} has fractions")
    return np.broadcast_to(value.long().numpy(), shape)


def _begins_by_mask(mask: Places | None, real: Flags) -> Flags:
    """A mask has 1 for each token of a row's sample, or numbers a row's samples from 1."""
    begins = real.copy()
    begins[:, 1:] &= False if mask is None else mask[:, 1:] != mask[:, :-1]
    if mask is not None and begins.sum() > real.any(axis=1).sum():
        numbers = np.stack([np.nonzero(begins)[0], mask[begins]])
        if np.unique(numbers, axis=1).shape != numbers.shape:
            raise UnpackableError("its attention_mask hides tokens in the middle of a sample")
    return begins


def _begins_by_bounds(bounds: Places, real: Flags) -> Flags:
    """The bounds count through all rows, either with the padding or without it."""
    counted = np.arange(real.size) if bounds[-1] == real.size else np.flatnonzero(real)
    if bounds.ndim != 1 or bounds[-1] != len(counted) or (np.diff(bounds) < 0).any():
        raise UnpackableError("its cu_seq_lens_q does not end at its number of tokens")
    begins = np.zeros_like(real)
    begins.flat[counted[bounds[bounds < len(counted)]]] = True
    return begins & real


def _begins_by_positions(positions: Places, inside: Flags, alone: bool) -> Flags:
    """Return the tokens, among those inside a sample so far, at which the positions restart.

    Where transformers' attention implementations disagree on the samples, the call runs as it is.

    Args:
        alone: Whether the positions are all that the call says of its samples.
    """
    restarts: Flags = inside & (positions == 0)
    if restarts.any() and not alone:
        raise UnpackableError("its position_ids restart where nothing else begins a sample")
    if alone and (inside & ~restarts)[:, 1:][np.diff(positions) != 1].any():
        raise UnpackableError("its position_ids jump, which may or may not begin a sample")
    return restarts

"""Gives each token of the caller's batch the position that it will have in the packed row."""

from dataclasses import dataclass

import numpy as np

from lockstep._model.segments import Indices
from lockstep._pack_model.batch import CallersBatch, Flags


@dataclass(frozen=True)
class PositionedBatch:
    """The caller's batch, with a position for each token.

    Attributes:
        pairs: The token id and the position at each index, in the shape [indices, 2]. If embeddings
            are packed, the index itself takes the place of the token id. A position with
            several axes has a column for each.
        computed_padding: The indices of the padding tokens whose outputs are computed, because a
            loss may read them.
        highest_position: A position that no real token has but that must occur in the packed row,
            or None.
    """

    batch: CallersBatch
    pairs: Indices
    computed_padding: Indices
    highest_position: int | None

    @classmethod
    def of(
        cls,
        batch: CallersBatch,
        *,
        from_zero: bool,
        computes_left_padding: bool = False,
        keeps_highest_position: bool = False,
    ) -> "PositionedBatch":
        """Choose the positions of a batch's tokens.

        Args:
            from_zero: Whether a sample that is padded on the left counts from its first token.
            computes_left_padding: Whether to compute the padding that predicts a row's first token.
            keeps_highest_position: Whether the packed row must have the highest position of the
                unpacked call. LongRoPE and dynamic RoPE choose all tokens' frequencies by it.
        """
        tokens = np.arange(batch.is_real.size) if batch.tokens is None else batch.tokens.ravel()
        positions = batch.positions(from_zero)
        is_lost = keeps_highest_position and positions[batch.is_real].max() < batch.highest_position
        axes = [positions, *(() if batch.further_axes is None else batch.further_axes)]
        return cls(
            batch,
            np.stack([tokens, *(axis.ravel() for axis in axes)], axis=1),
            batch.last_left_padding if computes_left_padding else np.empty(0, np.int64),
            batch.highest_position if is_lost else None,
        )

    @property
    def is_skipped(self) -> Flags:
        """Which tokens of the caller's batch are padding that is not computed."""
        is_skipped = ~self.batch.is_real
        is_skipped.flat[self.computed_padding] = False
        return is_skipped

    @property
    def samples(self) -> list[Indices]:
        """The pairs of each sample."""
        spans = zip(self.batch.starts.tolist(), self.batch.lengths.tolist(), strict=True)
        return [self.pairs[start : start + length] for start, length in spans]

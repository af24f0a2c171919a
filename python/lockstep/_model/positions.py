"""The positions of a model that does not count them from zero.

RoBERTa and its relatives reserve one row of their table of positions for the pad token. They count
the other tokens from the next row on, but only if the caller passes no ``position_ids``. A packed
call must pass them, so Lockstep counts in the same way. The check verifies the result.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._model.attention.masks import LayoutMask
from lockstep._model.bounds import SampleBounds
from lockstep._model.segments import Segments, join_ranges


def counting_after(pad_token: int, tokens: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Make the positions in a packed call's arguments start after a pad token, and skip it.

    Args:
        pad_token: The model's ``positions_after``.
        tokens: The call's token ids, or its embeddings, among which the model skips nothing.
    """
    mask: LayoutMask = kwargs["attention_mask"]
    positions = kwargs["position_ids"] + pad_token + 1
    if not tokens.is_floating_point():
        is_pad = tokens[0] == pad_token
        skipped = nn.functional.pad(_count_before(is_pad, mask.row.samples), (0, mask.row.padding))
        positions = (positions - skipped).masked_fill(is_pad, pad_token)
    return kwargs | {"position_ids": positions}


def _count_before(flags: Tensor, samples: SampleBounds | Segments) -> Tensor:
    """Count, for each token of a packed row, the earlier tokens of its sample that have a flag."""
    values = flags.long()
    if isinstance(samples, Segments):
        keys = samples.keys(None, values.device)
        values = samples.fetch(values, None) if samples.exchanges else values
        values, seen, own = values[keys.indices], keys.bounds.lengths, samples.bounds.lengths
    else:
        seen = own = samples.lengths
    # Each segment's own tokens are the last of the tokens that the segment sees.
    ends = np.cumsum(seen)
    tokens, firsts = join_ranges(zip(ends - own, own, strict=True)), np.repeat(ends - seen, own)
    totals = values.cumsum(0) - values
    return totals[torch.from_numpy(tokens)] - totals[torch.from_numpy(firsts)]

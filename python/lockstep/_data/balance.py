"""Balances one step's samples across ranks, without needing their tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lockstep._data.arrays import Ints, to_numpy
from lockstep._data.plans.batch import PackedBatch
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.settings import Attention, Layout, Settings, as_integer
from lockstep._data.sources.whole import window_of_lengths
from lockstep._errors import InputError, RowNumber
from lockstep._model.cost import Cost


def balance(
    lengths: ArrayLike,
    max_tokens: int | None,
    num_replicas: int,
    *,
    align: int = 1,
    max_samples: int | None = None,
    groups: ArrayLike | None = None,
    group_size: int | None = None,
    layout: Layout = "packed",
    cost: Cost | None = None,
    hidden_size: int | None = None,
    attention: Attention | None = None,
    block_hashes: Sequence[ArrayLike] | None = None,
    block_size: int = 1,
) -> list[list[PackedBatch]]:
    """Divide the samples of one step, such as fresh rollouts, into batches for each rank.

    All ranks get the same number of batches, as few as will do, and nearly the same cost. If there
    are too few samples for that, some batches are ``filler``. The same arguments give the same
    result everywhere, and nothing is communicated.

    Args:
        lengths: The token count of every sample.
        max_tokens: The most tokens in one batch, or None for no limit.
        num_replicas: The number of ranks.
        block_hashes: For each sample, an integer for each of its whole blocks of ``block_size``
            tokens, which is equal for equal blocks. The batches are then planned for a model that
            shares prefixes, as under ``pack_model``. The leading blocks that the samples of a
            batch have in common count only once, towards ``max_tokens`` and in the cost.
        block_size: The number of tokens in a block. If it is 1, the tokens can serve as hashes.
        align: As for ``PackedSampler``, and so are all the remaining arguments.

    Returns:
        The batches of each rank. A batch lists the indices of its samples in ``lengths``.
    """
    settings = Settings.of(
        is_one_step=True,
        max_tokens=max_tokens,
        num_replicas=num_replicas,
        align=align,
        max_samples=max_samples,
        groups=groups,
        group_size=group_size,
        layout=layout,
        cost=cost,
        hidden_size=hidden_size,
        attention=attention,
    )
    window = window_of_lengths(lengths, groups, settings)
    if block_hashes is None:
        return [window.batches(0, rank) for rank in range(settings.num_replicas)]
    if settings.align > 1 or settings.layout == "padded":
        other = "align" if settings.align > 1 else "layout='padded'"
        raise InputError(f"block_hashes cannot go with {other}", "leave one of them out")
    size = as_integer("block_size", block_size, 1)
    window = window.sharing(_prefixes(block_hashes, size, window.problem.spans.lengths))
    return [window.whole_samples(rank) for rank in range(settings.num_replicas)]


def _prefixes(block_hashes: Sequence[ArrayLike], block_size: int, lengths: Ints) -> Prefixes:
    hint = "pass length // block_size hashes for each sample"
    if len(block_hashes) != len(lengths):
        problem = (
            f"block_hashes has {len(block_hashes):,} samples, but lengths has {len(lengths):,}"
        )
        raise InputError(problem, hint, ["block_hashes"])
    hashes = [_as_hashes(own) for own in block_hashes]
    for number, (own, length) in enumerate(zip(hashes, lengths, strict=True)):
        if own.shape != (length // block_size,):
            problem = f" has {length:,} tokens, but its block_hashes have the shape {own.shape}"
            raise InputError([RowNumber(number), problem], hint, ["block_hashes"])
    of_blocks = Prefixes.of(hashes)
    return replace(of_blocks, shared=of_blocks.shared * block_size)


def _as_hashes(values: ArrayLike) -> Ints:
    """Return the lowest 64 bits of each integer."""
    hashes = to_numpy(values)
    if hashes.dtype.kind not in "iu":  # NumPy rounds a list of unsigned 64-bit hashes to floats.
        hashes = np.asarray(np.array(values, object) % 2**64)
    return hashes.astype(np.uint64)

"""Divides the samples of all ranks into packed batches, and moves tensors to and from those.

All ranks learn each sample's length and a hash of each block of its tokens, and make the same plan
from those. The tokens then go only to the rank that computes them. Everything travels in host
memory, over the gloo backend that verl's process group always has. The tensors are small, and an
all-to-all over NCCL would keep buffers on each GPU for every other rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

import lockstep
from lockstep.verl._mini_batch import IGNORE_INDEX, Sample

# The planner sees prefixes in whole blocks of this many tokens, so the hashes are a sixteenth of
# the tokens' size. The model itself compares real tokens, so a collision cannot change a result.
_BLOCK_SIZE = 16
_MULTIPLIERS = np.random.default_rng(0).integers(2**64, size=_BLOCK_SIZE, dtype=np.uint64) | 1
# The head gets a hidden state for each token of each sample, shared or not. A batch has at most
# this many of those for each token of its budget. They then take less memory than the
# checkpointed activations of a model with as many layers.
_MOST_STATES_PER_TOKEN = 16


class _Summary(NamedTuple):
    """What a rank tells the other ranks about its samples that have labels."""

    rows: list[int]
    lengths: list[int]
    label_counts: list[int]
    hashes: list[NDArray[np.uint32]]
    max_tokens: int


@dataclass(frozen=True)
class _Route:
    """How many rows of a tensor this rank sends to each rank, and receives from each rank."""

    sends: list[int]
    receives: list[int]
    group: dist.ProcessGroup

    @property
    def back(self) -> "_Route":
        return _Route(self.receives, self.sends, self.group)

    def carry(self, rows: Tensor) -> Tensor:
        arrived = rows.new_empty(sum(self.receives), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), self.receives, self.sends, self.group)
        return arrived


class PackedRow(NamedTuple):
    """Whole samples end to end, as tensors of the shape [1, tokens]."""

    input_ids: Tensor
    position_ids: Tensor
    labels: Tensor

    @classmethod
    def without_labels(cls, length: int) -> "PackedRow":
        """Return a row that only keeps its rank in step with the other ranks."""
        positions = torch.arange(length)[None]
        return cls(torch.zeros_like(positions), positions, torch.full_like(positions, IGNORE_INDEX))


@dataclass(frozen=True)
class Round:
    """One packed batch of every rank. All ranks must call each method together.

    Attributes:
        rows: This rank's own samples that any rank computes in this round.
        lengths: The lengths of the samples that this rank computes.
    """

    rows: list[int]
    lengths: list[int]
    _tokens: _Route
    _labels: _Route

    def packed_row(self, samples: Sequence[Sample]) -> PackedRow:
        """Send this rank's samples where they are computed, and return what this rank computes."""
        own = [samples[row].tokens_and_labels() for row in self.rows]
        arrived = self._tokens.carry(torch.cat([torch.empty(0, 2, dtype=torch.int32), *own]))
        if not self.lengths:
            return PackedRow.without_labels(2)
        tokens, labels = arrived.long().t().contiguous()
        positions = torch.cat([torch.arange(length) for length in self.lengths])
        return PackedRow(tokens[None], positions[None], labels[None])

    def to_owners(self, scores: Tensor, samples: Sequence[Sample]) -> Sequence[Tensor]:
        """Send the scores of this rank's packed batch home, and return the scores of ``rows``."""
        arrived = self._labels.back.carry(scores.detach().cpu())
        return torch.split(arrived, [samples[row].label_count for row in self.rows])

    def from_owners(self, gradients: Sequence[Tensor], scores: Tensor) -> Tensor:
        """Send the gradients of ``rows``, and return the gradient of this rank's ``scores``."""
        none = torch.empty(0, scores.shape[1], dtype=scores.dtype)
        return self._labels.carry(torch.cat([none, *gradients])).to(scores.device)


@dataclass(frozen=True)
class Plan:
    """The rounds of a mini-batch, of which there is at least one.

    Attributes:
        longest: The number of tokens in the longest sample of any rank.
    """

    rounds: list[Round]
    longest: int


def plan_rounds(
    samples: Sequence[Sample],
    max_tokens: int,
    cost: lockstep.Cost,
    group: dist.ProcessGroup,
    refuse: Callable[[], None],
) -> Plan:
    """Plan the samples of all ranks. All ranks must call this together.

    Args:
        max_tokens: This rank's budget. The largest budget of any rank holds for all.
        refuse: Raises a ValueError if this rank's data is unfit. All ranks then raise that error.
    """
    try:
        refuse()
        own: _Summary | ValueError = _summarize(samples, max_tokens)
    except ValueError as error:
        own = error
    summaries: list[Any] = [None] * group.size()
    dist.all_gather_object(summaries, own, group)
    for summary in summaries:
        if isinstance(summary, ValueError):
            raise summary

    owners = np.repeat(np.arange(group.size()), [len(each.rows) for each in summaries])
    rows, lengths, label_counts = (
        np.array([number for each in summaries for number in getattr(each, name)], np.int64)
        for name in ("rows", "lengths", "label_counts")
    )

    def round_of(batches: Sequence[Sequence[int]]) -> Round:
        # In the order of their numbers, a batch's samples are also in the order of their owners.
        numbers = [np.sort(np.array(batch, np.int64)) for batch in batches]
        sent, received = [n[owners[n] == group.rank()] for n in numbers], numbers[group.rank()]

        def route(sizes: NDArray[np.int64]) -> _Route:
            receives = np.bincount(owners[received], sizes[received], minlength=group.size())
            return _Route([int(sizes[n].sum()) for n in sent], receives.astype(int).tolist(), group)

        own_rows, computed = rows[np.concatenate(sent)].tolist(), lengths[received].tolist()
        return Round(own_rows, computed, route(lengths), route(label_counts))

    if not len(lengths):  # Stock verl would give the optimizer gradients of zero.
        return Plan([round_of([[]] * group.size())], longest=2)
    hashes = [hashes for each in summaries for hashes in each.hashes]
    budget = max(int(lengths.max()), *(each.max_tokens for each in summaries))
    by_rank = _assign(lengths, hashes, budget, cost, group.size())
    return Plan([round_of(batches) for batches in zip(*by_rank, strict=True)], int(lengths.max()))


def _summarize(samples: Sequence[Sample], max_tokens: int) -> _Summary:
    kept = {row: sample for row, sample in enumerate(samples) if len(sample.tokens)}
    return _Summary(
        rows=list(kept),
        lengths=[len(sample.tokens) for sample in kept.values()],
        label_counts=[sample.label_count for sample in kept.values()],
        hashes=[_block_hashes(sample.tokens) for sample in kept.values()],
        max_tokens=max_tokens,
    )


def _block_hashes(tokens: Tensor) -> NDArray[np.uint32]:
    whole = tokens[: len(tokens) // _BLOCK_SIZE * _BLOCK_SIZE].numpy().astype(np.uint64)
    sums: NDArray[np.uint64] = whole.reshape(-1, _BLOCK_SIZE) @ _MULTIPLIERS
    return (sums >> 32).astype(np.uint32)


def _assign(
    lengths: NDArray[np.int64],
    hashes: list[NDArray[np.uint32]],
    max_tokens: int,
    cost: lockstep.Cost,
    ranks: int,
) -> list[list[list[Any]]]:
    """Return the samples in each batch of each rank. A filler batch has none."""
    sharing: dict[str, Any] = {"block_hashes": hashes, "block_size": _BLOCK_SIZE}
    balance = partial(lockstep.balance, lengths, max_tokens, ranks, cost=cost, **sharing)
    plan, most_states = balance(), _MOST_STATES_PER_TOKEN * max_tokens
    if any(sum(batch.lengths) > most_states for batches in plan for batch in batches):
        plan = balance(max_samples=most_states // int(lengths.max()))
    return [[[] if batch.filler else batch for batch in batches] for batches in plan]

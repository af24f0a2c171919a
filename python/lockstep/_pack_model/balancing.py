"""Divides the samples of all ranks' calls, so that each rank has equal work."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist

from lockstep import _distributed
from lockstep._model.cost import Cost
from lockstep._model.exchange import Exchange
from lockstep._model.segments import Indices, join_ranges
from lockstep._pack_model.tree import PackedSamples, PrefixTree

# An exchange must save this fraction of the slowest rank's time. The cost model is no finer.
_WORTH_EXCHANGING = 0.03


@dataclass(frozen=True)
class Share:
    """The samples that this rank computes, and the way back for their outputs.

    Attributes:
        sent: With the computed samples end to end, their tokens in the order of sending.
        exchange: Sends outputs to the ranks whose calls they belong to, if those are other ranks.
        arriving: This rank's own samples, in the order in which their outputs arrive.
    """

    computed: PackedSamples
    sent: Indices | slice
    exchange: Exchange | None
    arriving: list[int]

    @classmethod
    def own(cls, tree: PrefixTree) -> "Share":
        """Return the share of a rank that computes its own samples."""
        computed = tree.batch_of(tree.window(ranks=1, cost=Cost()), rank=0)
        return cls(computed, slice(None), None, computed.numbers)


@dataclass(frozen=True)
class Offer:
    """A rank's samples.

    Attributes:
        kind: Ranks exchange samples only if all of them have the same kind of call.
        cost: The modelled cost of computing the samples on this rank.
        capacity: The most tokens that the rank is known to be able to compute in one row.
        is_random: Whether the model draws random numbers.
    """

    kind: Hashable
    samples: list[Indices]
    cost: float
    capacity: int
    is_random: bool


def balance_ranks(
    offer: Offer | None,
    group: dist.ProcessGroup,
    cost: Cost,
    can_compute: Callable[[int], bool],
) -> Share | None:
    """Return this rank's share, or None if each rank is to compute its own samples.

    Every rank must call this, and passes None if its samples cannot move.

    Args:
        can_compute: Reports whether this rank can compute so many tokens, which may take a check.
    """
    gathered: list[Offer | None] = _distributed.gather(offer, group)
    offers = [each for each in gathered if each and offer and each.kind == offer.kind]
    if len(offers) < len(gathered):
        return None
    # Tensor-parallel peers are given the same batch, and must also compute the same tokens.
    if len({np.concatenate(each.samples).tobytes() for each in offers}) < len(offers):
        return None
    samples = [sample for each in offers for sample in each.samples]
    everything = PrefixTree.of(
        samples, shares=True, duplicates_apart=offers[0].is_random, cost=cost
    )
    goal = (1 - _WORTH_EXCHANGING) * max(each.cost for each in offers)
    if everything.cost(cost) / len(offers) > goal:
        return None
    window = everything.window(len(offers), cost)
    if window.plan.filler or window.plan.accumulation > 1 or max(window.costs(0)) > goal:
        return None
    batches = [everything.batch_of(window, rank) for rank in range(len(offers))]
    sizes = [batch.size for batch in batches]
    fits = all(size <= each.capacity for size, each in zip(sizes, offers, strict=True))
    if not (fits or all(_distributed.gather(can_compute(sizes[dist.get_rank(group)]), group))):
        return None
    return _route(batches, [len(each.samples) for each in offers], group)


def _route(batches: list[PackedSamples], counts: list[int], group: dist.ProcessGroup) -> Share:
    """Work out who sends which outputs. ``counts`` says how many samples each rank offered."""
    rank, ranks = dist.get_rank(group), len(batches)
    owner = np.repeat(np.arange(ranks), counts)
    own = batches[rank]
    owners, lengths = owner[own.numbers], own.lengths
    by_owner = np.argsort(owners, kind="stable")
    sent = join_ranges(zip((lengths.cumsum() - lengths)[by_owner], lengths[by_owner], strict=True))
    sends = [int(lengths[owners == other].sum()) for other in range(ranks)]
    receives = [int(batch.lengths[owner[batch.numbers] == rank].sum()) for batch in batches]
    arriving = [n - sum(counts[:rank]) for b in batches for n in b.numbers if owner[n] == rank]
    return Share(own, sent, Exchange(sends, receives, group), arriving)

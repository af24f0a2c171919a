"""Divides the samples of all ranks' calls, so that each rank has equal work."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch.distributed as dist

from lockstep import _distributed
from lockstep._data.balance import plan_step, step_job
from lockstep._data.plans.prefixes import Prefixes
from lockstep._model.cost import Cost
from lockstep._model.exchange import Exchange
from lockstep._model.segments import Places, ranges
from lockstep._pack_model.tree import Tree

_WORTH_EXCHANGING = 0.03  # of the slowest rank's time, which an exchange must save


@dataclass(frozen=True)
class Share:
    """The samples that this rank computes, and the way back for their outputs.

    Attributes:
        sent: The tokens of the tree's samples, end to end, in the order in which they are sent.
        exchange: Sends them to the ranks whose calls they came from, if those are other ranks.
        arriving: This rank's own samples, in the order in which their outputs arrive.
    """

    tree: Tree
    sent: Places | slice
    exchange: Exchange | None
    arriving: list[int]

    @classmethod
    def own(cls, tree: Tree) -> "Share":
        return cls(tree, slice(None), None, tree.numbers)


@dataclass(frozen=True)
class Offer:
    """A rank's samples.

    Attributes:
        kind: Ranks exchange samples only if this is the same on all of them.
        cost: That of computing the samples where they are.
        room: The most tokens that the rank is known to be able to compute in one row.
        is_random: Whether the model draws random numbers.
    """

    kind: Hashable
    samples: list[Places]
    cost: float
    room: int
    is_random: bool


def balance_ranks(
    offer: Offer | None,
    group: dist.ProcessGroup,
    cost: Cost,
    has_room: Callable[[int], bool],
) -> Share | None:
    """Return this rank's share, or None if each rank is to compute its own samples.

    Every rank must call this, and passes None if its samples cannot move.

    Args:
        has_room: Reports whether this rank can compute so many tokens, which may take a check.
    """
    gathered: list[Offer | None] = _distributed.gather(offer, group)
    offers = [each for each in gathered if each and offer and each.kind == offer.kind]
    if len(offers) < len(gathered):
        return None
    # Tensor-parallel peers are given the same batch, and must also compute the same tokens.
    if len({np.concatenate(each.samples).tobytes() for each in offers}) < len(offers):
        return None
    samples = [sample for each in offers for sample in each.samples]
    everything = Tree.of(samples, shares=True, duplicates_apart=offers[0].is_random)
    goal = (1 - _WORTH_EXCHANGING) * max(each.cost for each in offers)
    if cost_of(everything, cost) / len(offers) > goal:
        return None
    trees = _plan(everything, len(offers), cost)
    if not trees or max(cost_of(tree, cost) for tree in trees) > goal:
        return None
    fits = all(tree.size <= each.room for tree, each in zip(trees, offers, strict=True))
    if not (fits or all(_distributed.gather(has_room(trees[dist.get_rank(group)].size), group))):
        return None
    return _route(trees, [len(each.samples) for each in offers], group)


def cost_of(tree: Tree, cost: Cost) -> float:
    return float((cost(tree.lengths) - cost(tree.shared) * (tree.shared > 0)).sum())


def _plan(everything: Tree, ranks: int, cost: Cost) -> list[Tree] | None:
    """Have the planner give each rank one batch. Samples that share a prefix are a group."""
    groups = np.cumsum(everything.shared == 0)
    job = step_job(everything.lengths, None, ranks, groups=groups, layout="packed", cost=cost)
    order = np.arange(len(groups), dtype=np.int32)
    step = plan_step(
        replace(
            job,
            settings=replace(job.settings, share_prefixes=True, divide_groups=True),
            prefixes=Prefixes(order, everything.shared.astype(np.int32)),
        )
    )
    if step.plan.filler or len(step.plan.offsets) != ranks + 1:
        return None
    batches = np.split(step.plan.samples, step.plan.offsets[1:-1])
    return [everything.part(sorted(batch.tolist())) for batch in batches]


def _route(trees: list[Tree], counts: list[int], group: dist.ProcessGroup) -> Share:
    """Work out who sends which outputs. ``counts`` says how many samples each rank offered."""
    rank, ranks = dist.get_rank(group), len(trees)
    owner = np.repeat(np.arange(ranks), counts)
    own = trees[rank]
    owners, lengths = owner[own.numbers], own.lengths
    by_owner = np.argsort(owners, kind="stable")
    sent = ranges(zip((lengths.cumsum() - lengths)[by_owner], lengths[by_owner], strict=True))
    sends = [int(lengths[owners == other].sum()) for other in range(ranks)]
    receives = [int(tree.lengths[owner[tree.numbers] == rank].sum()) for tree in trees]
    arriving = [n - sum(counts[:rank]) for t in trees for n in t.numbers if owner[n] == rank]
    return Share(own, sent, Exchange(sends, receives, group), arriving)

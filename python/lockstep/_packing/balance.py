"""Balances one step's samples across ranks, in memory."""

import itertools
from typing import Literal

from numpy.typing import ArrayLike

from lockstep._model.cost import Cost
from lockstep._packing.arguments import (
    DEFAULT_COST,
    as_cost,
    as_integer,
    as_layout,
    group_numbers,
    in_python_terms,
)
from lockstep._packing.arrays import MAX_LENGTH, as_lengths
from lockstep._packing.epoch import PackedBatch
from lockstep._packing.format import Layout
from lockstep._planner.server import Server

_planner = Server("balance")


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
    attention: Literal["quadratic", "linear"] | None = None,
) -> list[list[PackedBatch]]:
    """Divide the samples of one step, such as fresh rollouts, into batches for each rank.

    All ranks get as many batches, as few as will do, and nearly the same cost. Where there are
    too few samples for that, some batches are ``filler``. The same arguments give the same result
    everywhere, and nothing is communicated. The arguments are ``PackedSampler``'s, but
    ``max_tokens`` can be None for no limit.
    """
    sizes = as_lengths(lengths)
    if not sizes.all():
        raise ValueError(f"row {sizes.argmin()} has no tokens\nhint: leave out empty samples")
    keys = group_numbers(groups, group_size, len(sizes))
    cost = as_cost(cost, hidden_size, attention) or DEFAULT_COST
    request = {
        "Lengths": sizes.tolist(),
        "Groups": None if keys is None else keys.tolist(),
        "MaxTokens": _count("max_tokens", max_tokens),
        "MaxSamples": _count("max_samples", max_samples),
        "Ranks": _count("num_replicas", num_replicas),
        "Align": _count("align", align),
        "Layout": as_layout(layout),
        "Cost": {name.title(): value for name, value in vars(cost).items()},
    }
    plan = _planner.ask(request)
    if "error" in plan:
        message = f"{plan['error']}\nhint: {plan['hint']}".removesuffix("\nhint: ")
        raise ValueError(in_python_terms(message))

    filler, batches = set(plan["filler"] or ()), []
    for number, (start, stop) in enumerate(itertools.pairwise(plan["offsets"])):
        rows = plan["samples"][start:stop]
        batch = PackedBatch(rows)
        batch.filler, batch.lengths = number in filler, sizes[rows].tolist()
        batch.align, batch.layout = align, layout
        batches.append(batch)
    return [batches[rank::num_replicas] for rank in range(num_replicas)]


def _count(name: str, value: int | None) -> int:
    count = MAX_LENGTH if value is None else as_integer(name, value)
    if not 1 <= count <= MAX_LENGTH:
        raise ValueError(f"{name} is {count}, but must be from 1 to {MAX_LENGTH:,}")
    return count

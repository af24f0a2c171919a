"""Balances one step's samples across ranks, in memory."""

import itertools
from typing import Literal

from numpy.typing import ArrayLike
from safetensors.numpy import load

from lockstep._model.cost import Cost
from lockstep._packing.arguments import (
    DEFAULT_COST,
    as_cost,
    as_integer,
    as_layout,
    as_limit,
    cost_option,
    group_numbers,
)
from lockstep._packing.arrays import MAX_LENGTH, as_lengths
from lockstep._packing.epoch import PackedBatch
from lockstep._packing.format import Layout
from lockstep._planner import ask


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
    options = {
        "MaxTokens": as_limit("max_tokens", max_tokens) or MAX_LENGTH,
        "MaxSamples": as_limit("max_samples", max_samples),
        "Ranks": as_integer("num_replicas", num_replicas, 1),
        "Align": as_integer("align", align, 1),
        "Layout": as_layout(layout),
        "Cost": cost_option(as_cost(cost, hidden_size, attention) or DEFAULT_COST),
        "Grouped": keys is not None,
    }
    data = [array.data for array in (sizes, keys) if array is not None]
    answer = ask("balance", options, data, hint="shorten the samples", kept=True)
    plan = {name: values.tolist() for name, values in load(answer.output).items()}

    filler, batches = set(plan["filler"]), []
    for number, (start, stop) in enumerate(itertools.pairwise(plan["offsets"])):
        rows = plan["samples"][start:stop]
        batch = PackedBatch(rows)
        batch.filler, batch.lengths = number in filler, sizes[rows].tolist()
        batch.align, batch.layout = align, layout
        batches.append(batch)
    return [batches[rank::num_replicas] for rank in range(num_replicas)]

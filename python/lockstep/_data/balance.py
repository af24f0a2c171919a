"""Balances one step's samples across ranks, in memory."""

from dataclasses import replace
from typing import Literal

from numpy.typing import ArrayLike

from lockstep._data.arguments import (
    DEFAULT_COST,
    as_cost,
    as_integer,
    as_layout,
    as_limit,
    group_numbers,
)
from lockstep._data.arrays import MAX_LENGTH, as_lengths
from lockstep._data.plans.plan import Job, Plan, Settings
from lockstep._data.plans.spans import Stretches
from lockstep._data.plans.window import Epoch, PackedBatch
from lockstep._data.rows.format import Layout
from lockstep._model.cost import Cost

_OF_EPOCHS = {"Seed", "Accum", "Order", "DropLast", "TooLong", "MaxLength"}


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
    job = step_job(
        lengths,
        max_tokens,
        num_replicas,
        align=align,
        max_samples=max_samples,
        groups=groups,
        group_size=group_size,
        layout=layout,
        cost=as_cost(cost, hidden_size, attention),
    )
    step = plan_step(job)
    return [step.batches(0, rank) for rank in range(job.settings.num_replicas)]


def step_job(
    lengths: ArrayLike,
    max_tokens: int | None,
    num_replicas: int,
    *,
    align: int = 1,
    max_samples: int | None = None,
    groups: ArrayLike | None,
    group_size: int | None = None,
    layout: Layout | None,
    cost: Cost | None,
) -> Job:
    sizes = as_lengths(lengths)
    if not sizes.all():
        raise ValueError(f"row {sizes.argmin()} has no tokens\nhint: leave out empty samples")
    settings = Settings(
        max_tokens=as_limit("max_tokens", max_tokens) or MAX_LENGTH,
        max_samples=as_limit("max_samples", max_samples),
        num_replicas=as_integer("num_replicas", num_replicas, 1),
        align=as_integer("align", align, 1),
        layout=as_layout(layout) or "packed",
        cost=cost or DEFAULT_COST,
    )
    return Job(Stretches(sizes), group_numbers(groups, group_size, len(sizes)), settings)


def plan_step(job: Job) -> Epoch:
    """Return an epoch of one step, with as few batches as will do."""
    options = {k: v for k, v in job.settings.options().items() if k not in _OF_EPOCHS}
    plan = Plan.of(job.ask("balance", options, hint="shorten the samples", kept=True))
    rounds = (len(plan.offsets) - 1) // job.settings.num_replicas
    settings = replace(job.settings, gradient_accumulation_steps=rounds)
    step = Epoch(replace(job, settings=settings), 0)
    step.plan = plan
    return step

"""Balances one step's samples across ranks, given only their lengths."""

from numpy.typing import ArrayLike

from lockstep._data.plans.batch import PackedBatch
from lockstep._data.settings import Attention, Layout, Settings
from lockstep._data.sources.whole import window_of_lengths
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
) -> list[list[PackedBatch]]:
    """Divide the samples of one step, such as fresh rollouts, into batches for each rank.

    All ranks get the same number of batches, as few as will do, and nearly the same cost. If there
    are too few samples for that, some batches are ``filler``. The same arguments give the same
    result everywhere, and nothing is communicated.

    Args:
        lengths: The token count of every sample.
        max_tokens: The most tokens in one batch, or None for no limit.
        num_replicas: The number of ranks.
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
    return [window.batches(0, rank) for rank in range(settings.num_replicas)]

"""Fits the cost to the time that a model takes on this machine."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lockstep import _distributed
from lockstep._data.arrays import Ints
from lockstep._data.plans.plan import Settings
from lockstep._model.cost import Cost
from lockstep._model.info import ModelInfo
from lockstep._model.timing import time_batches

_LENGTHS = 6


def measure_cost(
    model: ModelInfo,
    lengths: Ints,
    settings: Settings,
    collate: Callable[[list[int]], Any],
    group: "dist.ProcessGroup | None",
) -> Cost:
    """Time batches that each repeat one real row, from a short one to the longest.

    Full and half-full batches of each length tell what a token costs from what a batch does.
    """
    usable = np.flatnonzero(lengths)
    short = np.quantile(lengths[usable], 0.05)
    wanted = np.geomspace(short, lengths.max(), _LENGTHS)
    rows = sorted({int(usable[np.abs(lengths[usable] - n).argmin()]) for n in wanted})

    batches, shapes = [], []
    for row in rows:
        size = -(-int(lengths[row]) // settings.align) * settings.align
        most = min(settings.max_tokens // size, settings.max_samples or settings.max_tokens)
        for copies in sorted({most, -(-most // 2)}):
            counts = {"loss_share": torch.tensor(1.0), "num_items_in_batch": torch.tensor(size)}
            batches.append({**collate([row] * copies), **counts})
            shapes.append([size] * copies)
    seconds = np.median(_distributed.gather(time_batches(model, batches), group), axis=0)
    return settings.cost.fit(shapes, seconds)

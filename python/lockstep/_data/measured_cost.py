"""Fits the cost to the time that a model takes on this machine."""

from dataclasses import replace

import numpy as np
import torch

from lockstep import _distributed
from lockstep._data.model_check import ModelCheck
from lockstep._data.rows.row import Rows
from lockstep._data.window import Window
from lockstep._model.cost import Cost
from lockstep._model.timing import time_batches

_LENGTHS = 6  # This is enough to fit the four terms, with a full and a half-full batch of each.
_SHORT_QUANTILE = 0.05


def measure_cost(check: ModelCheck, window: Window, device: torch.device | None) -> Cost:
    """Time batches that each repeat one real row, from a short row to the longest.

    Full and half-full batches of each length tell what a token costs from what a batch costs.
    """
    if not (check.models and check.models[0].runs_on(device)):
        raise ValueError(
            "cost='measured' needs a model that can run\nhint: pass model, once it is on its device"
        )
    settings = window.settings
    format = replace(window.format, layout=settings.layout, align=settings.align)
    sizes = np.minimum(window.problem.sizes, settings.max_tokens)
    usable = np.flatnonzero(sizes)
    wanted = np.geomspace(np.quantile(sizes[usable], _SHORT_QUANTILE), sizes.max(), _LENGTHS)

    batches, shapes = [], []
    for row in sorted({int(usable[np.abs(sizes[usable] - n).argmin()]) for n in wanted}):
        size = int(sizes[row])
        most = min(settings.max_tokens // size, settings.max_samples or settings.max_tokens)
        for copies in sorted({most, -(-most // 2)}):
            batch = check.collate(Rows(window.first_pieces([row] * copies), format))
            counts = {"loss_share": torch.tensor(1.0), "num_items_in_batch": torch.tensor(size)}
            batches.append({**batch, **counts})
            shapes.append([size] * copies)
    seconds = _distributed.gather(time_batches(check.models[0], batches), check.ranks.group)
    return settings.cost.fit(shapes, np.median(seconds, axis=0))

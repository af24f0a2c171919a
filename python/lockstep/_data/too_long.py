"""Tells which rows are over the limit on a sample, and what becomes of their labels."""

from typing import Any

import numpy as np

from lockstep._data.arrays import Ints
from lockstep._data.plans.plan import Job
from lockstep._data.sources.indexed import Source
from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, Labels


def default_max_length(models: list[ModelInfo], too_long: Any) -> int | None:
    """Return the models' context. Rows may go past it if they can and none is to be cut anyway."""
    limits = [m.context for m in models if too_long != "error" or m.has_position_table]
    return min(filter(None, limits), default=None)


def served_lengths(job: Job) -> Ints:
    """Return the length of each row or of its first piece, and 0 for one that is dropped."""
    lengths, settings = job.rows.lengths, job.settings
    if settings.too_long != "drop":
        return np.minimum(lengths, settings.limit)
    dropped = lengths > settings.limit
    if (groups := job.groups) is not None and not settings.divide_groups:
        sizes = -(-lengths // settings.align) * settings.align
        if job.prefixes and job.order is not None:
            sizes[job.order] -= job.prefixes.shared
        if settings.layout == "padded":
            widths = np.zeros(groups.max() + 1, sizes.dtype)
            np.maximum.at(widths, groups, sizes)
            sizes = widths[groups] * (lengths > 0)
        over = np.bincount(groups, sizes) > settings.capacity
        dropped = (over | (np.bincount(groups, dropped) > 0))[groups]
    return np.where(dropped, 0, lengths)


def lost_labels(job: Job, source: Source) -> int:
    """Count the labels that are not trained on because their rows are too long."""
    lengths, served, limit = job.rows.lengths, served_lengths(job), job.settings.limit
    dataset, kind, masked = source.dataset, source.format.labels, source.has_labels
    lost = 0
    for row in np.flatnonzero(served < lengths).tolist():
        if not kind.by_token:
            lost += not served[row]
            continue
        labels = dataset[row].get("labels") if masked else None
        labelled = np.ones(lengths[row], bool) if labels is None else labels != IGNORE_INDEX
        labelled[0] &= kind is not Labels.NEXT
        if job.settings.too_long != "split":
            lost += labelled[served[row] :].sum()
        elif kind is Labels.NEXT:  # nothing comes before a piece's first token, to predict it
            lost += labelled[limit::limit].sum()
    return int(lost)

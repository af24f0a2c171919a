"""Counts the labels that are not trained on because their rows are too long."""

import numpy as np

from lockstep._data.window import Window
from lockstep._model.loss import IGNORE_INDEX, Labels


def lost_labels(window: Window) -> int:
    lengths, kept, format = window.problem.spans.lengths, window.problem.kept_lengths, window.format
    lost = 0
    for row in np.flatnonzero(kept < lengths).tolist():
        if not format.labels.by_token:
            lost += not kept[row]
            continue
        labels = window.rows[row].get("labels") if format.has_labels else None
        labelled = np.ones(lengths[row], bool) if labels is None else labels != IGNORE_INDEX
        labelled[0] &= format.labels is not Labels.NEXT
        if window.settings.too_long != "split":
            lost += labelled[kept[row] :].sum()
        elif format.labels is Labels.NEXT:  # No token comes before a piece's first, to predict it.
            lost += labelled[kept[row] :: kept[row]].sum()
    return int(lost)

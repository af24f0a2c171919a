"""Finds out how a collator of the user's own can be called, and what labels it makes."""

from collections.abc import Mapping
from typing import Any

from lockstep._data.rows.row import Row, Rows
from lockstep._errors import in_one_line
from lockstep._model.check.runner import Collate
from lockstep._model.sandbox import fixed_random_state


class WithoutLabels:
    """Calls a collator that makes labels from the tokens, and cannot pad labels that it gets."""

    def __init__(self, collate: Collate) -> None:
        self.collate = collate

    def __call__(self, rows: list[Row]) -> Any:
        return self.collate([{k: v for k, v in row.items() if k != "labels"} for row in rows])


def working_collator(collate: Collate, rows: Rows) -> Collate:
    """Return a way to call a collator on rows of different lengths, or say why there is none."""
    with fixed_random_state():
        try:
            collate(Rows(map(dict, rows), rows.format))
        except Exception as error:
            if not rows.format.has_labels and _makes_labels(WithoutLabels(collate), rows):
                return WithoutLabels(collate)
            raise ValueError(
                f"collate_fn fails on rows with {', '.join(rows[0])} ({in_one_line(error)})\nhint: "
                "leave it out, since the default packs or pads; or have it pad the labels too"
            ) from error
    return collate


def _makes_labels(collate: Collate, rows: Rows) -> bool:
    try:
        batch = collate(rows)
    except Exception:
        return False
    return isinstance(batch, Mapping) and "labels" in batch


def labels_each_token(collate: Collate, rows: Rows) -> bool:
    """Report whether a collator makes a label for each token, as a masked language model's does."""
    with fixed_random_state():
        batch = collate(rows)
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return labels is not None and labels.shape == batch["input_ids"].shape

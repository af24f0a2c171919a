"""Refuses rows that a model would train on wrongly, without saying what is wrong with them."""

from collections.abc import Iterable, Sequence

import numpy as np

from lockstep._data.rows.row import Row, has
from lockstep._model.loss import IGNORE_INDEX


def refuse_unmarked_padding(rows: Sequence[Row], pad_token_id: int | None) -> None:
    """Refuse rows that were padded to one length, with nothing to keep the padding untrained."""
    tokens = [row["input_ids"] for row in rows if not has(row, "attention_mask")]
    if len({len(ids) for ids in tokens}) != 1:
        return
    pads = [ids == pad_token_id for ids in tokens]
    if sum((is_pad[-3:].all() or is_pad[:3].all()) and not is_pad.all() for is_pad in pads) > 1:
        raise ValueError(
            f"rows are padded with token {pad_token_id}, but have no attention_mask, so the model "
            "would be trained on padding\nhint: tokenize without padding, or keep attention_mask"
        )


def refuse_unlabelled(rows: Iterable[Row]) -> None:
    """Refuse rows of which none has a label. The first labelled row ends the search."""
    if not any((row["labels"][1:] != IGNORE_INDEX).any() for row in rows):
        raise ValueError(
            "no row has a token to train on: every label is -100, or masked\n"
            "hint: assistant_masks are all 0 if the chat template lacks {% generation %}"
        )


def refuse_shifted_labels(rows: Sequence[Row]) -> None:
    if not any(_follows(row, 0) for row in rows) and any(_follows(row, 1) for row in rows):
        raise ValueError(
            "each label is the next token, but the model shifts its labels itself\n"
            "hint: give labels that line up with input_ids, or leave them out"
        )


def _follows(row: Row, shift: int) -> bool:
    """Report whether a row's labels are its tokens, shifted by so many, and not by chance."""
    tokens = row["input_ids"][shift:]
    labels = row["labels"][: len(tokens)]
    counted = labels != IGNORE_INDEX
    return len(np.unique(labels[counted])) > 2 and bool((labels == tokens)[counted].all())

"""Refuses data that a model would run on, or fail on, without saying what is wrong with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep._data.rows.read import Row, Rows
from lockstep._data.sources.indexed import Source
from lockstep._model.check.observer import Collate
from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, Labels


@dataclass(frozen=True)
class Vocabulary:
    """Catches the tokens of another model's tokenizer."""

    model: str
    size: int

    @classmethod
    def of(cls, models: list[ModelInfo]) -> "Vocabulary | None":
        """A model with images has ids of its own, and so no known vocabulary."""
        config = models[0].config if models else None
        if not getattr(config, "vocab_size", None) or hasattr(config, "vision_config"):
            return None
        return cls(models[0].name, max(models[0].config.vocab_size, models[0].vocabulary))

    def check(self, row: Row, place: str) -> None:
        if (highest := row["input_ids"].max(initial=0)) >= self.size:
            raise ValueError(
                f"{place} has the token {highest:,}, but {self.model} knows only {self.size:,}\n"
                "hint: use the model's own tokenizer, or call resize_token_embeddings"
            )


def refuse_useless_labels(source: Source) -> None:
    if not (source.has_labels and source.format.labels is Labels.NEXT):
        return
    rows = (source.dataset[number] for number in range(len(source.dataset)))
    if not any(map(_is_labelled, source.some_rows)) and not any(map(_is_labelled, rows)):
        raise ValueError(
            "no row has a token to train on: every label is -100, or masked\n"
            "hint: assistant_masks are all 0 if the chat template lacks {% generation %}"
        )
    if any(_follows(row, 1) for row in source.some_rows) and not any(
        _follows(row, 0) for row in source.some_rows
    ):
        raise ValueError(
            "each label is the next token, but the model shifts its labels itself\n"
            "hint: give labels that line up with input_ids, or leave them out"
        )


def _is_labelled(row: Row) -> bool:
    return bool((row["labels"][1:] != IGNORE_INDEX).any())


def _follows(row: Row, shift: int) -> bool:
    """Report whether a row's labels are its tokens, so many places on, and not by chance."""
    tokens = row["input_ids"][shift:]
    labels = row["labels"][: len(tokens)]
    counted = labels != IGNORE_INDEX
    return len(np.unique(labels[counted])) > 2 and bool((labels == tokens)[counted].all())


class WithoutLabels:
    """Calls a collator that makes labels from the tokens, and cannot pad ones that it is given."""

    def __init__(self, collate: Collate) -> None:
        self.collate = collate

    def __call__(self, rows: list[Row]) -> Any:
        return self.collate([{k: v for k, v in row.items() if k != "labels"} for row in rows])


def working_collator(collate: Collate, rows: Rows, has_labels: bool) -> Collate:
    """Return a way to call a user's collator on rows of different lengths, or say why none is."""
    try:
        collate(Rows(map(dict, rows), rows.format))
    except Exception as error:
        try:
            batch = None if has_labels else WithoutLabels(collate)(rows)
        except Exception:
            batch = None
        if isinstance(batch, Mapping) and "labels" in batch:
            return WithoutLabels(collate)
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"collate_fn fails on rows with {', '.join(rows[0])} ({type(error).__name__}: {cause})"
            "\nhint: leave it out, since the default packs or pads; or have it pad the labels too"
        ) from error
    return collate

"""Reads the ``model`` argument of the entry points."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from lockstep._data.batches.collator import PackedCollator
from lockstep._data.rows.format import Format, Vocabulary
from lockstep._data.settings import Settings, as_names
from lockstep._model.check.runner import Collate
from lockstep._model.info import ModelInfo

Models = nn.Module | Sequence[nn.Module]


class _Required:
    """The default of an argument that must be given, and whose absence deserves a hint."""

    def __repr__(self) -> str:
        return "required"


REQUIRED: Any = _Required()


def describe(model: Models | None, caller: str) -> list[ModelInfo]:
    """Return what is known of each model that was passed."""
    if model is REQUIRED:
        raise TypeError(
            f"{caller} needs to know the model, to give it batches that it trains on exactly\n"
            "hint: pass model=model, or model=None if you keep packed samples apart yourself"
        )
    models = [] if model is None else model if isinstance(model, list | tuple) else [model]
    return [ModelInfo(each) for each in models]


def format_for(
    models: list[ModelInfo], settings: Settings, collate: Collate, ignore_columns: Sequence[str]
) -> Format:
    """Return what the models and the collator expect of rows, before any row has been seen."""
    ours = collate if isinstance(collate, PackedCollator) else None
    ignored = *as_names("ignore_columns", ignore_columns), *(ours.ignore_columns if ours else ())
    return replace(
        Format.of(models[0]) if models else Format(),
        vocabulary=Vocabulary.of(models[0]) if models and settings.check_isolation else None,
        kept=ours.columns if ours else None,
        ignored=frozenset(ignored),
    )

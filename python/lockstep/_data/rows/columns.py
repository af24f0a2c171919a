"""Accounts for the columns that a batch would leave out, so that none is lost unnoticed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep._data.arrays import to_numpy
from lockstep._data.rows.format import Format
from lockstep._data.rows.read import UNDERSTOOD
from lockstep._data.rows.row import Place, Row, attachments, has, is_per_token
from lockstep._errors import InputError

# What tokenizers add for each token, which says nothing of how to train on it.
_BY_PRODUCTS = {"special_tokens_mask", "offset_mapping", "word_ids"}
_RAW_IMAGE_NAMES = {"image", "images", "image_path", "image_paths"}
_BOUNDARIES = "could say where a row's samples begin"
_RAW_IMAGES = "holds the images that the row's image tokens stand for"


def left_out(rows: Sequence[Row], format: Format) -> dict[str, str | None]:
    """Return the columns that a batch would leave out, each with any reason to think it matters.

    Text, identifiers and the like have no such reason.
    """
    names = set().union(*rows) - UNDERSTOOD - format.unused - set(format.kept or ())
    having = {name: [row for row in rows if has(row, name)] for name in sorted(names, key=str)}
    return {
        name: _meaning(name, own, format)
        for name, own in having.items()
        if own and not format.takes(name)
    }


def check_columns(samples: Sequence[Row], place: Place, format: Format) -> None:
    """Refuse a sample whose columns the default collator would refuse, and say which sample."""
    if format.kept is None:
        return
    for name in format.kept:
        for index, sample in enumerate(samples):
            if sample.get(name) is None:
                raise InputError(f"{place(index)} has no column {name!r}", "give it to every row")
    if left_out(samples, format):
        for index, sample in enumerate(samples):
            try:
                refuse_to_lose(left_out([sample], format), format)
            except InputError as error:
                raise error.with_context(f"{place(index)}: ") from None


def refuse_to_lose(columns: Mapping[str, str | None], format: Format) -> None:
    for name, meaning in columns.items():
        if meaning:
            first = "" if format.inputs is not None else "if the model takes it, pass model; "
            if meaning == _BOUNDARIES:
                first = "if it does, put the samples' lengths in a column seq_lengths; "
            if meaning == _RAW_IMAGES:
                first = "to train on them, add the processor's pixel_values to each row; "
            raise InputError(
                f"the column {name!r} {meaning}, but batches would leave it out",
                f"{first}to get it in each batch, list it in columns; to train without it, list it "
                "in ignore_columns",
                ["columns", "ignore_columns"],
            )


def _meaning(name: str, rows: list[Row], format: Format) -> str | None:
    if name in _RAW_IMAGE_NAMES and any(_lacks_pixels(row, format) for row in rows):
        return _RAW_IMAGES
    axes = _axes(rows[0][name])
    if not axes or name in _BY_PRODUCTS:
        return None
    if name.endswith("token_type_ids") and (
        format.inputs is not None or not any(np.any(np.asarray(row[name])) for row in rows)
    ):
        return None
    if all(is_per_token(row, name, format) for row in rows):
        return "has a number for each token"
    if all(_could_be_boundaries(row[name], len(row["input_ids"])) for row in rows):
        return _BOUNDARIES
    return "looks like an input of a model" if axes > 1 and format.inputs is None else None


def _lacks_pixels(row: Row, format: Format) -> bool:
    """Report whether a row has image tokens, which the model would embed as if they were text."""
    has_tokens = format.images is not None and format.images.placeholder in row["input_ids"]
    return has_tokens and not attachments(row, format)


def _could_be_boundaries(value: Any, tokens: int) -> bool:
    """Report whether a value could list a row's samples: as lengths, offsets or spans."""
    try:
        numbers = to_numpy(value)
    except (TypeError, ValueError):  # ragged
        return False
    if numbers.dtype.kind not in "iu" or not numbers.size or numbers.ndim not in (1, 2):
        return False
    # A list may be filled up with 0 or -1, or by repeating its end.
    listed = np.trim_zeros(numbers.ravel().clip(min=0), "b")
    if not listed.size or listed.sum() == tokens:
        return True
    steps = np.diff(np.append(0, listed))
    may_repeat = numbers.shape[1:] == (2,) or listed[0] == 0
    ascends = (steps >= 0).all() if may_repeat else (steps > 0).all()
    # The last offset may count padding, which has been removed from the row.
    return bool(ascends and listed[: -1 if listed[0] == 0 else None].max(initial=0) <= tokens)


def _axes(value: Any) -> int:
    """Count the axes of an array of numbers. Anything else has none."""
    axes = 0
    while isinstance(value, list | tuple) and value:
        value, axes = value[0], axes + 1
    if isinstance(value, np.ndarray | np.generic):
        return axes + value.ndim if value.dtype.kind in "biuf" else 0
    if hasattr(value, "detach"):
        return axes + int(value.ndim)
    return axes if isinstance(value, int | float) else 0

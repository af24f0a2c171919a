"""Reads the images of a row, and makes rows around other images."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep._data.arrays import Ints, to_numpy
from lockstep._data.rows.format import Format
from lockstep._data.rows.row import Row, attachments, has, keep_tokens
from lockstep._errors import InputError
from lockstep._model.images.image import Image, image_inputs, is_image_input
from lockstep._model.images.table import ImageTable
from lockstep._model.segments import Indices


def has_images(row: Row, format: Format) -> bool:
    """Report whether a row has images that could be packed, and no other attachments."""
    if format.images is None or not (names := attachments(row, format)):
        return False
    return all(map(is_image_input, names)) and format.images.placeholder in row["input_ids"]


def unpackable_attachment(row: Row, format: Format) -> str | None:
    """Return the name of any input of a row that no packed batch can hold."""
    names = [] if has_images(row, format) else attachments(row, format)
    return min(names, key=is_image_input, default=None)


def attachment_of(row: Row, name: str) -> Tensor:
    """Return an input with the first axis that a processor gives it, which people often remove."""
    try:
        # Arrays are copied, since those of Arrow are read-only.
        value: Tensor = row[name] if isinstance(row[name], Tensor) else torch.tensor(row[name])
    except (TypeError, ValueError, RuntimeError) as error:
        raise not_numbers(name, error) from None
    is_one_image = name.startswith("pixel_values") and value.ndim == 3 and len(value) == 3
    if is_one_image:  # unless the patches of three images are listed, as another input then shows
        others = (np.shape(row[n]) for n in row if n != name and is_image_input(str(n)))
        is_one_image = not any(len(shape) > 1 and shape[0] == 3 for shape in others)
    value = value.float() if value.dtype == torch.float64 else value
    return value[None] if value.ndim < 2 or is_one_image else value


def not_numbers(name: str, error: Exception) -> InputError:
    """Return the error for a column that cannot be made a tensor."""
    return InputError(
        f"the column {name!r} does not hold arrays of numbers: {error}",
        "turn it into numbers first, or list it in ignore_columns",
        ["ignore_columns"],
    )


def images_of(row: Row, format: Format) -> dict[int, Image]:
    """Return a row's images by the index of their first token, if it has any that can be packed."""
    if not has_images(row, format):
        return {}
    assert format.images
    inputs = {name: attachment_of(row, name) for name in attachments(row, format)}
    return format.images.find(row["input_ids"][None], np.zeros(1, np.int64), inputs) or {}


def may_have_images(columns: Iterable[str], format: Format) -> bool:
    """Report whether rows with some columns may have images that can be packed."""
    return bool(format.images) and any(format.takes(n) and is_image_input(n) for n in columns)


def image_extent(row: Row, format: Format) -> tuple[int, int]:
    """Return the first token of a row's images, and how many tokens they have."""
    if format.images is None or not has_images(row, format):
        return 0, 0
    is_placeholder = row["input_ids"] == format.images.placeholder
    return int(is_placeholder.argmax()), int(is_placeholder.sum())


def marked_tokens(rows: Sequence[Row], format: Format, table: ImageTable) -> list[Ints]:
    """Return the tokens of each row, in which its images are marked by their numbers in a table."""
    starts, images = np.cumsum([0, *(len(row["input_ids"]) for row in rows)]), {}
    for start, row in zip(starts, rows, strict=False):
        images.update({start + index: image for index, image in images_of(row, format).items()})
    tokens = [row["input_ids"] for row in rows]
    return np.split(table.mark(np.concatenate(tokens), images), starts[1:-1]) if images else tokens


def model_positions(row: Row, format: Format) -> Ints | None:
    """Return any positions that the model computes from a row's images, as [axes, tokens]."""
    if has(row, "position_ids") or not has_images(row, format):
        return None
    assert format.images
    names = (name for name in format.images.position_inputs if has(row, name))
    axes = format.images.positions({name: attachment_of(row, name) for name in names})
    return None if axes is None else axes[:, 0]


def with_tokens(row: Row, marked: Indices, table: ImageTable, format: Format) -> Row:
    """Return a row that has some marked tokens, and the other columns of a row with images."""
    assert format.images
    tokens, images = table.restore(marked)
    is_placeholder = row["input_ids"] == format.images.placeholder
    # A column such as the token types has one value at the placeholders, and another at the text.
    like = np.where(tokens == format.images.placeholder, *np.argsort(~is_placeholder)[[0, -1]])
    dropped = {*attachments(row, format), "position_ids", "seq_lengths"}
    kept: Mapping[str, Any] = keep_tokens(row, like, format)
    columns = {name: value for name, value in kept.items() if name not in dropped}
    return {**columns, "input_ids": tokens, "labels": tokens, **image_inputs([*images.values()])}


def as_text(row: Row, format: Format) -> Row:
    """Return a row of the same length in which other tokens stand in the place of any images."""
    if not has_images(row, format):
        return row
    assert format.images
    is_text = row["input_ids"] != format.images.placeholder
    like = np.where(is_text, np.arange(len(is_text)), is_text.argmax())
    dropped, kept = attachments(row, format), keep_tokens(row, like, format)
    text = {name: value for name, value in kept.items() if name not in dropped}
    return text | {n: to_numpy(row[n]) for n in ("position_ids", "attention_mask") if has(row, n)}

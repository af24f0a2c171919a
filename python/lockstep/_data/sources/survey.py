"""Reads lengths and columns from a whole dataset: through Arrow where it can, else by row."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from lockstep._data.arrays import Ints, as_lengths, checksum, to_numpy
from lockstep._data.plans.common_prefix import tokens_of_prefix
from lockstep._data.plans.prefixes import common_tokens
from lockstep._data.rows.dataset import PackedDataset, fetch
from lockstep._data.rows.format import Format
from lockstep._data.rows.images import image_extent, may_have_images
from lockstep._data.rows.prepacked import restarts, starts_of_samples
from lockstep._data.rows.read import OFFSETS, numbered, read_rows
from lockstep._data.rows.row import Row, examples_in
from lockstep._upstream.datasets.map_style import row_order

_ROWS_AT_ONCE = 64  # This is few enough that rows with images fit in memory.
_TOKENS_AT_ONCE = 2**17  # This is few enough for a processor's cache.
_BOUNDARIES = {"attention_mask", "position_ids", "seq_lengths", *OFFSETS}


@dataclass(frozen=True)
class Survey:
    """What a dataset holds.

    Attributes:
        lengths: Each row's token count, without padding.
        starts: For each row that is already several samples, where they begin.
        examples: For each column, a row that has it.
        images: What ``image_extent`` returns for each row, if that is known and may not be zeros.
    """

    lengths: Ints
    starts: dict[int, Ints] = field(default_factory=dict)
    examples: dict[str, int] = field(default_factory=dict)
    images: Ints | None = None


def survey(dataset: Any, some: dict[int, Row], format: Format, given: ArrayLike | None) -> Survey:
    """Look over a dataset, of which ``some`` rows have been read.

    ``given`` lengths are trusted, unless the rows seem to be packed.
    """
    examples = examples_in(some.items())
    lengths = None if given is None else as_lengths(given)
    if lengths is not None and len(lengths) != len(dataset):
        raise ValueError(f"lengths has {len(lengths):,} values for {len(dataset):,} rows")
    if starts_of_samples(list(some.values()), numbered(list(some))):
        return _read_every_row(dataset, format)
    if lengths is not None:
        return Survey(lengths, examples=examples)
    if not _is_arrow(dataset):
        return _read_every_row(dataset, format)

    served = set(dataset.format["columns"]) - format.ignored
    chunks = {name: dataset.data[name].chunks for name in served}
    if any(_has_several(name, chunk) for name in served & _BOUNDARIES for chunk in chunks[name]):
        return _read_every_row(dataset, format)
    name, count = "input_ids", _list_lengths
    if "attention_mask" in examples:
        name, count = "attention_mask", _attended
    found = _in_order(dataset, np.concatenate([count(chunk) for chunk in chunks[name]]))
    if found.min() < 0:
        raise ValueError(f"row {found.argmin()}: {name} is null\nhint: filter out such rows")
    for name in served - examples.keys():  # such as the images that only a few rows have
        present = _in_order(dataset, np.concatenate([_present(chunk) for chunk in chunks[name]]))
        examples.update({name: int(present.argmax())} if present.any() else {})
    lengths, images = as_lengths(found), None
    if format.images and may_have_images(examples, format):
        extents = (_image_extents(format.images.placeholder, c) for c in chunks["input_ids"])
        images = _in_order(dataset, np.concatenate([*extents]))
        images[:, 1] = np.minimum(images[:, 1], lengths)  # The stored rows may have padding.
        images[:, 0] = np.minimum(images[:, 0], lengths - images[:, 1])
    return Survey(lengths, examples=examples, images=images)


def _read_every_row(dataset: Any, format: Format) -> Survey:
    found = Survey(np.zeros(len(dataset), np.int32))
    images = np.zeros((len(dataset), 2), np.int32) if format.images else None
    for first in range(0, len(dataset), _ROWS_AT_ONCE):
        numbers = list(range(first, min(first + _ROWS_AT_ONCE, len(dataset))))
        rows = read_rows(fetch(dataset, numbers), place := numbered(numbers), format)
        found.lengths[numbers] = [len(row["input_ids"]) for row in rows]
        found.starts.update((first + i, own) for i, own in starts_of_samples(rows, place).items())
        found.examples.update(examples_in(zip(numbers, rows, strict=True)))
        if images is not None:
            images[numbers] = [image_extent(row, format) for row in rows]
    return replace(found, images=images if may_have_images(found.examples, format) else None)


def compare_with_prefix(
    rows: PackedDataset, lengths: Ints, columns: Iterable[str], prefix: Ints
) -> Ints:
    """Count the leading tokens of every row that are those of a prefix.

    Args:
        lengths: Each row's token count, without padding.
        columns: The columns that any row has.
    """
    dataset, format = rows.dataset, rows._format
    if _is_arrow(dataset) and not any(c == "position_ids" or format.takes(c) for c in columns):
        chunks = dataset.data["input_ids"].chunks
        stored = _in_order(dataset, np.concatenate([_list_lengths(chunk) for chunk in chunks]))
        if np.array_equal(stored, lengths):  # No row has padding.
            counts = np.concatenate([_tokens_of_prefix(prefix, chunk) for chunk in chunks])
            return _in_order(dataset, counts)
    blocks = (range(len(rows))[n : n + _ROWS_AT_ONCE] for n in range(0, len(rows), _ROWS_AT_ONCE))
    samples = chain.from_iterable(rows.__getitems__(list(numbers)) for numbers in blocks)
    return tokens_of_prefix(prefix, samples, format)


def read_column(dataset: Any, name: str) -> NDArray[Any]:
    """Return a column that has one value a row."""
    if _is_arrow(dataset):
        names = dataset.column_names
        if name in names:
            return _in_order(dataset, dataset.data[name].to_numpy())
    else:
        first = dataset[0]
        names = list(first) if isinstance(first, Mapping) else []
        if name in names:
            return np.array([to_numpy(dataset[i][name]).tolist() for i in range(len(dataset))])
    raise ValueError(f"the dataset has no column {name!r}, only {names}")


def token_checksum(dataset: Any, some: dict[int, Row]) -> str | None:
    """Tell datasets of equal lengths apart by the tokens of a few rows.

    Returns None for one that computes its rows, since it may draw them at random.
    """
    if not (_is_arrow(dataset) or isinstance(dataset, list | tuple) or hasattr(dataset, "ndim")):
        return None
    return checksum(*(np.ascontiguousarray(row["input_ids"]) for row in some.values()))


def token_counts(dataset: Any) -> list[Ints]:
    """Return the rows' lengths in each column of token ids, if Arrow's offsets have them."""
    if not _is_arrow(dataset):
        return []
    import pyarrow as pa

    lists = (
        f.name for f in dataset.data.schema if isinstance(f.type, pa.ListType | pa.LargeListType)
    )
    columns = (dataset.data[name].chunks for name in lists if name.endswith("_ids"))
    return [_in_order(dataset, np.concatenate([*map(_list_lengths, chunks)])) for chunks in columns]


def _is_arrow(dataset: Any) -> bool:
    """Report whether this is a Hugging Face Dataset that serves its rows as they are stored."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)  # without importing it
    return kind is not None and isinstance(dataset, kind) and dataset.format["type"] != "custom"


def _in_order(dataset: Any, stored: NDArray[Any]) -> NDArray[Any]:
    """Put values that are in the order of the Arrow table into the order of the dataset's rows."""
    order = row_order(dataset)
    return stored if order is None else stored[order]


def _list_lengths(chunk: Any) -> Ints:
    """Return the length of each list in an Arrow array, or -1 for null, from offsets alone."""
    import pyarrow.compute as pc

    return np.asarray(pc.list_value_length(chunk).fill_null(-1))


def _image_extents(placeholder: int, chunk: Any) -> Ints:
    """Return where the placeholders of each list of tokens begin, and how many there are."""
    bounds = np.append(0, _list_lengths(chunk).clip(min=0).cumsum())
    places = np.flatnonzero(chunk.flatten().to_numpy(zero_copy_only=False) == placeholder)
    before = places.searchsorted(bounds)
    starts = np.append(places, 0)[before[:-1]] - bounds[:-1]
    return np.stack([starts * (np.diff(before) > 0), np.diff(before)], axis=1).astype(np.int32)


def _present(chunk: Any) -> NDArray[np.bool_]:
    import pyarrow as pa

    is_list = pa.types.is_list(chunk.type) or pa.types.is_large_list(chunk.type)
    return _list_lengths(chunk) > 0 if is_list else np.asarray(chunk.is_valid())


def _attended(chunk: Any) -> Ints:
    """Count the set values in each of an Arrow array's masks, or -1 for null."""
    lengths = _list_lengths(chunk)
    values = chunk.flatten().to_numpy(zero_copy_only=False)
    if values.all():
        return lengths
    counts, filled = lengths.copy(), lengths > 0
    starts = np.cumsum(lengths[filled]) - lengths[filled]
    counts[filled] = np.add.reduceat(values != 0, starts, dtype=counts.dtype)
    return counts


def _tokens_of_prefix(prefix: Ints, chunk: Any) -> Ints:
    """Count the leading values of each list in an Arrow array that are those of a prefix."""
    lengths, size = np.maximum(_list_lengths(chunk), 0), len(prefix)
    values = chunk.flatten().to_numpy(zero_copy_only=False)
    starts, counts = np.cumsum(lengths, dtype=np.int64) - lengths, np.zeros(len(lengths), np.int32)
    # As many values as the prefix has are compared, even where they run on into the next list.
    inside = int(np.searchsorted(starts, len(values) - size, side="right"))
    own_type = prefix.astype(values.dtype)  # The prefix was read from such values.
    for first in range(0, inside, step := max(_TOKENS_AT_ONCE // size, 1)):
        some = slice(first, min(first + step, inside))
        differs = sliding_window_view(values, size)[starts[some]] != own_type
        counts[some] = np.where(differs.any(axis=1), differs.argmax(axis=1), size)
    counts[inside:] = [common_tokens(prefix, values[start:]) for start in starts[inside:]]
    return np.minimum(counts, lengths, dtype=np.int32)


def _has_several(name: str, chunk: Any) -> bool:
    """Report whether a column says of any row of an Arrow array that it is several samples."""
    lengths = np.maximum(_list_lengths(chunk), 0)
    if name == "seq_lengths":
        return bool((lengths > 1).any())
    values = chunk.flatten().to_numpy(zero_copy_only=False)
    if name in OFFSETS:
        return bool(values.max(initial=0) > 0)
    if name == "attention_mask":
        return bool(values.max(initial=0) > 1)
    begins = restarts(values)
    begins[np.cumsum(lengths[lengths > 0])[:-1] - 1] = False  # those of rows
    return bool(begins.any())

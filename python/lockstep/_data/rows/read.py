"""Reads rows as the user stored them. This is the only code that does so, for every source.

Rows are read many at a time. Each column of tokens is joined into one array, checked once, and
handed back to the rows as views, since a NumPy call costs more than the tokens of a typical row.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._data.arrays import Ints, to_numpy
from lockstep._data.rows.format import LABEL_NAMES, LOSS_MASKS, Format
from lockstep._data.rows.row import Place, Row, has, keep_tokens
from lockstep._errors import InputError
from lockstep._model.loss import IGNORE_INDEX, Labels

# The names under which NeMo, Megatron and flash attention list where a row's samples begin.
OFFSETS = "seq_start_id", "seq_boundaries", "cu_seqlens", "cu_seq_lens", "cu_seq_lens_q"
# The columns that reading a row gives effect to.
UNDERSTOOD = {"input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *LOSS_MASKS}


def read_rows(stored: Sequence[Any], place: Place, format: Format) -> list[Row]:
    """Return each row as a new dict without padding, whose columns of tokens are int64 arrays.

    Loss masks are applied to ``labels``, and offsets of samples become ``seq_lengths``.

    Args:
        stored: The rows. Each is a sequence of token ids, or a mapping with ``input_ids``.
    """
    rows = [_as_dict(row, format) for row in stored]
    for numbers in _with_the_same_columns(rows):
        _Table(rows, numbers, place, format).read()
    return rows


def numbered(numbers: Sequence[int]) -> Place:
    """Return the places of a dataset's rows, given their numbers."""
    return lambda index: f"row {numbers[index]}"


def _with_the_same_columns(rows: list[Row]) -> Iterable[list[int]]:
    """Divide the indices of rows into lists. A column that holds None counts as another column."""
    has_none = any(value is None for row in rows for value in row.values())
    alike: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
    for number, row in enumerate(rows):
        alike[(*row, *[v is None for v in row.values()]) if has_none else tuple(row)].append(number)
    return alike.values()


def _as_dict(row: Any, format: Format) -> Row:
    if type(row) is dict and not format.ignored:
        return row.copy()
    if not isinstance(row, Mapping):
        return {"input_ids": row}
    return {name: value for name, value in row.items() if name not in format.ignored}


class _Table:
    """Rows that have the same columns. Reading changes the rows in place."""

    def __init__(self, rows: list[Row], numbers: list[int], place: Place, format: Format) -> None:
        self._rows, self._format = [rows[number] for number in numbers], format
        self._place: Place = lambda index: place(numbers[index])
        self._lengths: list[int] = []

    def read(self) -> None:
        first = self._rows[0]
        if "input_ids" not in first:
            raise _not_tokenized(first, self._place(0))
        tokens = self._joined("input_ids")
        self._hand_back("input_ids", tokens)
        joined = {}
        for name in "attention_mask", "position_ids":
            if first.get(name) is not None:
                joined[name] = self._joined(name)
                self._hand_back(name, joined[name])
        self._read_labels(tokens)
        for name in first.keys() & OFFSETS:
            self._read_offsets(name)
        if "attention_mask" in joined and not joined["attention_mask"].all():
            for row in self._rows:
                if not row["attention_mask"].all():
                    row.update(keep_tokens(row, row["attention_mask"] != 0, self._format))
        if (vocabulary := self._format.vocabulary) and not vocabulary.has_all(tokens):
            for index, row in enumerate(self._rows):  # The unknown tokens may have been padding.
                vocabulary.check(row["input_ids"], self._place(index))

    def _read_labels(self, tokens: Ints) -> None:
        first, kind = self._rows[0], self._format.labels
        name = next((name for name in LABEL_NAMES if name in first), None)
        if name and kind is not Labels.NEXT:
            for row in self._rows:
                row["labels"] = row.pop(name)
        masks = [name for name in first if name in LOSS_MASKS and first[name] is not None]
        if kind is not Labels.NEXT and not (kind is Labels.TOKEN and "labels" in first):
            if masks:
                raise InputError(
                    f"{self._place(0)} has {masks[0]}, but this model has no label for each of its "
                    "tokens",
                    f"pass ignore_columns=[{masks[0]!r}]",
                    ["ignore_columns"],
                )
        elif masks or "labels" in first:
            labels = self._joined("labels") if "labels" in first else tokens
            for name in masks:
                labels = np.where(self._joined(name), labels, IGNORE_INDEX)
            self._hand_back("labels", labels)
        else:
            for row in self._rows:
                row["labels"] = row["input_ids"]

    def _read_offsets(self, name: str) -> None:
        for index, row in enumerate(self._rows):
            if has(row, name):
                row["seq_lengths"] = _lengths_between(row, name, self._place(index))
            del row[name]

    def _joined(self, name: str) -> Ints:
        """Check a column that has one value a token, and return all its values end to end."""
        is_mask = name in LOSS_MASKS or name == "attention_mask"
        kinds = "biuf" if is_mask else "iu"
        arrays = [_as_array(row[name]) for row in self._rows]
        for index, array in enumerate(arrays):
            if array.ndim != 1 or (array.dtype.kind not in kinds and array.size):
                raise InputError(
                    f"{self._place(index)}: {name} is {self._rows[index][name]!r:.60}, not a flat "
                    "sequence of integers",
                    "a row is one tokenized sample, with one value a token and no batch dimension",
                )
        lengths = list(map(len, arrays))
        self._lengths = self._lengths or lengths
        if lengths != self._lengths:
            index = int(np.flatnonzero(np.not_equal(lengths, self._lengths))[0])
            raise InputError(
                f"{self._place(index)} has {self._lengths[index]:,} input_ids but "
                f"{lengths[index]:,} values in {name}",
                f"{name} needs one value a token, unshifted",
            )
        values = np.concatenate([array for array in arrays if len(array)] or [np.zeros(0, int)])
        if is_mask:
            self._check_mask(name, values)
        return values.astype(np.int64, copy=False)

    def _check_mask(self, name: str, values: NDArray[Any]) -> None:
        allowed = (values == 0) | (values == 1)
        if name == "attention_mask" and not allowed.all():  # It may number a row's samples.
            allowed |= (values > 1) & (values < 2**31) & (values == np.floor(values))
        if not allowed.all():
            token = int(allowed.argmin())
            index = int(np.searchsorted(np.cumsum(self._lengths), token, side="right"))
            raise InputError(
                f"{self._place(index)}: {name} holds {values[token]}, but a token can only be in "
                "or out",
                "to weigh tokens, rename the column, list it in columns, and apply it in a loss of "
                "your own",
                ["columns"],
            )

    def _hand_back(self, name: str, values: Ints) -> None:
        bounds = pairwise(accumulate(self._lengths, initial=0))
        for row, (start, stop) in zip(self._rows, bounds, strict=True):
            row[name] = values[start:stop]


def _as_array(value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    try:
        return to_numpy(value)
    except ValueError:  # The value is ragged.
        return np.array(None)


def _not_tokenized(row: Row, place: str) -> InputError:
    if any(str(name).startswith("chosen") for name in row):
        return InputError(
            f"{place} is a preference pair, and a row must be one sample",
            "give each side a row of input_ids, and pass group_size=2 to keep pairs together",
        )
    return InputError(
        f"{place} has no input_ids, only {', '.join(map(str, row))}",
        "tokenize the dataset first; to have TRL do it, subclass both PackedTrainer and SFTTrainer",
    )


def _lengths_between(row: Row, name: str, place: str) -> Ints:
    """Turn the offsets at which a row's samples begin into their lengths, without padding."""
    offsets, tokens = to_numpy(row[name]).reshape(-1), len(row["input_ids"])
    if offsets.dtype.kind == "i":
        offsets = np.trim_zeros(offsets + 1, "b") - 1  # Megatron fills the list up with -1.
    edges = np.concatenate([[0], offsets, [tokens]]) if offsets.dtype.kind in "iu" else None
    if edges is None or (np.diff(edges) < 0).any():
        raise ValueError(
            f"{place} has {tokens:,} tokens, but its {name} is {row[name]!r:.60}\n"
            f"hint: {name} must list, in order, the offsets at which the row's samples begin"
        )
    mask = row.get("attention_mask")
    before = np.arange(tokens + 1) if mask is None else np.append(0, np.cumsum(mask != 0))
    edges = before[edges.astype(np.int64)]
    if row.get("seq_lengths") is not None:
        edges = np.concatenate([edges, np.cumsum(to_numpy(row["seq_lengths"]))])
    return np.diff(np.unique(edges))

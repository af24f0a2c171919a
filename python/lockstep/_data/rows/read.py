"""Reads one row of a dataset."""

from collections.abc import Iterable, Mapping, Sized
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._data.arrays import Ints, is_sequence, to_numpy
from lockstep._data.plans.placement import Placement
from lockstep._data.rows.format import LABEL_NAMES, Format
from lockstep._model.loss import IGNORE_INDEX, Labels

Row = dict[str, Any]

# The names under which trainers mark the tokens to train on.
LOSS_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "response_mask", "action_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask"),
)
# The names under which NeMo, Megatron and flash attention list where a row's samples begin.
OFFSETS = "seq_start_id", "seq_boundaries", "cu_seqlens", "cu_seq_lens", "cu_seq_lens_q"
# The columns that reading a row gives effect to.
UNDERSTOOD = {"input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *LOSS_MASKS}


class Rows(list[Row]):
    """The rows of a batch, which tell the collator how they were planned to be laid out."""

    def __init__(
        self, rows: Iterable[Row], format: Format, placement: Placement | None = None
    ) -> None:
        super().__init__(rows)
        self.format, self.placement = format, placement


def read_row(row: Any, place: str, format: Format) -> Row:
    """Return a row as a dict without padding, whose ``input_ids`` and ``labels`` are arrays."""
    given = row if isinstance(row, Mapping) else {"input_ids": row}
    if "input_ids" not in given and any(str(name).startswith("chosen") for name in given):
        raise ValueError(
            f"{place} is a preference pair, and a row must be one sample\n"
            "hint: give each side a row of input_ids, and pass group_size=2 to keep pairs together"
        )
    if "input_ids" not in given:
        raise ValueError(
            f"{place} has no input_ids, only {', '.join(map(str, given))}\n"
            "hint: tokenize the dataset first; to have TRL do it, subclass both PackedTrainer "
            "and SFTTrainer"
        )
    columns = {name: value for name, value in given.items() if name not in format.ignored}
    columns["input_ids"] = _per_token(columns, "input_ids", place)
    for name in ("attention_mask", "position_ids"):
        if columns.get(name) is not None:
            columns[name] = _per_token(columns, name, place)
    _read_labels(columns, place, format.labels)
    for name in columns.keys() & OFFSETS:
        if has(columns, name):
            columns["seq_lengths"] = _lengths_between(columns, name, place)
        del columns[name]

    if columns.get("attention_mask") is not None and not columns["attention_mask"].all():
        return keep_tokens(columns, columns["attention_mask"] != 0, format)
    return columns


def _lengths_between(columns: Row, name: str, place: str) -> Ints:
    """Turn the offsets at which a row's samples begin into their lengths, without padding."""
    offsets, tokens = to_numpy(columns[name]).reshape(-1), len(columns["input_ids"])
    if offsets.dtype.kind == "i":
        offsets = np.trim_zeros(offsets + 1, "b") - 1  # Megatron fills the list up with -1.
    edges = np.concatenate([[0], offsets, [tokens]]) if offsets.dtype.kind in "iu" else None
    if edges is None or (np.diff(edges) < 0).any():
        raise ValueError(
            f"{place} has {tokens:,} tokens, but its {name} is {columns[name]!r:.60}\n"
            f"hint: {name} must list, in order, the offsets at which the row's samples begin"
        )
    mask = columns.get("attention_mask")
    before = np.arange(tokens + 1) if mask is None else np.append(0, np.cumsum(mask != 0))
    edges = before[edges.astype(np.int64)]
    if columns.get("seq_lengths") is not None:
        edges = np.concatenate([edges, np.cumsum(to_numpy(columns["seq_lengths"]))])
    return np.diff(np.unique(edges))


def _read_labels(columns: Row, place: str, kind: Labels) -> None:
    if kind is not Labels.NEXT:
        for name in LABEL_NAMES:
            if name in columns:
                columns["labels"] = columns.pop(name)
                break
    masks = [name for name in columns if name in LOSS_MASKS and columns[name] is not None]
    if kind is not Labels.NEXT and not (kind is Labels.TOKEN and "labels" in columns):
        if masks:
            raise ValueError(
                f"{place} has {masks[0]}, but this model has no label for each of its tokens\n"
                f"hint: pass ignore_columns=[{masks[0]!r}]"
            )
        return

    labels = _per_token(columns, "labels", place) if "labels" in columns else columns["input_ids"]
    for name in masks:
        labels = np.where(_per_token(columns, name, place), labels, IGNORE_INDEX)
    columns["labels"] = labels


def has(row: Row, name: str) -> bool:
    """Report whether a row has a column. A table fills in None or [] for the rows that do not."""
    value = row.get(name)
    return value is not None and not (is_sequence(value) and len(value) == 0)


def is_per_token(row: Row, name: str, format: Format) -> bool:
    """Report whether a column has one value a token, and is not merely as long by chance."""
    value = row[name]
    if name == "seq_lengths" or (name == "labels" and not format.labels.by_token):
        return False
    if not (is_sequence(value) and len(value) == len(row["input_ids"])):
        return False
    return not format.takes(name) or (np.ndim(value) == 1 and not name.startswith("decoder_"))


def attachments(row: Row, format: Format) -> list[str]:
    """Return a row's inputs that go with it as a whole, such as images."""
    inputs = (name for name in row if format.takes(name) and has(row, name))
    return [name for name in inputs if not is_per_token(row, name, format)]


def keep_tokens(row: Row, which: Any, format: Format) -> Row:
    """Index every column that has one value a token."""

    def kept(value: Any) -> Any:  # a tensor stays one, since NumPy has no bfloat16
        return (value if hasattr(value, "detach") else to_numpy(value))[which]

    return {k: kept(v) if is_per_token(row, k, format) else v for k, v in row.items()}


def cut(row: Row, start: int, stop: int, place: str, format: Format) -> Row:
    """Return a stretch of a row as a sample of its own."""
    whole = [name for name in attachments(row, format) if not name.startswith("decoder_")]
    if whole:
        raise ValueError(
            f"{place} cannot be cut, since its {whole[0]} goes with all of its tokens\n"
            "hint: raise max_tokens, or choose too_long='drop'"
        )
    piece = keep_tokens(row, slice(start, stop), format)
    if row.get("seq_lengths") is not None:
        piece["seq_lengths"] = np.diff(np.clip([0, *np.cumsum(row["seq_lengths"])], start, stop))
    if row.get("position_ids") is not None and start:
        positions = piece["position_ids"].copy()
        first = np.logical_and.accumulate(np.diff(positions, prepend=-1) > 0)
        positions[first] -= positions[0]
        piece["position_ids"] = positions
    return piece


def may_hold_several(row: Row) -> bool:
    if row.get("position_ids") is not None or row.get("seq_lengths") is not None:
        return True
    return row.get("attention_mask") is not None and bool(row["attention_mask"].max(initial=0) > 1)


def sample_starts(row: Row, place: str) -> Ints:
    """Return where each sample begins in a row that may already hold several."""
    tokens = len(row["input_ids"])
    begins = np.arange(tokens) == 0
    if row.get("attention_mask") is not None:  # as axolotl and LLaMA-Factory number them
        begins[1:] |= np.diff(row["attention_mask"]) != 0
    if row.get("position_ids") is not None:
        begins[1:] |= restarts(row["position_ids"])
    if row.get("seq_lengths") is not None:  # as TRL lists them
        lengths = to_numpy(row["seq_lengths"]).reshape(-1)
        if lengths.dtype.kind not in "iu" or (lengths < 0).any() or lengths.sum() != tokens:
            raise ValueError(
                f"{place} has {tokens:,} tokens, but its seq_lengths are {lengths.tolist()!r:.60}\n"
                "hint: seq_lengths must list the lengths of the samples that the row holds"
            )
        begins[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
    return np.flatnonzero(begins)


def restarts(positions: Ints) -> NDArray[np.bool_]:
    """Report, for each position but the first, whether a sample begins there."""
    return np.asarray((positions[1:] < positions[:-1]) | (positions[1:] == 0))


def sample_of(row: Row, start: int, stop: int, place: str, format: Format) -> Row:
    """Return one of the samples that a row holds."""
    if stop - start == len(row["input_ids"]):
        return row
    if attachments(row, format) or (not format.labels.by_token and "labels" in row):
        raise ValueError(
            f"{place} holds several samples, but it cannot be told whose its labels or other "
            "inputs are\nhint: give each sample a row of its own"
        )
    sample = keep_tokens(row, slice(start, stop), format)
    sample.pop("seq_lengths", None)
    if row.get("attention_mask") is not None:
        sample["attention_mask"] = np.ones(stop - start, np.int64)
    return sample


def samples_of(row: Row, place: str, format: Format) -> list[Row]:
    """Return the samples that a row holds: usually itself, and none if it has no tokens."""
    if not may_hold_several(row):
        return [row] if len(row["input_ids"]) else []
    bounds = [*sample_starts(row, place).tolist(), len(row["input_ids"])]
    return [sample_of(row, a, b, place, format) for a, b in pairwise(bounds)]


def _per_token(columns: Row, name: str, place: str) -> Ints:
    value = columns[name]
    try:
        array = to_numpy(value)
    except ValueError:  # ragged
        array = np.array(None)
    is_mask = name in LOSS_MASKS or name == "attention_mask"
    if array.ndim != 1 or (array.size and array.dtype.kind not in ("biuf" if is_mask else "iu")):
        raise ValueError(
            f"{place}: {name} is {value!r:.60}, not a flat sequence of integers\n"
            "hint: a row is one tokenized sample, with one value a token and no batch dimension"
        )
    tokens: Sized = columns["input_ids"]
    if len(array) != len(tokens):
        raise ValueError(
            f"{place} has {len(tokens):,} input_ids but {len(array):,} values in {name}\n"
            f"hint: {name} needs one value a token, unshifted"
        )
    if is_mask and not (array == 1).all():
        allowed = (array == 0) | (array == 1)
        if name == "attention_mask":
            allowed |= (array > 1) & (array < 2**31) & (array == np.floor(array))
        if not allowed.all():
            raise ValueError(
                f"{place}: {name} holds {array[~allowed][0]}, but a token can only be in or out\n"
                "hint: to weigh tokens, rename the column, list it in columns, and apply it in a "
                "loss of your own"
            )
    return array.astype(np.int64, copy=False)

"""Finds the samples in rows that were packed before they reached Lockstep."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lockstep._data.arrays import Ints, to_numpy
from lockstep._data.rows.format import Format
from lockstep._data.rows.row import Place, Row, attachments, keep_tokens


def samples_in(rows: list[Row], place: Place, format: Format) -> tuple[list[Row], Ints]:
    """Return the samples of some rows, and for each sample the index of its row.

    A row without tokens counts as one sample without tokens.
    """
    samples, counts, done = [], np.ones(len(rows), np.int64), 0
    for number, starts in starts_of_samples(rows, place).items():
        row, where = rows[number], place(number)
        bounds = [*starts.tolist(), len(row["input_ids"])]
        samples += rows[done:number]
        samples += [sample_of(row, a, b, where, format) for a, b in pairwise(bounds)]
        counts[number], done = len(starts), number + 1
    return samples + rows[done:], np.repeat(np.arange(len(rows)), counts)


def starts_of_samples(rows: Sequence[Row], place: Place) -> dict[int, Ints]:
    """Return, for each row that holds several samples, the tokens at which those samples begin."""
    if set().union(*rows).isdisjoint(("attention_mask", "position_ids", "seq_lengths")):
        return {}
    masks = [mask for row in rows if (mask := row.get("attention_mask")) is not None]
    masks_number_samples = bool(masks) and np.concatenate(masks).max(initial=0) > 1
    candidates = (
        number
        for number, row in enumerate(rows)
        if masks_number_samples
        or row.get("position_ids") is not None
        or row.get("seq_lengths") is not None
    )
    found = ((number, _starts(rows[number], place(number))) for number in candidates)
    return {number: starts for number, starts in found if len(starts) > 1}


def _starts(row: Row, place: str) -> Ints:
    """Return where each sample begins in a row that may hold several."""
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

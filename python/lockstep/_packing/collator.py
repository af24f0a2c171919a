"""Joins samples into one sequence, with the boundaries that keep them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep._packing.rows import IGNORE_INDEX, Rows, read_row


@dataclass(frozen=True)
class PackedCollator:
    """Collates rows into keyword arguments for a causal language model, without padding.

    ``input_ids``, ``labels``, ``position_ids`` and ``seq_idx`` have shape ``[1, tokens]``.
    ``cu_seq_lens_q``, ``cu_seq_lens_k``, ``max_length_q`` and ``max_length_k`` are for flash
    attention. ``use_cache`` is false and there is no ``attention_mask``, because with either
    transformers lets attention cross from one sample to the next.

    Args:
        align: Pad each sample at its end to a multiple of this many tokens. By default,
            as the sampler planned if the rows come straight from a ``PackedDataset``.
        columns: Further columns of numbers to keep. One with a value a sample, such as a reward,
            gets shape ``[samples]``, which ``seq_idx`` can index. One with a value a token gets
            shape ``[1, tokens]``, with zeros for padding.
    """

    align: int | None = None
    columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.align is not None and self.align < 1:
            raise ValueError(f"align is {self.align}, but must be at least 1")
        if isinstance(self.columns, str):
            raise TypeError(f"columns must be a list of names, such as [{self.columns!r}]")

    def __call__(self, features: Sequence[Any]) -> dict[str, Any]:
        rows = [read_row(row, f"sample {i} of the batch") for i, row in enumerate(features)]
        rows = [row for row in rows if len(row["input_ids"])]
        if not rows:
            raise ValueError("the batch has no tokens")
        lengths = np.array([len(row["input_ids"]) for row in rows])
        align = self.align or (features.align if isinstance(features, Rows) else 1)
        sizes = -(-lengths // align) * align
        bounds = np.concatenate([[0], np.cumsum(sizes)])
        sample = np.repeat(np.arange(len(rows)), sizes)
        positions = np.arange(bounds[-1]) - bounds[sample]
        real = positions < lengths[sample]

        input_ids = np.zeros(bounds[-1], np.int64)
        input_ids[real] = np.concatenate([row["input_ids"] for row in rows])
        labels = np.full(bounds[-1], IGNORE_INDEX)
        labels[real] = np.concatenate([row["labels"] for row in rows])
        labels[bounds[:-1]] = IGNORE_INDEX  # or the sample before would be trained to predict it

        # Padding follows its sample, so causal attention hides it. It repeats the last position:
        # counting on could overrun a learned table or rescale dynamic RoPE for the real tokens,
        # and position 0 would mark a new sample.
        positions = np.minimum(positions, np.maximum(lengths - 1, 1)[sample])

        cu_seq_lens = torch.from_numpy(bounds.astype(np.int32))
        return {
            **{name: _column(rows, name, real) for name in self.columns},
            "input_ids": torch.from_numpy(input_ids[None]),
            "labels": torch.from_numpy(labels[None]),
            "position_ids": torch.from_numpy(positions[None]),
            "seq_idx": torch.from_numpy(sample.astype(np.int32)[None]),
            "cu_seq_lens_q": cu_seq_lens,
            "cu_seq_lens_k": cu_seq_lens,
            "max_length_q": int(sizes.max()),
            "max_length_k": int(sizes.max()),
            "use_cache": False,
        }


def _column(rows: list[dict[str, Any]], name: str, real: NDArray[np.bool_]) -> torch.Tensor:
    if any(name not in row for row in rows):
        raise ValueError(
            f"a row has no column {name!r}\nhint: give it to every row, or leave it out"
        )
    values = [torch.as_tensor(row[name]).cpu() for row in rows]
    if all(value.ndim == 0 for value in values):
        return torch.stack(values)
    for row, value in zip(rows, values, strict=True):
        if value.shape != row["input_ids"].shape:
            raise ValueError(
                f"a row has {len(row['input_ids']):,} tokens, but its {name} has shape "
                f"{tuple(value.shape)}\nhint: a column needs one value a sample, or one a token"
            )
    joined = torch.cat(values)
    return joined.new_zeros(len(real)).masked_scatter(torch.from_numpy(real), joined)[None]

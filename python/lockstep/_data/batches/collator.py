"""Lays samples out as a batch: joined in one packed row, or padded to a rectangle."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lockstep._data.arrays import Ints
from lockstep._data.rows.columns import left_out, refuse_to_lose
from lockstep._data.rows.format import Format
from lockstep._data.rows.images import attachment_of, has_images, model_positions, not_numbers
from lockstep._data.rows.prepacked import samples_in
from lockstep._data.rows.read import read_rows
from lockstep._data.rows.row import Row, Rows, attachments, has
from lockstep._data.settings import Layout, as_layout, as_names
from lockstep._errors import InputError
from lockstep._model.images.image import join
from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, Labels


class PackedCollator:
    """Collates rows into keyword arguments for a model.

    A packed batch has ``input_ids``, ``labels``, ``position_ids`` and ``seq_idx`` of shape
    ``[1, tokens]``. ``cu_seq_lens_q``, ``cu_seq_lens_k``, ``max_length_q`` and ``max_length_k``
    are for variable-length attention. ``use_cache`` is false and there is no ``attention_mask``,
    because with either transformers lets attention cross from one sample to the next.
    If the model gives a batch's images positions with several axes, as Qwen-VL does,
    ``position_ids`` has the shape ``[axes, 1, tokens]``.

    A padded batch has ``input_ids`` and ``attention_mask`` of shape ``[samples, width]``, and
    ``labels``.

    Rows that come straight from a ``PackedLoader`` or ``PackedDataset`` bring the alignment,
    layout and model that they were planned with, so those arguments can be left out.

    Args:
        align: Pad each sample at its end to a multiple of this many tokens.
        columns: Further columns of numbers to keep. One with a value a sample, such as a reward,
            gets shape ``[samples]``, which ``seq_idx`` can index. One with a value a token gets
            the shape of ``input_ids``, with zeros for padding.
        ignore_columns: Columns to leave out although they seem to matter, which is otherwise an
            error.
        layout: "packed", the default, or "padded".
        padding_side: Where a padded batch has its padding. Generation needs it on the "left".
        model: The model whose other inputs and kind of labels to heed. It is not checked.
    """

    def __init__(
        self,
        align: int | None = None,
        columns: Sequence[str] = (),
        *,
        ignore_columns: Sequence[str] = (),
        layout: Layout | None = None,
        padding_side: Literal["left", "right"] = "right",
        model: nn.Module | None = None,
    ) -> None:
        if align is not None and align < 1:
            raise ValueError(f"align is {align}, but must be at least 1")
        if padding_side not in ("left", "right"):
            raise ValueError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
        self.align, self.layout, self.padding_side = align, as_layout(layout), padding_side
        self.columns = as_names("columns", columns)
        self.ignore_columns = as_names("ignore_columns", ignore_columns)
        self._model = None if model is None else Format.of(ModelInfo(model))

    def __call__(self, features: Sequence[Any]) -> dict[str, Any]:
        format = self._format_of(features)
        samples, _ = samples_in(read_rows(features, _place, format), _place, format)
        samples = [sample for sample in samples if len(sample["input_ids"])]
        refuse_to_lose(left_out(samples, format), format)
        if not samples:
            raise ValueError("the batch has no tokens")
        return self._lay_out(Rows(samples, format))

    def _lay_out(self, samples: list[Row]) -> dict[str, Any]:
        """Collate rows that have been read and checked, and are each one sample."""
        format = self._format_of(samples)
        grid = _Grid(samples, format, self.padding_side == "left")
        batch = {name: _column(samples, name, grid) for name in self.columns}
        batch.update(_inputs(samples, format, grid))
        tokens = [sample["input_ids"] for sample in samples]
        batch["input_ids"] = grid.shaped(grid.flat_ids(tokens, format.pad_token_id))
        if any("labels" in sample for sample in samples):
            batch["labels"] = _labels(samples, format.labels, grid)
        if grid.packed or any(sample.get("position_ids") is not None for sample in samples):
            batch["position_ids"] = _positions(samples, grid)
        if grid.packed and format.images:
            batch["position_ids"] = _with_image_positions(
                batch["position_ids"], samples, format, grid
            )
        batch.update(grid.boundaries())
        return batch | {"use_cache": False} if grid.packed or format.use_cache else batch

    def _format_of(self, features: Sequence[Any]) -> Format:
        format = features.format if isinstance(features, Rows) else Format()
        if self._model is not None and format.inputs is None:
            own = self._model.for_rows(features)
            format = replace(own, align=format.align, layout=format.layout)
        return format.changed(
            align=self.align or format.align,
            layout=self.layout or format.layout,
            kept=self.columns,
            ignored=format.ignored.union(self.ignore_columns),
        )


def _place(index: int) -> str:
    return f"sample {index} of the batch"


class _Grid:
    """Where each sample's tokens go, with the batch flattened to one dimension.

    A padded batch is a packed one in which every sample takes as many slots as the longest.

    Attributes:
        sizes: The slots that each sample takes, with its padding.
        sample: For each slot, the number of its sample.
        firsts: The slot of each sample's first token.
        index: For each slot, its distance from the first token of its sample.
    """

    def __init__(self, samples: list[Row], format: Format, pads_left: bool) -> None:
        self.packed = format.layout == "packed"
        self.lengths = np.array([len(sample["input_ids"]) for sample in samples])
        sizes = -(-self.lengths // format.align) * format.align
        self.sizes = sizes if self.packed else np.full_like(sizes, sizes.max())
        self.bounds = np.zeros(len(samples) + 1, np.int64)
        self.sizes.cumsum(out=self.bounds[1:])
        self.sample = np.arange(len(samples), dtype=np.int32).repeat(self.sizes)
        before = self.sizes - self.lengths if pads_left and not self.packed else 0
        self.firsts = self.bounds[:-1] + before
        self.index = np.arange(self.bounds[-1])
        self.index -= self.firsts.repeat(self.sizes)
        self.is_full = bool((self.sizes == self.lengths).all())

    @cached_property
    def real(self) -> NDArray[np.bool_]:
        return np.asarray((self.index >= 0) & (self.index < np.repeat(self.lengths, self.sizes)))

    def shaped(self, flat: NDArray[Any] | Tensor) -> Tensor:
        shaped = flat.reshape(1 if self.packed else len(self.sizes), -1)
        return torch.from_numpy(shaped) if isinstance(shaped, np.ndarray) else shaped

    def lay(self, values: list[Tensor], padding: int) -> Tensor:
        """Lay out a column that has one value a token."""
        joined = torch.cat(values)
        flat = joined.new_full(self.real.shape, padding)
        return self.shaped(flat.masked_scatter(torch.from_numpy(self.real), joined))

    def flat_ids(self, values: list[Ints], padding: int) -> Ints:
        """Lay out a column of integers without shaping it. For so little work, NumPy is quicker."""
        joined = np.concatenate(values)
        if self.is_full:
            return joined
        flat = np.full(self.real.shape, padding, joined.dtype)
        flat[self.real] = joined
        return flat

    def boundaries(self) -> dict[str, Any]:
        if not self.packed:
            return {"attention_mask": self.shaped(self.real.astype(np.int64))}
        bounds, longest = torch.from_numpy(self.bounds.astype(np.int32)), int(self.sizes.max())
        return {
            "seq_idx": self.shaped(self.sample),
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": longest,
            "max_length_k": longest,
        }


def _tensor(value: Any) -> Tensor:
    # Arrays are copied, since those of Arrow are read-only.
    return value.cpu() if isinstance(value, Tensor) else torch.tensor(value)


def _values(samples: list[Row], name: str) -> list[Tensor]:
    if any(sample.get(name) is None for sample in samples):
        raise ValueError(
            f"a row has no column {name!r}\nhint: give it to every row, or leave it out"
        )
    try:
        return [_tensor(sample[name]) for sample in samples]
    except (TypeError, ValueError, RuntimeError) as error:
        raise not_numbers(name, error) from None


def _labels(samples: list[Row], kind: Labels, grid: _Grid) -> Tensor:
    if kind is Labels.NEXT:  # for which reading a row always gives labels
        flat = grid.flat_ids([sample["labels"] for sample in samples], IGNORE_INDEX)
        # With a label on a sample's first token, the sample before would be trained to predict it.
        flat[grid.firsts] = IGNORE_INDEX
        return grid.shaped(flat)
    values = _values(samples, "labels")
    if kind is Labels.SAMPLE:
        labels = join([value[None] for value in values], 0)
        if not labels.is_floating_point():
            return labels.long()
        # Half precision stays, since some releases of torch need the labels in the logits' dtype.
        return labels.float() if labels.dtype == torch.float64 else labels
    if kind is Labels.TARGET:
        return join([value[None].long() for value in values], IGNORE_INDEX)
    return grid.lay(values, IGNORE_INDEX)


def _positions(samples: list[Row], grid: _Grid) -> Tensor:
    given = [sample.get("position_ids") for sample in samples]
    if grid.is_full and all(own is None for own in given):
        return grid.shaped(grid.index)
    own = [np.arange(n) if p is None else p for p, n in zip(given, grid.lengths, strict=True)]
    # Padding follows its sample, so causal attention hides it. It repeats the last position:
    # counting on could overrun a learned table or rescale dynamic RoPE for the real tokens,
    # and position 0 would mark a new sample.
    positions = np.array([max(p[-1], 1) for p in own])[grid.sample]
    positions[grid.real] = np.concatenate(own)
    return grid.shaped(positions)


def _with_image_positions(plain: Tensor, samples: list[Row], format: Format, grid: _Grid) -> Tensor:
    """Return positions of the shape [axes, 1, tokens], if the model gives images several axes."""
    positions = plain
    for sample, first, size in zip(samples, grid.firsts, grid.sizes, strict=True):
        if (own := model_positions(sample, format)) is not None:
            positions = plain.repeat(len(own), 1, 1) if positions is plain else positions
            padded = np.pad(own, ((0, 0), (0, size - own.shape[1])), mode="edge")
            positions[:, 0, first : first + size] = torch.from_numpy(padded)
    return positions


def _column(samples: list[Row], name: str, grid: _Grid) -> Tensor:
    values = _values(samples, name)
    if all(value.ndim == 0 for value in values):
        return torch.stack(values)
    for sample, value in zip(samples, values, strict=True):
        if value.shape != sample["input_ids"].shape:
            raise ValueError(
                f"a row has {len(sample['input_ids']):,} tokens, but its {name} has shape "
                f"{tuple(value.shape)}\nhint: a column needs one value a sample, or one a token"
            )
    return grid.lay(values, 0)


def _inputs(samples: list[Row], format: Format, grid: _Grid) -> dict[str, Tensor]:
    """Collate the model's other inputs. A row may lack one, as a row of text has no images."""
    names = set(filter(format.takes, set().union(*samples)))
    attached = {name for sample in samples if names for name in attachments(sample, format)}
    inputs = {}
    for name in sorted(names):
        having = [sample for sample in samples if has(sample, name)]
        if not having:
            continue
        if name not in attached:
            rows = [s if has(s, name) else {name: np.zeros_like(s["input_ids"])} for s in samples]
            inputs[name] = grid.lay(_values(rows, name), 0)
        elif grid.packed and not all(has_images(sample, format) for sample in having):
            raise InputError(
                f"a row has {name}, which cannot be packed", "pass layout='padded'", ["layout"]
            )
        else:
            inputs[name] = join([attachment_of(sample, name) for sample in having], 0)
    return inputs

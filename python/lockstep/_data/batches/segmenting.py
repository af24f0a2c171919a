"""Turns a packed batch of whole samples into one that computes only its segments."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep._data.arrays import Ints
from lockstep._data.plans.placement import NO_FILLER, Placement, Sample, place
from lockstep._data.plans.prefixes import Prefixes, inputs_by_token, worth_sharing
from lockstep._data.rows.images import attachment_of, marked_tokens
from lockstep._data.rows.row import Row, Rows, has
from lockstep._data.settings import Settings
from lockstep._model.bounds import PACKING_KEYS
from lockstep._model.check.runner import Collate
from lockstep._model.images.image import image_inputs, is_image_input
from lockstep._model.images.table import ImageTable
from lockstep._model.segments import SEGMENT_KEYS

_BOUNDARIES = set(PACKING_KEYS) - {"seq_idx"}
_OTHER_TOKENS = "gives samples different tokens where they were planned to share them"


@dataclass(frozen=True)
class Segmenting:
    """Wraps a collator, which need know nothing of segments.

    Attributes:
        sharing: The settings under which a batch of whole samples looks for prefixes to share, if
            it is to look.
    """

    collate: Collate
    sharing: Settings | None = None

    def __call__(self, rows: list[Row]) -> Any:
        if not (isinstance(rows, Rows) and (placement := rows.placement or self._find(rows))):
            return self.collate(rows)
        tokens = sum(len(row["input_ids"]) for row in rows)
        own, guests = rows[: placement.owned], rows[placement.owned :]
        parts = [self.collate(Rows(some, rows.format)) for some in (own, guests) if some]
        if sum(part["input_ids"].numel() for part in parts) != tokens:
            raise _changed("changes the length of a sample")

        batch = dict(parts[0]) if own else _without_samples(parts[0])
        taken = {name for part in parts for name in part if rows.format.takes(name)}
        of_images = set(filter(is_image_input, taken))
        for name in {"input_ids", "position_ids", *taken} - of_images:
            values = [part.get(name, torch.zeros_like(part["input_ids"])) for part in parts]
            batch[name] = _packed_row(torch.cat(values, dim=-1), placement)
        if of_images:  # Samples with images are never split, so there are no guests.
            batch.update(_shared_images(rows, {n: batch[n] for n in of_images}, placement))
        batch.update(dict.fromkeys(SEGMENT_KEYS, placement.segments))
        return {name: value for name, value in batch.items() if name not in _BOUNDARIES}

    def _find(self, rows: Rows) -> Placement | None:
        """Return the placement in which samples share what is worth sharing, if anything is."""
        if self.sharing is None:
            return None
        tree, budget = Prefixes.of(inputs_by_token(rows, rows.format)), self.sharing.max_tokens
        lengths = np.array([len(rows[number]["input_ids"]) for number in tree.order])
        starts = worth_sharing(lengths, tree.shared, self.sharing.cost, budget)
        if (lengths - starts).sum() > budget:
            raise _changed(_OTHER_TOKENS)
        return sharing_placement(tree.order, starts, lengths) if starts.any() else None


def sharing_placement(order: Ints, shared: Ints, lengths: Ints) -> Placement:
    """Return the placement of one batch's samples, of which at least one shares a prefix.

    Args:
        order: The numbers of the samples in the order of their tokens, which the others follow.
        shared: How many tokens each sample takes from the sample before it.
    """
    spans = enumerate(zip(shared.tolist(), lengths.tolist(), strict=True))
    entries = [(Sample(NO_FILLER, 0, number), start, stop) for number, (start, stop) in spans]
    # As one group, the samples keep their order.
    _, placement = place([entries], 0, lambda sample: order[sample.row], lambda _: 0)
    assert placement
    return placement


def _shared_images(
    rows: Rows, joined: dict[str, Tensor], placement: Placement
) -> dict[str, Tensor]:
    """Return the image inputs of a packed row, given those of all its samples as collated."""
    collated, table = [dict(row) for row in rows], ImageTable()
    for name, values in joined.items():
        having = [row for row in collated if has(row, name)]
        sizes = [len(attachment_of(row, name)) for row in having]
        if sum(sizes) != len(values):
            raise _changed(f"gives a batch other {name} than its rows have")
        for row, own in zip(having, values.split(sizes), strict=True):
            row[name] = own
    marked = torch.from_numpy(np.concatenate(marked_tokens(collated, rows.format, table)))
    _, images = table.restore(_packed_row(marked, placement).numpy())
    return image_inputs([*images.values()])


def _packed_row(values: Tensor, placement: Placement) -> Tensor:
    """Return the values of the packed row, given those of the samples on the last axis."""
    indices, values = torch.from_numpy(placement.row_indices), values[..., placement.sample_indices]
    packed = values.new_empty(*values.shape[:-1], int(indices.max()) + 1)
    if not torch.equal(packed.index_copy_(-1, indices, values)[..., indices], values):
        raise _changed(_OTHER_TOKENS)
    return packed


def _without_samples(batch: dict[str, Any]) -> dict[str, Any]:
    """Return a batch's columns with no sample in them."""

    def emptied(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.ndim):
            return value
        return value[:, :0] if value.shape[:2] == batch["input_ids"].shape else value[:0]

    return {name: emptied(value) for name, value in batch.items()}


def _changed(how: str) -> ValueError:
    return ValueError(
        f"the dataset or collate_fn {how}\n"
        "hint: with share_prefixes or context_parallel, a row must have the same inputs each time"
    )

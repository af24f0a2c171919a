"""Gives effect to a Trainer's ``data_collator`` in batches that it does not lay out."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.data import IterableDataset

from lockstep import PackedCollator

_IGNORE_INDEX = -100
_ROWS_LOOKED_AT = 64

# Collators that only pad, so that nothing is lost by training without them.
_ONLY_PAD = {
    "default_data_collator",
    "DefaultDataCollator",
    "DataCollatorForTokenClassification",
    "DataCollatorWithFlattening",
    "DataCollatorWithPadding",
    "PackedCollator",
}


def default_collator(trainer: Any, keeps_columns: bool) -> Any:
    """Return a collator for a trainer that was given none. Trainer's own cannot pad labels.

    Args:
        keeps_columns: Whether a loss may read any column, which only Trainer's own would pass on.
            That one then stays, if it can collate the training rows.
    """
    own, options = trainer.data_collator, trainer.packing_kwargs
    is_default = own is transformers.default_data_collator
    if not (is_default or type(own) is transformers.DataCollatorWithPadding):
        return own
    if keeps_columns and _can_collate(trainer):
        return own
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return PackedCollator(
        layout="padded",
        padding_side=getattr(tokenizer, "padding_side", "right"),
        model=trainer.model,
        columns=options.get("columns", ()),
        ignore_columns=options.get("ignore_columns", ()),
    )


def _can_collate(trainer: Any) -> bool:
    rows = trainer.train_dataset
    if isinstance(rows, IterableDataset) or not hasattr(rows, "__len__"):
        return False
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator, "training")
    try:
        batch = collate([rows[number] for number in range(min(len(rows), _ROWS_LOOKED_AT))])
    except (ValueError, TypeError, RuntimeError):
        return False
    # Without labels, the loss counts on those that PackedCollator makes.
    return "labels" in batch or not trainer.label_names


def only_pads(collator: Any, model: Any) -> bool:
    kind = collator if hasattr(collator, "__name__") else type(collator)
    if kind is transformers.DataCollatorForSeq2Seq:  # which also makes a decoder's inputs
        return not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if kind.__name__ == "DataCollatorForLanguageModeling":  # transformers' makes labels
        return bool(kind.__module__.startswith("trl."))
    return kind.__name__ in _ONLY_PAD


class EachAlone:
    """Runs a collator on each row by itself, and lays out what it makes of them.

    Args:
        known: The columns that are the model's inputs. Any others that the collator returns are
            for the loss, and are kept too.
    """

    def __init__(self, collator: Callable[[list[Any]], Any], known: Collection[str]) -> None:
        self.collator = collator
        self.known = {*known, "input_ids", "labels", "attention_mask", "position_ids"}

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        rows[:] = map(self._collate, rows)  # in place, as the list knows its layout
        return PackedCollator(columns=sorted(rows[0].keys() - self.known))(rows)

    def _collate(self, row: dict[str, Any]) -> dict[str, Any]:
        as_stored = {k: v.tolist() if _is_flat_array(v) else v for k, v in row.items()}
        made = {name: _first(value) for name, value in self.collator([as_stored]).items()}
        own, labels = row.get("labels"), made.get("labels")
        if own is not None and labels is not None and np.shape(own) == row["input_ids"].shape:
            # What the row's own labels and masks leave out stays out.
            labels = made["labels"] = torch.as_tensor(labels).clone()
            attended = torch.as_tensor(made.get("attention_mask", torch.ones_like(labels)))
            if len(places := attended.nonzero().flatten()) == len(own) and labels.ndim == 1:
                labels[places[torch.as_tensor(own) == _IGNORE_INDEX]] = _IGNORE_INDEX
        return made


def _is_flat_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1


def _first(value: Any) -> Any:
    """Take away the axis of samples. Inputs with more axes, such as images, keep theirs."""
    if isinstance(value, list) or (getattr(value, "ndim", 0) in (1, 2) and len(value) == 1):
        return value[0]
    return value


def without_padding(dataset: Any, collator: Any) -> Any:
    """Mask the padding that only a causal ``DataCollatorForLanguageModeling`` would know of."""
    if type(collator) is not transformers.DataCollatorForLanguageModeling or collator.mlm:
        return dataset
    if not hasattr(dataset, "__len__") or isinstance(dataset, Mapping):
        return dataset  # for the loader to explain
    masked = _Masked(dataset, collator.tokenizer.pad_token_id)
    rows = map(masked.stored, range(min(len(dataset), _ROWS_LOOKED_AT)))
    ends = (row.get("input_ids", ())[-2:] for row in rows if "attention_mask" not in row)
    return masked if any(list(end) == [masked.pad] * 2 for end in ends) else dataset


class _Masked:
    def __init__(self, dataset: Any, pad: int) -> None:
        self.dataset, self.pad = dataset, pad

    def __len__(self) -> int:
        return len(self.dataset)

    def stored(self, number: int) -> Mapping[str, Any]:
        row = self.dataset[number]
        return row if isinstance(row, Mapping) else {"input_ids": row}

    def __getitem__(self, number: int) -> dict[str, Any]:
        row = self.stored(number)
        is_token = np.asarray(row["input_ids"]) != self.pad
        return {"attention_mask": np.logical_or.accumulate(is_token[::-1])[::-1].copy(), **row}

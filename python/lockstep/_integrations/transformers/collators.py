"""Applies a Trainer's ``data_collator`` to batches that Lockstep lays out."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.data import IterableDataset

from lockstep import PackedCollator
from lockstep._integrations.transformers.subclasses import package_and_name
from lockstep._model.loss import IGNORE_INDEX
from lockstep._upstream.trainer import training_collator

# How many rows are read to learn what a dataset's rows look like. The number was not tuned.
_ROWS_TO_INSPECT = 64

# Collators that only pad, so that training without them loses nothing.
_ONLY_PAD = {
    ("lockstep", "PackedCollator"),
    ("transformers", "default_data_collator"),
    ("transformers", "DefaultDataCollator"),
    ("transformers", "DataCollatorForTokenClassification"),
    ("transformers", "DataCollatorWithFlattening"),
    ("transformers", "DataCollatorWithPadding"),
    ("trl", "DataCollatorForLanguageModeling"),  # The class of this name in transformers masks.
}


def default_collator(trainer: Any, has_custom_loss: bool) -> Any:
    """Return the collator for a trainer that was given none.

    Trainer's default cannot pad labels, so a padding ``PackedCollator`` replaces it. A custom loss
    may read any column, though, and only Trainer's default passes all columns on. For such a loss
    the default stays, provided that it can collate the training rows.
    """
    current = trainer.data_collator
    is_trainers_default = (
        current is transformers.default_data_collator
        or type(current) is transformers.DataCollatorWithPadding
    )
    if not is_trainers_default or (has_custom_loss and _can_collate(trainer)):
        return current
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return PackedCollator(
        layout="padded",
        padding_side=getattr(tokenizer, "padding_side", "right"),  # There may be no tokenizer.
        model=trainer.model,
        columns=trainer.packing_kwargs.get("columns", ()),
        ignore_columns=trainer.packing_kwargs.get("ignore_columns", ()),
    )


def _can_collate(trainer: Any) -> bool:
    """Return whether the trainer's collator makes a usable batch from the first training rows."""
    rows = trainer.train_dataset
    if isinstance(rows, IterableDataset) or not hasattr(rows, "__len__"):
        return False
    collate = training_collator(trainer)
    try:
        batch = collate([rows[number] for number in range(min(len(rows), _ROWS_TO_INSPECT))])
    except (ValueError, TypeError, RuntimeError):
        return False
    # If the rows have no labels, the loss needs the labels that PackedCollator makes.
    return "labels" in batch or not trainer.label_names


def only_pads(collator: Any, model: Any) -> bool:
    """Return whether a collator is known to do nothing but pad the rows for this model."""
    definition = collator if hasattr(collator, "__name__") else type(collator)
    if definition is transformers.DataCollatorForSeq2Seq:  # It also makes a decoder's inputs.
        return not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return package_and_name(definition) in _ONLY_PAD


class PerRowCollator:
    """Runs the user's collator on each row alone, and lays out the results as one batch.

    Args:
        collator: The user's collator, which may mask tokens or add columns.
        model_inputs: The columns that the model takes. Any other columns that the collator returns
            are meant for the loss, and are kept too.
    """

    def __init__(self, collator: Callable[[list[Any]], Any], model_inputs: Collection[str]) -> None:
        self.collator = collator
        self.model_inputs = {*model_inputs, "input_ids", "labels", "attention_mask", "position_ids"}

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        # The list is changed in place, because it carries the layout that the loader chose.
        rows[:] = map(self._collate_one, rows)
        return PackedCollator(columns=sorted(rows[0].keys() - self.model_inputs))(rows)

    def _collate_one(self, row: dict[str, Any]) -> dict[str, Any]:
        batch = self.collator([with_lists(row)])
        collated = {name: _without_batch_axis(value) for name, value in batch.items()}
        stored, labels = row.get("labels"), collated.get("labels")
        if stored is None or labels is None or np.shape(stored) != row["input_ids"].shape:
            return collated
        # The collator must not bring back a label that the row's own labels or masks leave out.
        labels = collated["labels"] = torch.as_tensor(labels).clone()
        is_token = torch.as_tensor(collated.get("attention_mask", torch.ones_like(labels)))
        token_indices = is_token.nonzero().flatten()
        if len(token_indices) == len(stored) and labels.ndim == 1:
            labels[token_indices[torch.as_tensor(stored) == IGNORE_INDEX]] = IGNORE_INDEX
        return collated


def with_lists(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row with lists in place of its flat arrays, as collators expect."""
    return {
        name: value.tolist() if isinstance(value, np.ndarray) and value.ndim == 1 else value
        for name, value in row.items()
    }


def _without_batch_axis(value: Any) -> Any:
    """Return the value of a batch's only row. Inputs with more axes, such as images, keep all."""
    if isinstance(value, list) or (getattr(value, "ndim", 0) in (1, 2) and len(value) == 1):
        return value[0]
    return value


def with_padding_masked(dataset: Any, collator: Any) -> Any:
    """Give an ``attention_mask`` to rows that were stored with padding and without a mask.

    Such rows train correctly under a causal ``DataCollatorForLanguageModeling``, which drops the
    labels of pad tokens. The mask lets the loader leave that padding out. With any other collator,
    or if no inspected row ends in two pad tokens, the dataset is returned as it is.
    """
    if type(collator) is not transformers.DataCollatorForLanguageModeling or collator.mlm:
        return dataset
    if not hasattr(dataset, "__len__") or isinstance(dataset, Mapping):
        return dataset  # The loader will explain why it cannot use this.
    masked = _MaskedDataset(dataset, collator.tokenizer.pad_token_id)
    rows = map(masked.stored_row, range(min(len(dataset), _ROWS_TO_INSPECT)))
    ends = (row.get("input_ids", ())[-2:] for row in rows if "attention_mask" not in row)
    return masked if any(list(end) == [masked.pad_token] * 2 for end in ends) else dataset


class _MaskedDataset:
    """A dataset whose rows get a mask that is false for the pad tokens at their end."""

    def __init__(self, dataset: Any, pad_token: int) -> None:
        self.dataset, self.pad_token = dataset, pad_token

    def __len__(self) -> int:
        return len(self.dataset)

    def stored_row(self, number: int) -> Mapping[str, Any]:
        row = self.dataset[number]
        return row if isinstance(row, Mapping) else {"input_ids": row}

    def __getitem__(self, number: int) -> dict[str, Any]:
        row = self.stored_row(number)
        is_token = np.asarray(row["input_ids"]) != self.pad_token
        return {"attention_mask": np.logical_or.accumulate(is_token[::-1])[::-1].copy(), **row}

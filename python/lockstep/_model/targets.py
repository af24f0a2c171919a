"""Pairs each label of a batch with the token that predicts it, in any layout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep._model.segments import segments_of

IGNORE_INDEX = -100


class Targets:
    """The labels that a batch's tokens predict, for a loss or a head of your own.

    Under context parallelism these are not the batch's own labels, so all ranks must construct one,
    and call its methods, together.

    Attributes:
        places: The predicting tokens, as places in the flattened ``input_ids``. A shared token is
            listed for each of its samples.
        labels: What each of those predicts.
    """

    def __init__(self, batch: Mapping[str, Any]) -> None:
        labels, self._segments = batch["labels"], segments_of(batch)
        self._shape = labels.shape
        labels = labels.clone()
        labels[:, :1] = IGNORE_INDEX  # or the line before would predict it
        targets = self._spread(labels)
        (self._labelled,) = torch.where(targets != IGNORE_INDEX)
        self._count, self.labels = len(targets), targets[self._labelled]
        self.places = self._labelled
        if self._segments:
            self.places = self._segments.places.to(labels.device)[self._labelled]

    def take(self, column: Tensor) -> Tensor:
        """Return a value for each target, from a column that lines up with the batch's labels."""
        return self._spread(column)[self._labelled.to(column.device)]

    def put(self, values: Tensor) -> Tensor:
        """Line up a value for each target with the batch's labels, with 0 where there is none."""
        spread = values.new_zeros(self._count, *values.shape[1:])
        spread = spread.index_copy(0, self._labelled.to(values.device), values)
        own = self._segments.collect(spread) if self._segments else spread
        return own.roll(1, 0).view(*self._shape, *values.shape[1:])

    def _spread(self, column: Tensor) -> Tensor:
        shifted = column.flatten(0, 1).roll(-1, 0)
        return self._segments.spread(shifted) if self._segments else shifted

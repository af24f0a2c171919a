"""Pairs each label of a batch with the token that predicts it, in any layout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep._model.segments import intact_segments_in

IGNORE_INDEX = -100


class Targets:
    """The labels that a batch's tokens predict, for a loss or a head of your own.

    In a padded or packed batch, each token predicts the label that follows it. If samples share a
    prefix or are split across ranks, the model's outputs no longer line up with the batch's
    ``labels``. This class pairs the two in every layout. A *target* is one such pair.

    Under context parallelism, a rank's tokens may predict labels that another rank's batch holds.
    All ranks must then construct this object, and call its methods, together.

    Args:
        batch: A batch from ``PackedLoader`` or ``pack_step`` that has ``labels``.

    Attributes:
        places: For each target, the index of the predicting token in the flattened ``input_ids``.
            A token that several samples share is listed once for each of those samples.
        labels: For each target, the label that is predicted. Labels of -100 are left out.

    Raises:
        ValueError: If the batch has shared or split samples and has lost the value that describes
            them, or if its ``labels`` do not have the shape of its ``seq_idx``.
    """

    def __init__(self, batch: Mapping[str, Any]) -> None:
        labels, self._segments = batch["labels"], intact_segments_in(batch)
        self._shape = labels.shape
        labels = labels.clone()
        labels[:, :1] = IGNORE_INDEX  # Otherwise the last token of the row before would predict it.
        predicted = self._by_predicting_token(labels)
        (self._labelled,) = torch.where(predicted != IGNORE_INDEX)
        self._count, self.labels = len(predicted), predicted[self._labelled]
        self.places = self._labelled
        if self._segments:
            self.places = self._segments.row_indices.to(labels.device)[self._labelled]

    def take(self, column: Tensor) -> Tensor:
        """Pick each target's value from a tensor that lines up with the batch's labels.

        Args:
            column: A tensor whose first two dimensions are those of the batch's ``labels``, such
                as a weight or an advantage for each label.

        Returns:
            A value for each target, in the order of ``places`` and ``labels``.

        Raises:
            ValueError: If the batch has shared or split samples, and ``column`` has too many or too
                few values for them.
        """
        return self._by_predicting_token(column)[self._labelled.to(column.device)]

    def put(self, values: Tensor) -> Tensor:
        """Arrange a value for each target so that the values line up with the batch's labels.

        Args:
            values: A value for each target, in the order of ``places`` and ``labels``.

        Returns:
            A tensor whose first two dimensions are those of the batch's ``labels``. It is 0 where
            no label is predicted, and gradients flow through it.
        """
        spread = values.new_zeros(self._count, *values.shape[1:])
        spread = spread.index_copy(0, self._labelled.to(values.device), values)
        own = self._segments.collect(spread) if self._segments else spread
        return own.roll(1, 0).view(*self._shape, *values.shape[1:])

    def _by_predicting_token(self, column: Tensor) -> Tensor:
        """Move each value back by one token, and to the rank that computes that token."""
        shifted = column.flatten(0, 1).roll(-1, 0)
        return self._segments.spread(shifted) if self._segments else shifted

"""Adds up the gradients of a head's operands over tiles, in at least float32."""

import torch
from torch import Tensor

from lockstep._model.head.sources import Gradients, Source


class GradientSums:
    """The gradients of one source's operands, for some of its tokens.

    Args:
        rows: The numbers of those tokens. A token may be listed several times.

    Attributes:
        of_rows: The gradient of the states, for each entry of ``rows``.
    """

    def __init__(self, source: Source, rows: Tensor) -> None:
        self._source, self._rows, states = source, rows, source.states
        self.of_rows = states.new_empty(len(rows), states.shape[1]) if source.trained[0] else None
        self._of_weights = [
            torch.empty_like(weight, dtype=_summing_dtype(weight)) if is_trained else None
            for weight, is_trained in zip(source.weights, source.trained[1:], strict=True)
        ]

    def add(self, span: slice, states: Tensor, output: Tensor, gradient: Tensor) -> None:
        """Add the tile of a span of ``rows``, given the gradient of the source's output for it."""
        totals = [None if self.of_rows is None else self.of_rows[span], *self._of_weights]
        self._source.add_gradients(states, output, gradient, totals, is_first=span.start == 0)

    def finish(self, factor: float | Tensor) -> Gradients:
        """Return the operands' gradients. Call this only once.

        Args:
            factor: The number by which all gradients are multiplied. If only the states have a
                gradient, this may instead be a number for each entry of ``rows``.
        """
        states, of_states = self._source.states, None
        if self.of_rows is not None:
            of_rows = self.of_rows.to(_summing_dtype(states))
            of_rows *= factor[:, None].to(states.device) if isinstance(factor, Tensor) else factor
            of_states = of_rows.new_zeros(states.shape).index_add_(0, self._rows, of_rows)
        for total in self._of_weights:
            if total is not None and factor != 1:
                total *= factor
        return [of_states, *self._of_weights]


def _summing_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)

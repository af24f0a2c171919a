"""Describes how logits are computed from hidden states, so that any rows can be computed later."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from lockstep._model.head.sources import Source


@dataclass(frozen=True, eq=False)
class Rowwise:
    """An operation that treats each token's logits alike, and apart from those of other tokens.

    Attributes:
        only_widens: Whether the operation is a conversion that changes no value.
        is_slice: Whether the operation picks a range of the vocabulary.
    """

    function: Callable[..., Tensor]
    operands: tuple["Expression", ...]
    only_widens: bool = False
    is_slice: bool = False


# No source occurs twice in an expression. A head with a LoRA has two sources, and most have one.
Expression: TypeAlias = Source | Rowwise


@dataclass(frozen=True, eq=False)
class Formula:
    """A tensor whose last dimension is the vocabulary.

    Attributes:
        rows: For each vector of logits, the number of the token that it belongs to. This tensor has
            the shape of the logits, except that its last dimension has the size 1.
        columns: The size of the last dimension.
        is_rearranged: Whether ``rows`` may differ from the head's tokens in their own order.
        is_transposed: Whether the last two dimensions are swapped after all, as ``cross_entropy``
            wants them. The other attributes describe the tensor before the swap.
    """

    expression: Expression
    rows: Tensor
    columns: int
    dtype: torch.dtype
    device: torch.device
    is_rearranged: bool = False
    is_transposed: bool = False

    @property
    def shape(self) -> torch.Size:
        sizes = [*self.rows.shape[:-1], self.columns]
        return torch.Size([*sizes[:-2], *sizes[:-3:-1]] if self.is_transposed else sizes)

    def compute(self) -> Tensor:
        """Return all the values, outside autograd."""
        rows = self.rows.flatten() if self.is_rearranged else slice(None)
        outputs = {each: each.compute(each.states[rows]) for each in sources(self.expression)}
        values = evaluate(self.expression, outputs).reshape(*self.rows.shape[:-1], self.columns)
        return (values.mT if self.is_transposed else values).contiguous().detach()


def sources(expression: Expression) -> list[Source]:
    """Return the sources in an expression."""
    if isinstance(expression, Source):
        return [expression]
    return [source for operand in expression.operands for source in sources(operand)]


def trained_sources(expression: Expression) -> list[Source]:
    """Return the sources in an expression that have an operand which requires a gradient."""
    return [source for source in sources(expression) if any(source.trained)]


def evaluate(expression: Expression, outputs: Mapping[Source, Tensor]) -> Tensor:
    """Return an expression's value for some tokens, given each source's output for them."""
    if isinstance(expression, Source):
        return outputs[expression]
    return expression.function(*(evaluate(operand, outputs) for operand in expression.operands))


def without_widening(expression: Expression) -> Expression:
    """Remove the conversions to a wider dtype from the end of an expression."""
    while isinstance(expression, Rowwise) and expression.only_widens:
        (expression,) = expression.operands
    return expression

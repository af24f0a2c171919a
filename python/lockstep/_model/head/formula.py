"""Describes how logits are computed from hidden states, so that any rows can be computed later."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor, nn

from lockstep._model.head.usage import Usage


@dataclass(frozen=True, eq=False)
class Product:
    """The output of a linear layer. The tensors are in the dtype in which the layer computes.

    Attributes:
        states: The layer's input, in the shape [tokens, features].
        needs_gradient: Whether the states, the weight and the bias each require a gradient.
        usage: What became of the logits of the head's earlier calls.
        losses: Numbers the losses that are computed from this output.
    """

    states: Tensor
    weight: Tensor
    bias: Tensor | None
    needs_gradient: tuple[bool, bool, bool]
    usage: Usage
    losses: Iterator[int] = field(default_factory=itertools.count)

    def multiply(self, states: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the layer's output for some rows of ``states``."""
        if out is None:
            with torch.autocast(states.device.type, enabled=False):
                return nn.functional.linear(states, self.weight, self.bias)
        if self.bias is None:
            return torch.mm(states, self.weight.t(), out=out)
        return torch.addmm(self.bias, states, self.weight.t(), out=out)


@dataclass(frozen=True, eq=False)
class Rowwise:
    """An operation that treats each token's logits alike, and apart from those of other tokens.

    Attributes:
        only_widens: Whether the operation is a conversion that changes no value.
    """

    function: Callable[..., Tensor]
    operands: tuple["Expression", ...]
    only_widens: bool = False


# No product occurs twice in an expression. A head with a LoRA has two products, and most have one.
Expression: TypeAlias = Product | Rowwise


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
        outputs = {each: each.multiply(each.states[rows]) for each in products(self.expression)}
        values = evaluate(self.expression, outputs).reshape(*self.rows.shape[:-1], self.columns)
        return (values.mT if self.is_transposed else values).contiguous().detach()


def products(expression: Expression) -> list[Product]:
    """Return the products in an expression."""
    if isinstance(expression, Product):
        return [expression]
    return [product for operand in expression.operands for product in products(operand)]


def evaluate(expression: Expression, outputs: Mapping[Product, Tensor]) -> Tensor:
    """Return an expression's value for some tokens, given each product's output for them."""
    if isinstance(expression, Product):
        return outputs[expression]
    return expression.function(*(evaluate(operand, outputs) for operand in expression.operands))


def without_widening(expression: Expression) -> Expression:
    """Remove the conversions to a wider dtype from the end of an expression."""
    while isinstance(expression, Rowwise) and expression.only_widens:
        (expression,) = expression.operands
    return expression

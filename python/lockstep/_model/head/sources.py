"""The two ways in which a head's output is computed for a few tokens, and differentiated."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lockstep._model.head.usage import Usage
from lockstep._model.sandbox import separate_autograd
from lockstep._upstream.torch.tensors import write_count

# A gradient for the states and for each weight of a source, or None where none is needed.
Gradients = Sequence[Tensor | None]

# Whether a product of 16-bit matrices on a GPU can be added to a float32 matrix directly.
_HAS_MIXED_PRODUCT = torch.__version__ >= "2.8"
# Without that, a product is made in blocks of this many elements, which are then added.
_BLOCK_ELEMENTS = 2**22


class ConstantWeight(Tensor):
    """A kind of weight that supports the usual operators, never changes, and must not be copied."""


class Source(ABC):
    """The output of a head, or of one layer in a head, which is yet to be computed.

    Args:
        operands: The head's input and then its weights, as autograd knows them.
        kept: The tensors to compute with, which are the operands or copies of them.

    Attributes:
        states: The input, in the shape [tokens, features].
        weights: The weights with which the output is computed.
        columns, dtype: The size of a token's output, and its dtype.
        trained: Whether each of the operands requires a gradient.
        usage: What became of the logits of the head's earlier calls.
        losses: Numbers the losses that are computed from this output.
    """

    columns: int
    dtype: torch.dtype

    def __init__(self, operands: Sequence[Tensor], usage: Usage, kept: Sequence[Tensor]) -> None:
        self.states, self.weights = kept[0].detach().flatten(0, -2), kept[1:]
        self.trained = [torch.is_grad_enabled() and each.requires_grad for each in operands]
        self.usage, self.losses = usage, itertools.count()
        self._first_write_counts = self._write_counts()

    def refuse_changed_operands(self) -> None:
        """Raise if the states or the weights have been changed in place, as autograd would."""
        if self._write_counts() != self._first_write_counts:
            raise RuntimeError(
                "the head's input or weight has been modified by an inplace operation\n"
                "hint: run the backward pass before the optimizer's step"
            )

    def _write_counts(self) -> list[int]:
        tensors = self.states, *self.weights
        return [write_count(each) for each in tensors if not each.is_inference()]

    @abstractmethod
    def compute(self, states: Tensor, records: bool = False, out: Tensor | None = None) -> Tensor:
        """Return the output for some rows of ``states``.

        Args:
            records: Whether the result will be passed to ``add_gradients``.
            out: A buffer that the result may be written to.
        """

    @abstractmethod
    def add_gradients(
        self, states: Tensor, output: Tensor, gradient: Tensor, totals: Gradients, is_first: bool
    ) -> None:
        """Add a tile's gradients to those of the weights, and write that of the tile's states.

        Args:
            gradient: The gradient of the output that ``compute`` returned for those states.
            is_first: Whether the weights' totals are still to be initialized.
        """

    @abstractmethod
    def whole_gradients(self, operands: Sequence[Tensor], gradient: Tensor) -> Gradients:
        """Return the operands' gradients, given that of the whole output as a matrix."""


class Product(Source):
    """The output of a linear layer, whose operands are the states, the weight and any bias.

    Args:
        copies: Whether to keep copies of the operands. The output then stays right whatever happens
            to the weight later, in an optimizer's step or when FSDP frees it.
    """

    def __init__(self, operands: Sequence[Tensor], usage: Usage, copies: bool) -> None:
        self.columns, self.dtype = len(operands[1]), computing_dtype(operands[0])
        kept = [
            each.detach().to(self.dtype, copy=copies and not isinstance(each, ConstantWeight))
            for each in operands
        ]
        super().__init__(operands, usage, kept)

    def compute(self, states: Tensor, records: bool = False, out: Tensor | None = None) -> Tensor:
        weight, *bias = self.weights
        if out is None:
            with torch.autocast(states.device.type, enabled=False):
                return nn.functional.linear(states, weight, *bias)
        if bias:
            return torch.addmm(bias[0], states, weight.t(), out=out)
        return torch.mm(states, weight.t(), out=out)

    def add_gradients(
        self, states: Tensor, output: Tensor, gradient: Tensor, totals: Gradients, is_first: bool
    ) -> None:
        of_states, of_weight, of_bias, *_ = *totals, None
        if of_states is not None:
            torch.mm(gradient, self.weights[0], out=of_states)
        if of_weight is not None:
            _add_product(of_weight, gradient.t(), states, is_first)
        if of_bias is not None:
            _add(of_bias, gradient.sum(0, dtype=of_bias.dtype), is_first)

    def whole_gradients(self, operands: Sequence[Tensor], gradient: Tensor) -> Gradients:
        states, weight = self.states, self.weights[0]
        if torch.is_grad_enabled():  # These gradients are themselves going to be differentiated.
            states, weight = operands[0].flatten(0, -2).to(self.dtype), operands[1].to(self.dtype)
        return [
            gradient @ weight if self.trained[0] else None,
            gradient.t() @ states if self.trained[1] else None,
            *(gradient.sum(0) if is_trained else None for is_trained in self.trained[2:]),
        ]


class HeadCall(Source):
    """The output of a head that only its own forward method can compute, as a quantized one.

    Args:
        function: Calls the head with states of the shape [tokens, features].
        example: The head's output for some token.
    """

    def __init__(
        self,
        operands: Sequence[Tensor],
        usage: Usage,
        function: Callable[[Tensor], Tensor],
        example: Tensor,
    ) -> None:
        super().__init__(operands, usage, operands)
        self.columns, self.dtype, self._function = example.shape[-1], example.dtype, function

    def compute(self, states: Tensor, records: bool = False, out: Tensor | None = None) -> Tensor:
        with separate_autograd() if records else torch.no_grad():
            return self._function(states.requires_grad_(records))

    def add_gradients(
        self, states: Tensor, output: Tensor, gradient: Tensor, totals: Gradients, is_first: bool
    ) -> None:
        parts = self._differentiate(states, output, gradient)
        for number, (total, part) in enumerate(zip(totals, parts, strict=True)):
            if total is not None:
                _add(total, part, is_first or number == 0)

    def whole_gradients(self, operands: Sequence[Tensor], gradient: Tensor) -> Gradients:
        with separate_autograd():
            states = operands[0].flatten(0, -2).requires_grad_()
            output = self._function(states)
        return self._differentiate(states, output, gradient)

    def _differentiate(self, states: Tensor, output: Tensor, gradient: Tensor) -> Sequence[Tensor]:
        operands = [states, *self.weights]
        return torch.autograd.grad(output, operands, gradient, materialize_grads=True)


def computing_dtype(states: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer would multiply some states, under any autocast."""
    casts = torch.is_autocast_enabled(states.device.type) and states.dtype != torch.float64
    return torch.get_autocast_dtype(states.device.type) if casts else states.dtype


def _add(total: Tensor, part: Tensor, is_first: bool) -> None:
    (total.copy_ if is_first else total.add_)(part)


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Add ``left @ right`` to a matrix in place. The first product overwrites the matrix."""
    beta = 0 if is_first else 1
    if left.dtype == total.dtype:
        torch.addmm(total, left, right, beta=beta, out=total)
    elif total.is_cuda and _HAS_MIXED_PRODUCT:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        dtype = total.dtype if left.dtype == torch.float16 else left.dtype  # float16 may overflow.
        size, right = max(_BLOCK_ELEMENTS // right.shape[1], 1), right.to(dtype)
        with torch.autocast(total.device.type, enabled=False):
            for block, part in zip(total.split(size), left.split(size), strict=True):
                _add(block, part.to(dtype) @ right, is_first)

"""Adds up the gradients of a linear layer's operands over tiles, in at least float32."""

import torch
from torch import Tensor

from lockstep._model.head.formula import Product

# Whether a product of 16-bit matrices on a GPU can be added to a float32 matrix directly.
_HAS_MIXED_PRODUCT = torch.__version__ >= "2.8"
# Without that, a product is made in blocks of this many elements, which are then added.
_BLOCK_ELEMENTS = 2**22


class GradientSums:
    """The gradients of one product, for some of its tokens.

    Args:
        rows: The numbers of those tokens. A token may be listed several times.

    Attributes:
        of_rows: The gradient of the states, for each entry of ``rows``.
    """

    def __init__(self, product: Product, rows: Tensor) -> None:
        self._product, self._rows = product, rows
        weight, (of_states, of_weight, of_bias) = product.weight, product.needs_gradient
        dtype = torch.promote_types(weight.dtype, torch.float32)
        self.of_rows = weight.new_empty(len(rows), weight.shape[1]) if of_states else None
        self._of_weight = weight.new_empty(weight.shape, dtype=dtype) if of_weight else None
        self._of_bias = weight.new_zeros(len(weight), dtype=dtype) if of_bias else None

    def add(self, span: slice, states: Tensor, gradient: Tensor) -> None:
        """Add a tile, given its span of ``rows``, its states and the gradient of its output."""
        if self.of_rows is not None:
            torch.mm(gradient, self._product.weight, out=self.of_rows[span])
        if self._of_weight is not None:
            _add_product(self._of_weight, gradient.t(), states, is_first=span.start == 0)
        if self._of_bias is not None:
            self._of_bias += gradient.sum(0, dtype=self._of_bias.dtype)

    def finish(self, factor: float | Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Return the gradients of the states, the weight and the bias. Call this only once.

        Args:
            factor: The number by which all three are multiplied. If only the states have a
                gradient, this may instead be a number for each entry of ``rows``.
        """
        states, of_states = self._product.states, None
        if self.of_rows is not None:
            of_rows = self.of_rows.to(torch.promote_types(states.dtype, torch.float32))
            of_rows *= factor[:, None].to(states.device) if isinstance(factor, Tensor) else factor
            of_states = of_rows.new_zeros(states.shape).index_add_(0, self._rows, of_rows)
        for total in self._of_weight, self._of_bias:
            if total is not None and factor != 1:
                total *= factor
        return of_states, self._of_weight, self._of_bias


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
        for block, part in zip(total.split(size), left.split(size), strict=True):
            (block.copy_ if is_first else block.add_)(part.to(dtype) @ right)

"""The operators by which routers' choices reach a stack, carried out one expert at a time.

Each returns None for a form that it does not know, which then reads the stack whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_ROW_ALIGNMENT = 16  # bytes, to which torch._grouped_mm pads the rows of its result


ForExperts = Callable[[Sequence[int], Callable[[int, torch.Tensor], object]], None]
"""Calls a function with the number and the matrix of each of some experts."""


def grouped_product(
    each: ForExperts,
    rows: Any,
    stack: torch.Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> torch.Tensor | None:
    """Multiply each expert's rows by its matrix, as PyTorch's own loop does."""
    usual = bias is None and out_dtype in (None, stack.dtype) and rows.dtype == stack.dtype
    if not usual or rows.dim() != 2 or offs is None or offs.shape != stack.shape[:1]:
        return None
    ends = offs.tolist()
    starts, width = [0, *ends], stack.shape[2]
    padding = -width % (_ROW_ALIGNMENT // stack.dtype.itemsize)
    result: torch.Tensor = rows.new_empty_strided((len(rows), width), (width + padding, 1))
    result[ends[-1] :] = 0

    def multiply(expert: int, matrix: torch.Tensor) -> None:
        span = slice(starts[expert], ends[expert])
        torch.mm(rows[span], matrix, out=result[span])

    each([e for e, end in enumerate(ends) if end > starts[e]], multiply)
    return result


def gather(each: ForExperts, stack: torch.Tensor, indices: Sequence[Any]) -> torch.Tensor | None:
    """Return ``stack[indices]``, where that is one tensor of experts' numbers."""
    numbers = indices[0]
    if len(indices) != 1 or numbers is None or numbers.dtype not in (torch.int32, torch.int64):
        return None
    device = stack.device
    numbers = torch.arange(stack.shape[0], device=device)[numbers]  # wraps, and checks the range
    result = torch.empty(numbers.shape + stack.shape[1:], dtype=stack.dtype, device=device)

    def copy(expert: int, matrix: torch.Tensor) -> None:
        result[numbers == expert] = matrix

    each(numbers.unique().tolist(), copy)
    return result


OPERATORS: dict[str, tuple[int, Callable[..., torch.Tensor | None]]] = {
    "aten::_grouped_mm": (1, grouped_product),
    "transformers::grouped_mm_fallback": (1, grouped_product),
    "aten::index.Tensor": (0, gather),
}
"""By name: which argument is the stack, and what takes the operator's place."""

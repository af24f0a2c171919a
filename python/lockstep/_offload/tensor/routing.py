"""Replacements for the operators that read the chosen experts from a stack.

The original operators need the whole stack in memory. Each replacement reads one expert at a time.
It returns None for arguments that it does not handle, and the original then reads the whole stack.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lockstep._upstream.torch.operators import GROUPED_MM, GROUPED_MM_ROW_ALIGNMENT
from lockstep._upstream.transformers_loading import GROUPED_MM_FALLBACK

ForEachExpert = Callable[[Sequence[int], Callable[[int, torch.Tensor], object]], None]
"""Takes experts' numbers and a function, and calls it with each expert's number and matrix."""


def grouped_product(
    for_each_expert: ForEachExpert,
    rows: Any,
    stack: torch.Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> torch.Tensor | None:
    """Multiply each expert's rows by its matrix, exactly as PyTorch's own loop does on a CPU.

    The arguments after the first are PyTorch's. ``offs`` says where each expert's rows end.
    """
    is_plain = bias is None and out_dtype in (None, stack.dtype) and rows.dtype == stack.dtype
    if not is_plain or rows.dim() != 2 or offs is None or offs.shape != stack.shape[:1]:
        return None
    ends = offs.tolist()
    starts, width = [0, *ends], stack.shape[2]
    padding = -width % (GROUPED_MM_ROW_ALIGNMENT // stack.dtype.itemsize)
    result: torch.Tensor = rows.new_empty_strided((len(rows), width), (width + padding, 1))
    result[ends[-1] :] = 0

    def multiply(expert: int, matrix: torch.Tensor) -> None:
        span = slice(starts[expert], ends[expert])
        torch.mm(rows[span], matrix, out=result[span])

    for_each_expert([expert for expert, end in enumerate(ends) if end > starts[expert]], multiply)
    return result


def gather(
    for_each_expert: ForEachExpert, stack: torch.Tensor, indices: Sequence[Any]
) -> torch.Tensor | None:
    """Return ``stack[indices]``, if the indices are a single tensor of experts' numbers."""
    numbers = indices[0]
    if len(indices) != 1 or numbers is None or numbers.dtype not in (torch.int32, torch.int64):
        return None
    # Indexing a range turns negative numbers into positive ones, and raises for one out of range.
    numbers = torch.arange(stack.shape[0], device=stack.device)[numbers]
    result = torch.empty(numbers.shape + stack.shape[1:], dtype=stack.dtype, device=stack.device)

    def copy(expert: int, matrix: torch.Tensor) -> None:
        result[numbers == expert] = matrix

    for_each_expert(numbers.unique().tolist(), copy)
    return result


class Replacement(NamedTuple):
    """A function that takes an operator's place, and the position of the stack in its arguments."""

    function: Callable[..., torch.Tensor | None]
    stack_position: int


REPLACEMENTS = {
    GROUPED_MM: Replacement(grouped_product, stack_position=1),
    GROUPED_MM_FALLBACK: Replacement(grouped_product, stack_position=1),
    "aten::index.Tensor": Replacement(gather, stack_position=0),
}
"""The replacements, by the names of the operators."""

"""Recognizes the operations that can be applied to logits before their values are known."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lockstep._model.head.formula import Formula, Rowwise, sources


def _functions(*names: str) -> set[Any]:
    owners = [(owner, name) for owner in (Tensor, torch) for name in names]
    return {getattr(owner, name) for owner, name in owners if hasattr(owner, name)}


_CONVERSIONS = _functions("to", "float", "double", "half", "bfloat16")
_SCALINGS = _functions("mul", "__mul__", "__rmul__", "div", "__truediv__", "true_divide")
_CURVES = _functions("tanh")
_SUMS = _functions("add", "__add__")
_RESHAPES = _functions("view", "reshape", "flatten", "squeeze", "unsqueeze")
_TRANSPOSES = _functions("transpose", "permute", "swapaxes", "movedim")
_SPLITS, _UNBINDS = _functions("split", "chunk"), _functions("unbind")
_COPIES = _functions("clone", "detach", "contiguous")


@dataclass(frozen=True)
class Operation:
    """An operation on lazy logits.

    Attributes:
        formula: The formula of the result, or None if the operation returns its operand itself.
        function: The same operation on ordinary tensors.
        is_view: Whether the result shares its memory with the operand.
        is_linear: Whether the gradient is independent of the operands' values.
    """

    formula: Formula | None
    function: Callable[..., Tensor]
    is_view: bool = False
    is_linear: bool = True


def recognize(
    func: Any, operands: Sequence[Formula], others: Sequence[Any], kwargs: Mapping[str, Any]
) -> Operation | None:
    """Describe the call ``func(*operands, *others, **kwargs)``, or return None if it is unknown."""
    if any(each.is_transposed for each in operands) and func not in _TRANSPOSES:
        return None
    if func is Tensor.__getitem__ and len(operands) == 1:
        return _index(operands[0], *others)

    def function(*values: Tensor) -> Tensor:
        result: Tensor = func(*values, *others, **kwargs)
        return result

    if len(operands) == 2 and func in _SUMS and not others and not kwargs:
        return _sum(function, *operands)
    if len(operands) != 1 or kwargs.keys() & {"out", "rounding_mode", "memory_format"}:
        return None
    (formula,), arguments = operands, [*others, *kwargs.values()]
    if any(isinstance(argument, Tensor) for argument in arguments):
        return None
    if func in _TRANSPOSES:
        return _transpose(function, formula)
    if func in _COPIES:
        return _copy(func, function, formula)
    if func in _RESHAPES and not any(isinstance(each, torch.dtype) for each in arguments):
        return _reshape(function, formula)
    if func in _CONVERSIONS or func in _SCALINGS or func in _CURVES:
        return _elementwise(func, function, formula)
    return None


def indices_of_parts(
    func: Any, formula: Formula, others: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[int | slice, ...]] | None:
    """Return an index for each result of a function such as ``split``, or None for any other."""
    if func not in _SPLITS and func not in _UNBINDS:
        return None
    parts = func(torch.empty(formula.shape, device="meta"), *others, **kwargs)
    dim, *_ = *others[func in _SPLITS :], kwargs.get("dim", 0)
    before = (slice(None),) * (dim % len(formula.shape))
    if func in _UNBINDS:
        return [(*before, number) for number in range(len(parts))]
    ends = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
    return [(*before, slice(*span)) for span in itertools.pairwise(ends)]


def _elementwise(func: Any, function: Callable[..., Tensor], formula: Formula) -> Operation | None:
    empty = torch.empty(0, dtype=formula.dtype, device=formula.device)
    if (result := function(empty)) is empty:
        return Operation(None, function)
    if not isinstance(result, Tensor) or not result.is_floating_point() or result.is_meta:
        return None
    is_wider = result.dtype.itemsize > empty.dtype.itemsize and result.device == empty.device
    expression = Rowwise(function, (formula.expression,), func in _CONVERSIONS and is_wider)
    changed = replace(formula, expression=expression, rows=formula.rows.contiguous())
    changed = replace(changed, dtype=result.dtype, device=result.device)
    return Operation(changed, function, is_linear=func not in _CURVES)


def _sum(function: Callable[..., Tensor], first: Formula, second: Formula) -> Operation | None:
    """Add the outputs of two layers for the same tokens, as a LoRA does."""
    is_aligned = first.shape == second.shape and not (first.is_rearranged or second.is_rearranged)
    shares_source = {*sources(first.expression)} & {*sources(second.expression)}
    if not is_aligned or shares_source or first.device != second.device:
        return None
    expression = Rowwise(function, (first.expression, second.expression))
    dtype = torch.promote_types(first.dtype, second.dtype)
    return Operation(replace(first, expression=expression, dtype=dtype), function)


def _copy(func: Any, function: Callable[..., Tensor], formula: Formula) -> Operation:
    if func is not Tensor.contiguous:
        return Operation(formula, function, is_view=func in _functions("detach"))
    has_gaps = isinstance(formula.expression, Rowwise) and formula.expression.is_slice
    if formula.rows.is_contiguous() and not has_gaps:
        return Operation(None, function)
    return Operation(replace(formula, rows=formula.rows.contiguous()), function)


def _reshape(function: Callable[..., Tensor], formula: Formula) -> Operation | None:
    shape = function(torch.empty(formula.shape, device="meta")).shape
    if not shape or shape[-1] != formula.columns:
        return None
    rows = formula.rows.reshape(*shape[:-1], 1)
    return Operation(replace(formula, rows=rows), function, _shares_memory(rows, formula.rows))


def _transpose(function: Callable[..., Tensor], formula: Formula) -> Operation | None:
    """Swap the last two dimensions, and no others."""
    probe = torch.empty((2,) * formula.rows.ndim, device="meta")
    if probe.ndim < 2 or function(probe).stride() != probe.mT.stride():
        return None
    return Operation(replace(formula, is_transposed=not formula.is_transposed), function, True)


def _index(formula: Formula, index: Any) -> Operation | None:
    """Pick some tokens in any way, and a range of the vocabulary."""
    entries = index if isinstance(index, tuple) else (index,)
    kinds = int, slice, Tensor, type(...), type(None)
    if not entries or any(type(entry) not in kinds for entry in entries):
        return None
    entries = tuple(entry.clone() if isinstance(entry, Tensor) else entry for entry in entries)
    used = sum(map(_dimensions_used, entries))
    has_inner_ellipsis = any(entry is ... for entry in entries[:-1])
    of_rows, of_columns = entries, slice(None)
    if has_inner_ellipsis or used >= formula.rows.ndim:
        if not isinstance(entries[-1], slice):
            return None
        of_rows, of_columns = (*entries[:-1], slice(None)), entries[-1]

    device = formula.rows.device
    rows = formula.rows[tuple(e.to(device) if isinstance(e, Tensor) else e for e in of_rows)]
    changed = replace(formula, rows=rows, is_rearranged=True)
    if (columns := len(range(formula.columns)[of_columns])) != formula.columns:
        expression = Rowwise(
            lambda values: values[:, of_columns], (formula.expression,), is_slice=True
        )
        changed = replace(changed, expression=expression, columns=columns)
    return Operation(changed, lambda values: values[entries], _shares_memory(rows, formula.rows))


def _dimensions_used(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.ndim
    return 0 if entry is None or entry is ... else 1


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()

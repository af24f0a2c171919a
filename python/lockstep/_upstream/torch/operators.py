"""Private names of PyTorch's dispatcher, which a ``__torch_dispatch__`` method needs.

PyTorch has no public way to read an operator's schema, or to ask which kernels it has.
Tested with torch 2.6 and 2.16.
"""

from functools import cache
from typing import Any, TypeAlias

import torch
from torch._ops import OpOverload

from lockstep._upstream import require

Operator: TypeAlias = OpOverload
"""One overload of an operator, such as ``torch.ops.aten.add.Tensor``."""

TO_COPY: Operator = torch.ops.aten._to_copy.default
"""The operator behind ``Tensor.to`` and autocast's conversions."""

GROUPED_MM = "aten::_grouped_mm"
"""The name of the operator behind ``torch.nn.functional.grouped_mm``."""

GROUPED_MM_ROW_ALIGNMENT = 16
"""That operator pads each row of its result to a multiple of this many bytes."""

if hasattr(torch.nn.functional, "grouped_mm"):  # Older releases have no grouped product at all.
    require(torch.ops.aten, GROUPED_MM.partition("::")[2])

_Key = torch._C.DispatchKey


@cache
def is_composite(operator: Operator) -> bool:
    """Report whether an operator has no kernel of its own, and only calls other operators."""
    own_kernels = (_Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd)
    has_own = any(_has_kernel(operator, key) for key in own_kernels)
    return _has_kernel(operator, _Key.CompositeImplicitAutograd) and not has_own


def run_composite(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator as PyTorch would, so that the operators in it are dispatched.

    ``OpOverload.decompose`` would not do, because it prefers a decomposition written in Python,
    which may round differently.
    """
    # PyTorch tracks the views that the inner operators make, unless it tracks the composite's own.
    is_tracked = _has_kernel(operator, _Key.ADInplaceOrView)
    with torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, is_tracked):
        return operator._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


@cache
def written_arguments(operator: Operator) -> list[tuple[int, str]]:
    """Return the position and the name of each argument that an operator changes in place."""
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


@cache
def _has_kernel(operator: Operator, key: torch._C.DispatchKey) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)

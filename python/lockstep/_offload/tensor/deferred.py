"""Operators on a weight that are recorded now, and applied each time that the weight is read.

A view of an offloaded weight, such as ``weight.T``, cannot point to memory, because the weight may
be in another slot or in none when the view is used. The view remembers its operators instead.
"""

from itertools import takewhile
from typing import Any, NamedTuple

import torch

from lockstep._upstream.torch.operators import TO_COPY, Operator

aten = torch.ops.aten

_STACK_DIMS = 3  # A stack's first dimension counts the experts, and may be named as 0 or as -3.


class DeferredOp(NamedTuple):
    """An operator that is yet to be applied to a tensor.

    Attributes:
        operator: A view operator, or a conversion to another dtype.
        args: The positional arguments that follow the tensor.
        kwargs: The keyword arguments.
        result_index: Which result is meant, if the operator returns a list as ``split`` does.
    """

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result_index: int | None


Chain = tuple[DeferredOp, ...]
"""The operators that lead from a weight to a view or a converted copy of it, in order."""


def apply(chain: Chain, value: torch.Tensor) -> torch.Tensor:
    """Apply a chain to a weight's loaded value."""
    for operator, args, kwargs, result_index in chain:
        results = operator(value, *args, **kwargs)
        value = results if result_index is None else results[result_index]
    return value


def without_detach(chain: Chain) -> Chain:
    """Return the operators of a chain that affect values, layout or dtype."""
    return tuple(op for op in chain if op.operator is not aten.detach.default)


def only_converts(chain: Chain) -> bool:
    """Report whether a chain changes nothing but the dtype."""
    return all(op.operator is TO_COPY for op in without_detach(chain))


def keeps_experts(op: DeferredOp) -> bool:
    """Report whether an operator on a stack treats each expert's matrix by itself."""
    if op.operator is aten.transpose.int:
        return all(dim % _STACK_DIMS != 0 for dim in op.args)
    return op.operator in (aten.detach.default, aten.alias.default, TO_COPY)


def selected_expert(chain: Chain, experts: int) -> tuple[int, Chain] | None:
    """Recognize a chain that selects one expert of a stack, as ``stack[3].T`` does.

    Returns:
        The expert's number, and the chain that gives the same result from that expert's slice.
        None if the chain may read other experts too.
    """
    before = tuple(takewhile(keeps_experts, chain))
    rest = chain[len(before) :]
    if not rest or any(op.operator is aten.as_strided.default for op in rest):
        return None
    selection, *after = rest
    if selection.operator is not aten.select.int or selection.args[0] % _STACK_DIMS != 0:
        return None
    return selection.args[1] % experts, (*before, selection._replace(args=(0, 0)), *after)

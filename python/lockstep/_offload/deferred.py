"""The operators that lead from a weight to a view or a converted copy, applied at each read."""

from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

aten = torch.ops.aten


class Deferred(NamedTuple):
    """An operator that is yet to be applied, and which of its results is meant."""

    func: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    which: int | None


Chain = tuple[Deferred, ...]


def apply(chain: Chain, value: torch.Tensor) -> torch.Tensor:
    for func, args, kwargs, which in chain:
        results = func(value, *args, **kwargs)
        value = results if which is None else results[which]
    return value


def changes(chain: Chain) -> Chain:
    return tuple(link for link in chain if link.func is not aten.detach.default)


def only_converts(chain: Chain) -> bool:
    return all(link.func is aten._to_copy.default for link in changes(chain))


def keeps_experts(link: Deferred) -> bool:
    """Whether an operator treats each matrix of a stack by itself."""
    if link.func is aten.transpose.int:
        return all(dim % 3 for dim in link.args)
    return link.func in (aten.detach.default, aten.alias.default, aten._to_copy.default)


def from_part(chain: Chain, experts: int) -> tuple[int, Chain] | None:
    """If a chain picks one expert of a stack, return which, and the chain from its part."""
    before = tuple(takewhile(keeps_experts, chain))
    rest = chain[len(before) :]
    if not rest or any(link.func is aten.as_strided.default for link in rest):
        return None
    choice, *after = rest
    if choice.func is not aten.select.int or choice.args[0] % 3:
        return None
    return choice.args[1] % experts, (*before, choice._replace(args=(0, 0)), *after)

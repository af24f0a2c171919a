"""Moves rows of a tensor between ranks, and moves their gradients back."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Exchange:
    """One differentiable all-to-all.

    Attributes:
        sends: How many rows this rank sends to each rank of the group.
        receives: How many rows this rank receives from each rank of the group.
    """

    sends: list[int]
    receives: list[int]
    group: dist.ProcessGroup

    @property
    def reverse(self) -> "Exchange":
        """The exchange that returns every row to the rank that sent it."""
        return Exchange(self.receives, self.sends, self.group)

    def __call__(self, rows: Tensor) -> Tensor:
        """Send some rows, and return the rows that arrive.

        The loss must depend on the result even if the result is empty. Otherwise this rank would
        skip the exchange in its backward pass, and the other ranks would wait for it.
        """
        arrived: Tensor = _AllToAll.apply(rows, self)
        return arrived


class _AllToAll(torch.autograd.Function):
    """Lockstep has its own, because no public one serves every release of torch that it supports.

    ``torch.distributed.nn.functional.all_to_all_single`` is deprecated, and warns in torch 2.16.
    Its successor is in ``torch.distributed.functional_collectives``, which torch 2.6 lacks. That
    function can replace this class once the oldest supported release has it.
    """

    @staticmethod
    def forward(context: Any, rows: Tensor, exchange: Exchange) -> Tensor:
        context.exchange = exchange
        arrived = rows.new_empty(sum(exchange.receives), *rows.shape[1:])
        dist.all_to_all_single(
            arrived, rows.contiguous(), exchange.receives, exchange.sends, exchange.group
        )
        return arrived

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.exchange.reverse(*gradients), None

"""Moves rows of a tensor between ranks, and their gradients back."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Exchange:
    """One all-to-all, in which this rank sends and receives so many rows for each rank."""

    sends: list[int]
    receives: list[int]
    group: dist.ProcessGroup

    @property
    def reverse(self) -> "Exchange":
        return Exchange(self.receives, self.sends, self.group)

    def __call__(self, rows: Tensor) -> Tensor:
        """Return the rows that arrive.

        The loss must depend on them even if there are none, or this rank would skip the exchange
        in its backward pass, and the others would wait for it.
        """
        arrived: Tensor = _AllToAll.apply(rows, self)
        return arrived


class _AllToAll(torch.autograd.Function):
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

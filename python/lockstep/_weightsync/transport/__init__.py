"""The interface between weight sync and a network.

``group`` implements it over torch.distributed, and ``sockets`` over TCP. Between two ranks of one
machine, ``group`` uses ``shared_memory`` instead of gloo.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

Buffers = Sequence[tuple[int, torch.Tensor]]
"""Pairs of a peer's rank and a flat uint8 tensor. The buffers of one peer arrive in order."""

_MAX_NAMED_RANKS = 8


class Transport(ABC):
    """Exchanges buffers among numbered ranks. Every wait has a deadline.

    Attributes:
        name: What errors call this rank, if not its number.
        device: The device on which buffers must be.
    """

    rank: int
    size: int
    name = ""
    device = torch.device("cpu")

    @abstractmethod
    def exchange(self, sends: Buffers, receives: Buffers) -> None:
        """Start all sends and receives together, and wait for them. Call this inside ``guard``."""

    @abstractmethod
    def guard(self) -> AbstractContextManager[None]:
        """Close all connections if the block raises, so that the peers get a ConnectionError."""

    @property
    def broken(self) -> bool:
        """Whether a failure has permanently closed the process group beneath this transport."""
        return False

    def shares_memory_with(self, peer: int) -> bool:
        return False

    def listen(self) -> Any:
        """Start to accept connections, if needed, and return this rank's address as JSON."""
        return None

    def connect(self, addresses: Mapping[int, Any]) -> None:
        """Connect to peers at the addresses that ``listen`` gave them. The peers call this too."""
        return


def name_ranks(ranks: Iterable[int]) -> str:
    """Return a text such as "rank 3" or "ranks 1, 2", for an error."""
    names = [str(rank) for rank in sorted(set(ranks))]
    shown, omitted = names[:_MAX_NAMED_RANKS], names[_MAX_NAMED_RANKS:]
    more = f" and {len(omitted)} more" if omitted else ""
    return f"{'ranks' if len(names) > 1 else 'rank'} {', '.join(shown)}{more}"

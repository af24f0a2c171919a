"""What weight sync needs of a network: ``group`` has it from torch, and ``sockets`` from TCP.

A group leaves the ranks of one machine to ``shared``, which adds shared memory to sockets.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

Messages = Sequence[tuple[int, torch.Tensor]]
"""Peers, each with a flat uint8 tensor. Those of one peer arrive in order."""


class Transport(ABC):
    """Exchanges buffers among numbered ranks, always with a deadline."""

    rank: int
    size: int
    title = ""  # what errors call this rank, in place of its number
    device = torch.device("cpu")  # where buffers must be

    @abstractmethod
    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Start sends and receives together, and wait for all. Call it inside a guard."""

    @abstractmethod
    def guard(self) -> AbstractContextManager[None]:
        """Hang up if the block fails, so that the other ranks fail now with a ConnectionError."""

    @property
    def broken(self) -> bool:
        """Whether a failure has closed the process group beneath this transport for good."""
        return False

    def shares_memory_with(self, peer: int) -> bool:
        return False

    def listen(self) -> Any:
        """Return this rank's address in JSON, where ranks must connect before they exchange."""
        return None

    def connect(self, addresses: Mapping[int, Any]) -> None:
        """Connect to these peers, which call this too."""
        return


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in sorted(set(ranks))]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f"rank{'s' * (len(names) > 1)} {', '.join(names[:8])}{more}"

"""Gathers weights and averages gradients among the ranks that share a training state.

The ranks need not take the same path through the model. One rank may skip a vision tower or some
experts, or run fewer batches. So a rank does not start a collective by itself. It sends a request
to all ranks, and all ranks then serve every request of that round in the same order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from lockstep._distributed import Channel, exchange_group, find_ranks

END_OF_PASS = "the end of a pass"


class Requests(NamedTuple):
    """What a rank needs the other ranks for.

    Attributes:
        gradients: The names of the weights for which the rank has a gradient to average.
        layers: The names of the layers whose whole weights the rank wants.
        waits_at: The point that the rank has reached, if it waits for the other ranks there.
    """

    gradients: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()
    waits_at: str | None = None


class Ranks:
    """The ranks of a process group, or this process alone. They construct this object together."""

    def __init__(self, process_group: "dist.ProcessGroup | None") -> None:
        self._given = process_group
        self.size, self.rank, group = find_ranks(None, None, process_group, None)
        self._group = exchange_group(group) if group and self.size > 1 else None
        self.channel = Channel(self._group)

    def require_same_ranks(self) -> None:
        """Raise if the process group came after the state was divided among the ranks."""
        if find_ranks(None, None, self._given, None)[0] != self.size:
            raise RuntimeError(
                "torch.distributed was initialized after the model was offloaded, so each rank "
                "would train a model of its own\nhint: call init_process_group first"
            )

    def request(self, own: Requests, serve: Callable[[list[Requests]], None]) -> list[Any]:
        """Have all ranks serve this rank's requests, and serve theirs.

        With ``waits_at``, keep serving until every rank waits. A rank at the end of a pass may then
        go on, and a rank at any other point goes on when no rank is at the end of a pass.

        Returns:
            The point at which each rank waited in the last round.
        """
        while True:
            requests = self.channel.exchange([own] * self.size)
            serve(requests)
            points = [each.waits_at for each in requests]
            if own.waits_at is None or (own.waits_at == END_OF_PASS and all(points)):
                return points
            if all(points) and END_OF_PASS not in points:
                return points
            own = Requests(waits_at=own.waits_at)

    def gather(self, shards: list[Tensor]) -> list[Tensor]:
        """For each shard, return the shards of all ranks, one after the other."""
        if self._group is None:
            return shards
        wholes = [shard.new_empty(self.size * len(shard)) for shard in shards]
        self._run_together(dist.all_gather_into_tensor, wholes, shards)
        return wholes

    def average_shards(self, wholes: list[Tensor]) -> list[Tensor]:
        """For each flat tensor, return this rank's shard of the mean of all ranks' tensors."""
        if self._group is None:
            return wholes
        wholes = [pad(w, (0, -len(w) % self.size)) if len(w) % self.size else w for w in wholes]
        shards = [whole.new_empty(len(whole) // self.size) for whole in wholes]
        self._run_together(dist.reduce_scatter_tensor, shards, wholes)
        return [shard.div_(self.size) for shard in shards]

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace a tensor with the sum of all ranks' tensors."""
        if self._group is not None:
            dist.all_reduce(tensor, group=self._group)
        return tensor

    def copy_first_(self, tensor: Tensor) -> None:
        """Replace a tensor with the first rank's."""
        if self._group is not None:
            dist.broadcast(tensor, dist.get_global_rank(self._group, 0), self._group)

    def _run_together(self, collective: Any, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        """Start all collectives before waiting for any, so that their latencies overlap."""
        pairs = zip(outputs, inputs, strict=True)
        for work in [collective(*pair, group=self._group, async_op=True) for pair in pairs]:
            work.wait()


def require_one_point(points: list[Any]) -> None:
    """Raise unless all ranks wait at the same point."""
    for rank, point in enumerate(points):
        if point != points[0]:
            raise RuntimeError(
                f"rank 0 has called {points[0]}, but rank {rank} has called {point}\n"
                "hint: each rank holds a part of the state, so all ranks must make these calls"
            )

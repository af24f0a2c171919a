"""Lets ranks exchange values from a background thread, beside the collectives of training."""

import pickle
import secrets
from collections.abc import Sequence
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lockstep._distributed.collectives import gather
from lockstep._distributed.communicator import Communicator, Outcome
from lockstep._upstream.torch.distributed import PrefixStore, gloo_backend, store_of, timeout_of

T = TypeVar("T")

# A forked process would crash if its garbage collector destroyed a gloo connection. Holding every
# connection here keeps the collector away from it.
_connections: dict[str, Any] = {}


class Channel(Communicator):
    """A separate gloo connection among the ranks of a group. All ranks must make one together.

    The channel uses only sends and receives, because ``lockstep run`` would report the time spent
    in a collective as time that training waited.
    """

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        if group and self.size > 1:
            name = f"lockstep/stream/{gather(secrets.token_hex(8), group)[0]}"
            store = PrefixStore(name, store_of(group))
            timeout = timeout_of(group)
            self._gloo = gloo_backend(store, self.rank, self.size, timeout)
            _connections[name] = self._gloo
            Finalize(self, _connections.pop, (name,))  # A forked process skips finalizers.
            # Wait until all ranks are connected. A rank that dropped the channel sooner, because
            # of an error, would make a slower rank fail to connect and hide that error.
            self.exchange([None] * self.size)

    def exchange(self, values: Sequence[T]) -> list[T]:
        """Send ``values[r]`` to each rank r, and return what each rank has sent to this rank."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        distinct = {id(values[peer]): values[peer] for peer in peers}
        encoded = {key: _as_tensor(value) for key, value in distinct.items()}
        outgoing = {peer: encoded[id(values[peer])] for peer in peers}

        sizes = {peer: torch.tensor([0]) for peer in peers}
        self._swap({peer: torch.tensor([len(data)]) for peer, data in outgoing.items()}, sizes)
        incoming = {peer: torch.empty(int(size), dtype=torch.uint8) for peer, size in sizes.items()}
        self._swap(outgoing, incoming)
        received = {peer: pickle.loads(data.numpy().data) for peer, data in incoming.items()}
        return [received.get(peer, values[peer]) for peer in range(self.size)]

    def _collect(self, report: Outcome) -> list[Outcome]:
        return self.exchange([report] * self.size)

    def _swap(self, sends: dict[int, torch.Tensor], receives: dict[int, torch.Tensor]) -> None:
        works = [self._gloo.recv([tensor], peer, 0) for peer, tensor in receives.items()]
        works += [self._gloo.send([tensor], peer, 0) for peer, tensor in sends.items()]
        for work in works:
            work.wait()


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value, protocol=5)), dtype=torch.uint8)

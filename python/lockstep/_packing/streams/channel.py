"""Lets ranks talk about a stream in the background, whatever collectives training is in."""

import pickle
import secrets
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from lockstep import _ranks

T = TypeVar("T")

# A forked process would crash if it destroyed one while collecting garbage, so they are held here.
_connections: dict[str, Any] = {}


class Channel:
    """A gloo connection of its own. It uses no collective, since the waits in one would count
    towards those that ``lockstep run`` reports."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        if group and self.size > 1:
            name = f"lockstep/stream/{_ranks.gather(secrets.token_hex(8), group)[0]}"
            store = PrefixStore(name, _ranks.store_of(group))
            timeout = _ranks.timeout_of(group)
            self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
            _connections[name] = self._gloo
            Finalize(self, _connections.pop, (name,))  # which a forked process passes over

    def exchange(self, values: Sequence[T]) -> list[T]:
        """Send each rank its value, and return what each has sent."""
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

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result. If any rank fails, all raise."""
        result: Any = None
        try:
            result = work()
        except Exception as error:
            self.exchange([(None, (isinstance(error, ValueError), str(error)))] * self.size)
            raise
        reports: list[tuple[T, Any]] = self.exchange([(result, None)] * self.size)
        for rank, (_, failure) in enumerate(reports):
            if failure:
                raise (ValueError if failure[0] else RuntimeError)(f"on rank {rank}, {failure[1]}")
        return [result for result, _ in reports]

    def together(self, work: Callable[[], T]) -> T:
        """Return this rank's result. If any rank fails, all raise."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def _swap(self, sends: dict[int, torch.Tensor], receives: dict[int, torch.Tensor]) -> None:
        works = [self._gloo.recv([tensor], peer, 0) for peer, tensor in receives.items()]
        works += [self._gloo.send([tensor], peer, 0) for peer, tensor in sends.items()]
        for work in works:
            work.wait()


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value, protocol=5)), dtype=torch.uint8)

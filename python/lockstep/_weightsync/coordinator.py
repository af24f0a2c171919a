"""Lets the ranks of a transport run each stage of a sync together, and fail together."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lockstep._distributed.communicator import Communicator, Outcome
from lockstep._weightsync.transport import Transport


class Coordinator(Communicator):
    """A communicator in which the first rank collects all reports and answers each rank.

    Values travel as JSON, because unpickling what a peer sent over TCP could run its code. So a
    tuple arrives as a list, on the first rank too.
    """

    # A sync lets Ctrl-C in only where the other ranks can be told. See ``interrupts``.
    shared_errors = BaseException

    def __init__(self, transport: Transport) -> None:
        self.rank, self.size, self._transport = transport.rank, transport.size, transport

    @property
    def name(self) -> str:
        return self._transport.name or super().name

    def from_first(self, work: Callable[[], Any]) -> Any:
        """Run a function on the first rank only, and return its result on every rank."""
        return self.coordinate(lambda: None, lambda _: [work()] * self.size)

    def to_first(self, value: Any) -> list[Any] | None:
        """Return the values of all ranks on the first rank, and None on the other ranks."""
        values: list[Any] | None = self.coordinate(
            lambda: value, lambda values: [values] + [None] * (self.size - 1)
        )
        return values

    def _collect(self, report: Outcome) -> list[Outcome] | None:
        with self._transport.guard():
            if self.rank > 0:
                send_json(self._transport, {0: report})
                return None
            return [_as_received(report), *receive_json(self._transport, range(1, self.size))]

    def _distribute(self, replies: list[Outcome] | None) -> Outcome:
        with self._transport.guard():
            if replies is None:
                reply: Outcome = receive_json(self._transport, [0])[0]
                return reply
            send_json(self._transport, dict(enumerate(replies[1:], 1)))
            return _as_received(replies[0])


def _as_received(message: Outcome) -> Outcome:
    received: Outcome = json.loads(json.dumps(message))
    return received


def send_json(transport: Transport, messages: Mapping[int, Mapping[str, Any]]) -> None:
    """Send each peer the size of its message, and then the text.

    Most messages are empty. An empty message is sent as a size of 0 with no text.
    """
    texts = {peer: json.dumps(message).encode() for peer, message in messages.items() if message}
    sizes = torch.tensor([[len(texts.get(peer, b""))] for peer in messages], dtype=torch.int64)
    rows = [size.to(transport.device).view(torch.uint8) for size in sizes]
    transport.exchange(list(zip(messages, rows, strict=True)), [])
    bodies = [
        (peer, torch.frombuffer(bytearray(text), dtype=torch.uint8).to(transport.device))
        for peer, text in texts.items()
    ]
    transport.exchange(bodies, [])


def receive_json(transport: Transport, peers: Sequence[int]) -> list[Any]:
    """Return the message that each peer has sent with ``send_json``."""
    sizes = torch.zeros(len(peers), 1, dtype=torch.int64, device=transport.device)
    transport.exchange([], list(zip(peers, sizes.view(torch.uint8), strict=True)))
    bodies = {
        peer: torch.empty(size, dtype=torch.uint8, device=transport.device)
        for peer, (size,) in zip(peers, sizes.tolist(), strict=True)
        if size
    }
    transport.exchange([], list(bodies.items()))
    return [json.loads(bodies[p].cpu().numpy().tobytes()) if p in bodies else {} for p in peers]

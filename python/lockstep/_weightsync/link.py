"""Lets the ranks of a transport decide things together. They speak JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lockstep._distributed.communicator import Communicator, Message
from lockstep._weightsync.transport import Transport


class _Coordinator(Communicator):
    shared_errors = BaseException

    def __init__(self, transport: Transport) -> None:
        self.rank, self.size, self._transport = transport.rank, transport.size, transport

    @property
    def name(self) -> str:
        return self._transport.title or super().name

    def _collect(self, report: Message) -> list[Message] | None:
        with self._transport.guard():
            if self.rank > 0:
                _send(self._transport, {0: report})
                return None
            return [json.loads(json.dumps(report)), *_receive(self._transport, range(1, self.size))]

    def _distribute(self, replies: list[Message] | None) -> Message:
        with self._transport.guard():
            if replies is None:
                return _receive(self._transport, [0])[0]
            _send(self._transport, dict(enumerate(replies[1:], 1)))
            own: Message = json.loads(json.dumps(replies[0]))
            return own


def decide(
    transport: Transport,
    report: Callable[[], Any],
    judge: Callable[[list[Any]], Sequence[Any]] = lambda reports: [None] * len(reports),
) -> Any:
    """Have the first rank judge all ranks' reports, and return its answer to this one.

    If either function raises anywhere, every rank raises, and the transport stays usable.
    """
    return _Coordinator(transport).coordinate(report, judge)


def announce(transport: Transport, first: Callable[[], Any]) -> Any:
    """Return on every rank what a function returns on the first."""
    return decide(transport, lambda: None, lambda _: [first()] * transport.size)


def gather(transport: Transport, value: Any) -> list[Any] | None:
    """Return every rank's value on the first."""
    answer: list[Any] | None = decide(
        transport, lambda: value, lambda values: [values] + [None] * (transport.size - 1)
    )
    return answer


def _send(transport: Transport, messages: Mapping[int, Message]) -> None:
    """Send sizes, then texts. An empty message, which is the usual one, is just a size of 0."""
    texts = {peer: json.dumps(message).encode() for peer, message in messages.items() if message}
    sizes = torch.tensor([[len(texts.get(peer, b""))] for peer in messages], dtype=torch.int64)
    rows = [size.to(transport.device).view(torch.uint8) for size in sizes]
    transport.exchange(list(zip(messages, rows, strict=True)), [])
    bodies = (torch.frombuffer(bytearray(text), dtype=torch.uint8) for text in texts.values())
    transport.exchange(
        [(p, b.to(transport.device)) for p, b in zip(texts, bodies, strict=True)], []
    )


def _receive(transport: Transport, peers: Sequence[int]) -> list[Message]:
    sizes = torch.zeros(len(peers), 1, dtype=torch.int64, device=transport.device)
    transport.exchange([], list(zip(peers, sizes.view(torch.uint8), strict=True)))
    bodies = {
        peer: torch.empty(size, dtype=torch.uint8, device=transport.device)
        for peer, (size,) in zip(peers, sizes.tolist(), strict=True)
        if size
    }
    transport.exchange([], list(bodies.items()))
    return [json.loads(bodies[p].cpu().numpy().tobytes()) if p in bodies else {} for p in peers]

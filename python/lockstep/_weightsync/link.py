"""Lets the ranks of a transport decide things together. They speak JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lockstep._weightsync.transport import Transport

_KINDS = {kind.__name__: kind for kind in (ValueError, ConnectionError, RuntimeError)}
"""The exceptions that keep their type on other ranks. The rest become the last."""


def decide(
    transport: Transport,
    report: Callable[[], Any],
    judge: Callable[[list[Any]], Sequence[Any]] = lambda reports: [None] * len(reports),
) -> Any:
    """Have the first rank judge all ranks' reports, and return its answer to this one.

    If either function raises anywhere, every rank raises, and the transport stays usable.
    """
    cause: BaseException | None = None
    try:
        mine = _success(report())
    except BaseException as error:
        cause, mine = error, _failure(error, f"on {transport.title or f'rank {transport.rank}'}: ")

    with transport.guard():
        if transport.rank > 0:
            _send(transport, {0: mine})
            (answer,) = _receive(transport, [0])
        else:
            reports = [json.loads(json.dumps(mine)), *_receive(transport, range(1, transport.size))]
            answers = [each for each in reports if "error" in each][:1] * transport.size
            try:
                answers = answers or [*map(_success, judge([r.get("value") for r in reports]))]
            except BaseException as error:
                cause, answers = error, [_failure(error)] * transport.size
            _send(transport, dict(enumerate(answers[1:], 1)))
            answer = json.loads(json.dumps(answers[0]))
    if cause is not None:
        try:
            raise cause
        finally:
            del cause  # A cycle through this frame would keep a deleted WeightSync alive.
    if "error" in answer:
        raise _KINDS[answer["error"]](answer["message"])
    return answer.get("value")


def announce(transport: Transport, first: Callable[[], Any]) -> Any:
    """Return on every rank what a function returns on the first."""
    return decide(transport, lambda: None, lambda _: [first()] * transport.size)


def gather(transport: Transport, value: Any) -> list[Any] | None:
    """Return every rank's value on the first."""
    answer: list[Any] | None = decide(
        transport, lambda: value, lambda values: [values] + [None] * (transport.size - 1)
    )
    return answer


def _success(value: Any) -> dict[str, Any]:
    return {} if value is None else {"value": value}


def _failure(error: BaseException, where: str = "") -> dict[str, Any]:
    if isinstance(error, KeyboardInterrupt):
        return {
            "error": "RuntimeError",
            "message": f"{where or 'on rank 0: '}Ctrl-C ended the sync",
        }
    for name, kind in _KINDS.items():
        if isinstance(error, kind):
            return {"error": name, "message": f"{where}{error}"}
    return {"error": "RuntimeError", "message": f"{where}{type(error).__name__}: {error}"}


def _send(transport: Transport, messages: Mapping[int, dict[str, Any]]) -> None:
    """Send sizes, then texts. An empty message, which is the usual one, is just a size of 0."""
    texts = {peer: json.dumps(message).encode() for peer, message in messages.items() if message}
    sizes = torch.tensor([[len(texts.get(peer, b""))] for peer in messages], dtype=torch.int64)
    rows = [size.to(transport.device).view(torch.uint8) for size in sizes]
    transport.exchange(list(zip(messages, rows, strict=True)), [])
    bodies = (torch.frombuffer(bytearray(text), dtype=torch.uint8) for text in texts.values())
    transport.exchange(
        [(p, b.to(transport.device)) for p, b in zip(texts, bodies, strict=True)], []
    )


def _receive(transport: Transport, peers: Sequence[int]) -> list[dict[str, Any]]:
    sizes = torch.zeros(len(peers), 1, dtype=torch.int64, device=transport.device)
    transport.exchange([], list(zip(peers, sizes.view(torch.uint8), strict=True)))
    bodies = {
        peer: torch.empty(size, dtype=torch.uint8, device=transport.device)
        for peer, (size,) in zip(peers, sizes.tolist(), strict=True)
        if size
    }
    transport.exchange([], list(bodies.items()))
    return [json.loads(bodies[p].cpu().numpy().tobytes()) if p in bodies else {} for p in peers]

"""Carries out one rank's program."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from lockstep._weightsync import deltas
from lockstep._weightsync.messages import Message, divide
from lockstep._weightsync.pieces import Pieces
from lockstep._weightsync.program import Program, Step, Transfer, Wave
from lockstep._weightsync.transport import Messages, Transport

Key = tuple[int, int]
"""A bucket, and the number of a message in it."""

_TIMED_BYTES = 1 << 20
"""A smaller transfer says more of the latency than of the network's speed."""

_MAX_REJECTIONS = 2
"""A receiver that rejects a message's delta this often on end is one that repacks the weight."""


class Executor:
    """Sends every message whole.

    It owns the staging memory: one buffer for the bucket going, and one for the bucket coming.

    Attributes:
        sent: The bytes that this rank has sent, in all runs.
    """

    def __init__(self, program: Program, transport: Transport) -> None:
        self._program, self._transport = program, transport
        steps = [step for wave in program.waves for step in wave.steps]
        self._going = self._staging([step.send.bucket for step in steps if step.send])
        self._coming = self._staging([step.receive.bucket for step in steps if step.receive])
        self.sent = 0

    def _staging(self, buckets: Sequence[int]) -> dict[int, dict[Key, Message]]:
        parts = self._program.buckets
        size = max((sum(part.nbytes for part in parts[bucket]) for bucket in buckets), default=0)
        memory = torch.empty(size, dtype=torch.uint8, device=self._transport.device)
        return {b: {(b, i): m for i, m in enumerate(divide(parts[b], memory))} for b in buckets}

    def run(self, wave: Wave, source: Pieces, target: Pieces) -> None:
        for bucket in wave.copies:
            for name, _, box in self._program.buckets[bucket]:
                values = source.views(name, box)[0]
                for view in target.views(name, box):
                    view.copy_(values)
        self._transfer(wave, source, target)

    def _transfer(self, wave: Wave, source: Pieces, target: Pieces) -> None:
        for step in wave.steps:
            going, coming = self._messages(step)
            self._move(step, going.values(), coming.values(), source, target)

    def _messages(self, step: Step) -> tuple[dict[Key, Message], dict[Key, Message]]:
        going = self._going[step.send.bucket] if step.send else {}
        return going, self._coming[step.receive.bucket] if step.receive else {}

    def _move(
        self,
        step: Step,
        going: Iterable[Message],
        coming: Collection[Message],
        source: Pieces,
        target: Pieces,
    ) -> None:
        origin = target if step.send and step.send.relay else source
        places = [message.place_in(target) for message in coming]
        self._exchange(step, [message.pack(origin) for message in going], places)
        for message, place in zip(coming, places, strict=True):
            message.unpack(place, target)

    def _exchange(
        self, step: Step, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]
    ) -> None:
        self._transport.exchange(_addressed(step.send, sends), _addressed(step.receive, receives))
        self.sent += sum(map(len, sends))


class DeltaExecutor(Executor):
    """Takes the steps twice: first with deltas where they pay, and then to send whole what a
    receiver could not patch. By then a relay has been mended itself, so it can mend the next."""

    def __init__(self, program: Program, transport: Transport, always: bool) -> None:
        super().__init__(program, transport)
        self._always, self._encoder = always, deltas.Encoder(always)
        self._rejections: Counter[Key] = Counter()
        self._to_relay: dict[Key, torch.Tensor] = {}
        self._offered: set[Key] = set()
        self._patched: dict[Key, bool] = {}

    def _transfer(self, wave: Wave, source: Pieces, target: Pieces) -> None:
        if wave is not self._program.waves[0]:  # it lands in new memory, with nothing to patch
            super()._transfer(wave, source, target)
            return
        self._offered, self._patched = set(), {}
        for step in wave.steps:
            self._offer(step, source, target)
        for step in wave.steps:
            self._mend(step, source, target)

    def _offer(self, step: Step, source: Pieces, target: Pieces) -> None:
        """Send each message's size and then its bytes. Fewer than it has are a delta."""
        going, coming = self._messages(step)
        # Copying through shared memory is faster than comparing, and says nothing of the network.
        shared = step.send is not None and self._transport.shares_memory_with(step.send.peer)
        if step.send and step.send.relay:
            held = self._to_relay
            sends = [held.pop(key) if key in held else m.pack(target) for key, m in going.items()]
        elif shared and not self._always:
            sends = [message.pack(source) for message in going.values()]
        else:
            sends = [self._encode(key, message.pack(source)) for key, message in going.items()]
        offered = [
            key for key, data in zip(going, sends, strict=True) if _is_delta(going[key], data)
        ]
        self._offered.update(offered)

        sizes = self._tell(step, [len(data) for data in sends], len(coming))
        places = [
            torch.empty(size, dtype=torch.uint8) if size < len(m.buffer) else m.place_in(target)
            for m, size in zip(coming.values(), sizes, strict=True)
        ]
        start = time.perf_counter()
        self._exchange(step, sends, places)
        if (nbytes := sum(map(len, sends))) >= _TIMED_BYTES and not (offered or shared):
            self._encoder.observe(time.perf_counter() - start, nbytes)

        for (key, message), data in zip(coming.items(), places, strict=True):
            if _is_delta(message, data):
                if key[0] in self._going:
                    self._to_relay[key] = data
                delta, data = data, message.pack(target)
                self._patched[key] = deltas.patch(data.numpy(), delta.numpy())
            message.unpack(data, target)

    def _encode(self, key: Key, data: torch.Tensor) -> torch.Tensor:
        if self._rejections[key] >= _MAX_REJECTIONS:
            self._encoder.forget(key)
            return data
        delta = self._encoder.encode(key, data.numpy())
        return data if delta is None else torch.from_numpy(delta)

    def _mend(self, step: Step, source: Pieces, target: Pieces) -> None:
        going, coming = self._messages(step)
        offered = [key for key in going if key in self._offered]
        verdicts = {key: self._patched[key] for key in coming if key in self._patched}
        taken = self._tell(Step(step.receive, step.send), [*verdicts.values()], len(offered))
        for key, patched in zip(offered, taken, strict=True):
            self._rejections[key] = 0 if patched else self._rejections[key] + 1
        again = [going[key] for key in offered if self._rejections[key]]
        self._move(step, again, _rejected(coming, verdicts), source, target)

    def _tell(self, step: Step, numbers: Sequence[int], expected: int) -> list[int]:
        """Send numbers to one peer of a step, and return those of the other."""
        own, theirs = torch.tensor(numbers, dtype=torch.int64), torch.zeros(expected).long()
        sends, receives = ([t.view(torch.uint8)] if len(t) else [] for t in (own, theirs))
        self._exchange(step, sends, receives)
        return theirs.tolist()


def _is_delta(message: Message, data: torch.Tensor) -> bool:
    return len(data) < len(message.buffer)


def _rejected(coming: Mapping[Key, Message], verdicts: Mapping[Key, bool]) -> list[Message]:
    return [coming[key] for key, patched in verdicts.items() if not patched]


def _addressed(transfer: Transfer | None, buffers: Sequence[torch.Tensor]) -> Messages:
    return [(transfer.peer, buffer) for buffer in buffers] if transfer else []

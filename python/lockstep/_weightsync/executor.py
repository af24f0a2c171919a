"""Carries out one rank's program."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import torch

from lockstep._weightsync import deltas
from lockstep._weightsync.messages import Message, divide
from lockstep._weightsync.program import Program, Step, Transfer, Wave
from lockstep._weightsync.transport import Buffers, Transport
from lockstep._weightsync.views import LocalWeights

MessageKey = tuple[int, int]
"""The number of a bucket, and the number of a message in that bucket."""

Messages = dict[MessageKey, Message]

_MIN_TIMED_BYTES = 1 << 20
"""The time of a smaller transfer reflects the network's latency more than its bandwidth."""

_MAX_REJECTIONS = 2
"""After this many rejected deltas in a row, a message is always sent whole. Its receiver is taken
to be one that repacks the weight after each sync."""


class Executor:
    """Sends every message whole.

    It owns the staging memory: one buffer for the outgoing bucket and one for the incoming bucket.

    Attributes:
        bytes_sent: How many bytes this rank has sent, in all runs together.
    """

    def __init__(self, program: Program, transport: Transport) -> None:
        self._program, self._transport = program, transport
        steps = [step for wave in program.waves for step in wave.steps]
        self._outgoing = self._stage([step.send.bucket for step in steps if step.send])
        self._incoming = self._stage([step.receive.bucket for step in steps if step.receive])
        self.bytes_sent = 0

    def _stage(self, buckets: Sequence[int]) -> dict[int, Messages]:
        """Divide buckets into messages. All the buckets use the same buffer, one at a time."""
        parts = self._program.buckets
        size = max((sum(part.nbytes for part in parts[bucket]) for bucket in buckets), default=0)
        memory = torch.empty(size, dtype=torch.uint8, device=self._transport.device)
        return {b: {(b, i): m for i, m in enumerate(divide(parts[b], memory))} for b in buckets}

    def run(self, wave: Wave, source: LocalWeights, target: LocalWeights) -> None:
        """Copy what this rank both sends and receives, and then make the wave's transfers."""
        for bucket in wave.copies:
            for name, _, box in self._program.buckets[bucket]:
                values = source.tensors(name, box)[0]
                for tensor in target.tensors(name, box):
                    tensor.copy_(values)
        self._transfer(wave, source, target)

    def _transfer(self, wave: Wave, source: LocalWeights, target: LocalWeights) -> None:
        for step in wave.steps:
            outgoing, incoming = self._messages(step)
            self._exchange_whole(step, outgoing.values(), incoming.values(), source, target)

    def _messages(self, step: Step) -> tuple[Messages, Messages]:
        outgoing = self._outgoing[step.send.bucket] if step.send else {}
        return outgoing, self._incoming[step.receive.bucket] if step.receive else {}

    def _exchange_whole(
        self,
        step: Step,
        outgoing: Iterable[Message],
        incoming: Collection[Message],
        source: LocalWeights,
        target: LocalWeights,
    ) -> None:
        origin = target if step.send and step.send.relay else source
        buffers = [message.receive_buffer(target) for message in incoming]
        self._exchange(step, [message.pack(origin) for message in outgoing], buffers)
        for message, buffer in zip(incoming, buffers, strict=True):
            message.unpack(buffer, target)

    def _exchange(
        self, step: Step, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]
    ) -> None:
        self._transport.exchange(_with_peer(step.send, sends), _with_peer(step.receive, receives))
        self.bytes_sent += sum(map(len, sends))


class DeltaExecutor(Executor):
    """Sends a delta in place of a message where that is faster.

    It goes through the steps twice. The first pass sends deltas or whole messages. The second pass
    sends whole each message whose delta did not give the right result. The steps are in the same
    order, so a rank that relays a message has the right weights before it must send them on.
    """

    def __init__(self, program: Program, transport: Transport, always: bool) -> None:
        super().__init__(program, transport)
        self._always, self._encoder = always, deltas.Encoder(always)
        self._rejections: Counter[MessageKey] = Counter()
        self._deltas_to_relay: dict[MessageKey, torch.Tensor] = {}
        self._sent_as_delta: set[MessageKey] = set()
        self._patch_succeeded: dict[MessageKey, bool] = {}

    def _transfer(self, wave: Wave, source: LocalWeights, target: LocalWeights) -> None:
        if wave is not self._program.waves[0]:  # Later waves fill new memory: nothing to patch.
            super()._transfer(wave, source, target)
            return
        self._sent_as_delta, self._patch_succeeded = set(), {}
        for step in wave.steps:
            self._exchange_deltas(step, source, target)
        for step in wave.steps:
            self._resend_rejected(step, source, target)

    def _exchange_deltas(self, step: Step, source: LocalWeights, target: LocalWeights) -> None:
        """Send each message's size and then its bytes. A size below the message's means a delta."""
        outgoing, incoming = self._messages(step)
        # Shared memory is faster than a comparison, and its speed is not that of the network.
        is_local = step.send is not None and self._transport.shares_memory_with(step.send.peer)
        if step.send and step.send.relay:
            kept = self._deltas_to_relay
            sends = [kept.pop(k) if k in kept else m.pack(target) for k, m in outgoing.items()]
        elif is_local and not self._always:
            sends = [message.pack(source) for message in outgoing.values()]
        else:
            sends = [self._encode(key, message.pack(source)) for key, message in outgoing.items()]
        as_delta = [
            k for k, data in zip(outgoing, sends, strict=True) if _is_delta(outgoing[k], data)
        ]
        self._sent_as_delta.update(as_delta)

        sizes = self._exchange_numbers(step, [len(data) for data in sends], len(incoming))
        buffers = [
            torch.empty(size, dtype=torch.uint8)
            if size < len(message.buffer)
            else message.receive_buffer(target)
            for message, size in zip(incoming.values(), sizes, strict=True)
        ]
        start = time.perf_counter()
        self._exchange(step, sends, buffers)
        if (nbytes := sum(map(len, sends))) >= _MIN_TIMED_BYTES and not (as_delta or is_local):
            self._encoder.observe(time.perf_counter() - start, nbytes)

        for (key, message), data in zip(incoming.items(), buffers, strict=True):
            if _is_delta(message, data):
                if key[0] in self._outgoing:
                    self._deltas_to_relay[key] = data
                delta, data = data, message.pack(target)
                self._patch_succeeded[key] = deltas.patch(data.numpy(), delta.numpy())
            message.unpack(data, target)

    def _encode(self, key: MessageKey, data: torch.Tensor) -> torch.Tensor:
        if self._rejections[key] >= _MAX_REJECTIONS:
            self._encoder.forget(key)
            return data
        delta = self._encoder.encode(key, data.numpy())
        return data if delta is None else torch.from_numpy(delta)

    def _resend_rejected(self, step: Step, source: LocalWeights, target: LocalWeights) -> None:
        """Tell the sender which of its deltas worked, and exchange the other messages whole."""
        outgoing, incoming = self._messages(step)
        sent = [key for key in outgoing if key in self._sent_as_delta]
        patched = {k: self._patch_succeeded[k] for k in incoming if k in self._patch_succeeded}
        backwards = Step(send=step.receive, receive=step.send)
        accepted = self._exchange_numbers(backwards, [*patched.values()], len(sent))
        for key, was_accepted in zip(sent, accepted, strict=True):
            self._rejections[key] = 0 if was_accepted else self._rejections[key] + 1
        to_send = [outgoing[key] for key in sent if self._rejections[key]]
        to_receive = [incoming[key] for key, succeeded in patched.items() if not succeeded]
        self._exchange_whole(step, to_send, to_receive, source, target)

    def _exchange_numbers(self, step: Step, numbers: Sequence[int], expected: int) -> list[int]:
        """Send numbers to the step's receiver, and return ``expected`` numbers from its sender."""
        own, theirs = torch.tensor(numbers, dtype=torch.int64), torch.zeros(expected).long()
        sends, receives = ([t.view(torch.uint8)] if len(t) else [] for t in (own, theirs))
        self._exchange(step, sends, receives)
        return theirs.tolist()


def _is_delta(message: Message, data: torch.Tensor) -> bool:
    return len(data) < len(message.buffer)


def _with_peer(transfer: Transfer | None, buffers: Sequence[torch.Tensor]) -> Buffers:
    return [(transfer.peer, buffer) for buffer in buffers] if transfer else []

"""Carries out one rank's program."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from lockstep._weightsync.link import Link
from lockstep._weightsync.pieces import Pieces
from lockstep._weightsync.program import Part, Program, Step

OWN_MESSAGE_BYTES = 1 << 20
"""A part this large travels alone, since saving a copy gains more than a message costs."""


class Message(NamedTuple):
    """Parts of a bucket that are sent in one call, with their places in staging memory."""

    buffer: torch.Tensor
    slots: list[tuple[Part, torch.Tensor]]


class Executor:
    """Owns the staging memory: one buffer for the bucket going, and one for the bucket coming."""

    def __init__(self, program: Program, link: Link) -> None:
        self._program, self._link = program, link
        steps = program.steps.values()
        self._going = self._staging([step.send.bucket for step in steps if step.send])
        self._coming = self._staging([step.receive.bucket for step in steps if step.receive])

    def _staging(self, buckets: Sequence[int]) -> dict[int, list[Message]]:
        parts = self._program.buckets
        size = max((sum(part.nbytes for part in parts[bucket]) for bucket in buckets), default=0)
        memory = torch.empty(size, dtype=torch.uint8, device=self._link.device)
        return {bucket: list(_messages(parts[bucket], memory)) for bucket in buckets}

    def run(self, source: Pieces, target: Pieces) -> None:
        for bucket in self._program.copies:
            for name, _, box in self._program.buckets[bucket]:
                for view in target.views(name, box):
                    view.copy_(source.views(name, box)[0])
        for step in self._program.steps.values():
            self._step(step, source, target)

    def _step(self, step: Step, source: Pieces, target: Pieces) -> None:
        sends, receives, staged = [], [], []
        if step.send:
            pieces = target if step.send.relay else source
            for message in self._going[step.send.bucket]:
                buffer = self._in_place(message, pieces)
                if buffer is None:
                    buffer = message.buffer
                    for part, slot in message.slots:
                        slot.copy_(pieces.views(part.name, part.box)[0])  # which also casts
                sends.append((step.send.peer, buffer))
        if step.receive:
            for message in self._coming[step.receive.bucket]:
                buffer = self._in_place(message, target)
                if buffer is None:
                    buffer = message.buffer
                    staged += message.slots
                receives.append((step.receive.peer, buffer))

        self._link.exchange(sends, receives)
        for part, slot in staged:
            for view in target.views(part.name, part.box):
                view.copy_(slot)

    def _in_place(self, message: Message, pieces: Pieces) -> torch.Tensor | None:
        """Return a weight's own memory, if it is laid out exactly as the message is."""
        if len(message.slots) > 1:
            return None
        ((part, slot),) = message.slots
        view, *others = pieces.views(part.name, part.box)
        alike = (view.dtype, view.device) == (slot.dtype, slot.device)
        return as_bytes(view) if alike and view.is_contiguous() and not others else None


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as uint8, which every backend can send, unlike fp8 or int16."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _messages(parts: Sequence[Part], memory: torch.Tensor) -> Iterator[Message]:
    """Divide a bucket into messages. Both ends do this alike, from the plan alone."""
    first, end, slots = 0, 0, []
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        start, end = end, end + part.nbytes
        slots.append((part, memory[start:end].view(part.dtype).view(part.box.size)))
        if following is None or max(part.nbytes, following.nbytes) >= OWN_MESSAGE_BYTES:
            yield Message(memory[first:end], slots)
            first, slots = end, []

"""Turns the parts of a bucket into bytes to send, and back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from lockstep._weightsync.pieces import Pieces
from lockstep._weightsync.program import Part

OWN_MESSAGE_BYTES = 1 << 20
"""A part this large travels alone, since saving a copy gains more than a message costs. Smaller
ones fill a message up to this size, so that it is still in the cache when it is compared."""


class Message(NamedTuple):
    """Parts of a bucket that are sent in one call, with their places in staging memory."""

    buffer: torch.Tensor
    slots: list[tuple[Part, torch.Tensor]]

    def place_in(self, pieces: Pieces) -> torch.Tensor:
        """Return where to receive the message, which ``unpack`` is then given."""
        if len(self.slots) > 1:
            return self.buffer
        ((part, _),) = self.slots
        view, *others = pieces.views(part.name, part.box)
        return as_bytes(view) if self._fits(view) and not others else self.buffer

    def pack(self, pieces: Pieces) -> torch.Tensor:
        """Return the message's bytes, which are a weight's own if they are laid out alike."""
        for part, slot in self.slots:
            view, *others = pieces.views(part.name, part.box)
            if self._fits(view) and not others:
                return as_bytes(view)
            # A copy from a GPU that also casts would cast on one thread of the host.
            slot.copy_(view if view.device == slot.device else view.to(slot.dtype))
        return self.buffer

    def unpack(self, data: torch.Tensor, pieces: Pieces) -> None:
        if data is self.buffer:
            for part, slot in self.slots:
                for view in pieces.views(part.name, part.box):
                    view.copy_(slot)

    def _fits(self, view: torch.Tensor) -> bool:
        alike = (view.dtype, view.device) == (self.slots[0][0].dtype, self.buffer.device)
        return len(self.slots) == 1 and alike and view.is_contiguous()


def divide(parts: Sequence[Part], memory: torch.Tensor) -> Iterator[Message]:
    """Divide a bucket into messages. Both ends do this alike, from the plan alone."""
    first, end, slots = 0, 0, []
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        start, end = end, end + part.nbytes
        slots.append((part, memory[start:end].view(part.dtype).view(part.box.size)))
        if following is None or max(end - first, following.nbytes) >= OWN_MESSAGE_BYTES:
            yield Message(memory[first:end], slots)
            first, slots = end, []


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as uint8, which every backend can send, unlike fp8 or int16."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)

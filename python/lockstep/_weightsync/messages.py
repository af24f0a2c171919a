"""Packs the parts of a bucket into messages, and unpacks them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from lockstep._weightsync.program import Part
from lockstep._weightsync.views import LocalWeights

OWN_MESSAGE_BYTES = 1 << 20
"""A part of this size or more is a message of its own, which can be sent without a copy. Smaller
parts share a message of about this size, which stays in the cache while its delta is computed."""


class Message(NamedTuple):
    """Some parts of a bucket that are sent in one call.

    Attributes:
        buffer: The message's range of the staging memory.
        slots: Each part, with a view of its place in the buffer.
    """

    buffer: torch.Tensor
    slots: list[tuple[Part, torch.Tensor]]

    def receive_buffer(self, weights: LocalWeights) -> torch.Tensor:
        """Return the memory to receive into, which is the weight's own where that is possible."""
        if len(self.slots) > 1:
            return self.buffer
        ((part, _),) = self.slots
        view, *others = weights.tensors(part.name, part.box)
        return as_bytes(view) if self._can_use_directly(view) and not others else self.buffer

    def pack(self, weights: LocalWeights) -> torch.Tensor:
        """Return the message's bytes, which are the weight's own memory where that is possible."""
        for part, slot in self.slots:
            view, *others = weights.tensors(part.name, part.box)
            if self._can_use_directly(view) and not others:
                return as_bytes(view)
            # Cast on the GPU first. A copy to the host that also casts uses one host thread.
            slot.copy_(view if view.device == slot.device else view.to(slot.dtype))
        return self.buffer

    def unpack(self, data: torch.Tensor, weights: LocalWeights) -> None:
        """Copy received bytes into the weights, unless they were received there directly."""
        if data is self.buffer:
            for part, slot in self.slots:
                for view in weights.tensors(part.name, part.box):
                    view.copy_(slot)

    def _can_use_directly(self, view: torch.Tensor) -> bool:
        matches = (view.dtype, view.device) == (self.slots[0][0].dtype, self.buffer.device)
        return len(self.slots) == 1 and matches and view.is_contiguous()


def divide(parts: Sequence[Part], memory: torch.Tensor) -> Iterator[Message]:
    """Divide a bucket into messages. The sender and the receiver get the same division."""
    first, end, slots = 0, 0, []
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        start, end = end, end + part.nbytes
        slots.append((part, memory[start:end].view(part.dtype).view(part.box.size)))
        if following is None or max(end - first, following.nbytes) >= OWN_MESSAGE_BYTES:
            yield Message(memory[first:end], slots)
            first, slots = end, []


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as uint8, because backends cannot send fp8 or int16."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)

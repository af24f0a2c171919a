"""Remembers how a program has used a head's logits, so that work is not wasted call after call.

What is remembered changes the time and the memory that a call takes, and never its results.
"""

from collections import Counter
from weakref import WeakKeyDictionary

from torch import nn

# Work is given up once it has been wasted this many times in a row.
_PATIENCE = 4
# Of the losses of one call, only this many are differentiated in the forward pass, since each holds
# a gradient of the head's weight. A loop over a batch's samples may compute many more.
_MOST_PREPARED = 2


class Usage:
    """What became of the logits of a head's recent calls.

    A call's logits may be scored more than once, for example by the model's own loss and then by
    the user's. The *number* of a loss says how many were computed from the same logits before it.
    """

    def __init__(self) -> None:
        self._whole_gradients = 0
        self._unused_losses = Counter[int]()

    @classmethod
    def of(cls, head: nn.Module) -> "Usage":
        return _by_head.setdefault(head, cls())

    @property
    def needs_whole_logits(self) -> bool:
        """Whether the loss keeps reading all the logits, so that tiles would only add work."""
        return self._whole_gradients >= _PATIENCE

    def note_head_gradient(self, is_whole: bool) -> None:
        """Note whether a backward pass came from whole logits, or from tiles alone."""
        self._whole_gradients = self._whole_gradients + 1 if is_whole else 0

    def note_loss(self, number: int) -> bool:
        """Note that a loss is being computed, and report whether to prepare its gradient."""
        self._unused_losses[number] += 1
        return number < _MOST_PREPARED and self._unused_losses[number] <= _PATIENCE

    def note_loss_gradient(self, number: int) -> None:
        """Note that a backward pass has come through a loss."""
        self._unused_losses[number] = 0


_by_head: "WeakKeyDictionary[nn.Module, Usage]" = WeakKeyDictionary()

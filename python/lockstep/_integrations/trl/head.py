"""Runs TRL's fused head on a batch of any layout.

The fused head computes a loss or scores without holding the logits of a whole batch. It expects
one hidden state for each label, in the same order. That does not hold where samples share tokens
or are cut across ranks, so the hidden states are put in that order first.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lockstep import Targets
from lockstep._model.loss import IGNORE_INDEX
from lockstep._upstream import peft


@contextlib.contextmanager
def head_on_targets(model: Any, targets: Targets, width: int) -> Iterator[Tensor]:
    """Give the head only the hidden state that predicts each target.

    One more hidden state follows, with an ignored label, because the head fails on an empty input.

    Args:
        model: The unwrapped model, which may be a PEFT model.
        targets: The targets of the batch that the model is about to be called with.
        width: The width of that batch's ``input_ids``.

    Yields:
        The ``shift_labels`` to call the model with.
    """
    indices = nn.functional.pad(targets.places, (0, 1))
    calling_thread = threading.get_ident()

    def select_states(module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() != calling_thread:  # lockstep.score runs a batch in each thread.
            return
        # Prompt tuning puts virtual tokens before the batch's own.
        states = output.last_hidden_state[:, -width:].flatten(0, 1)
        output.last_hidden_state = states.index_select(0, indices.to(states.device))[None]

    with peft.base_model(model).base_model.register_forward_hook(select_states):
        yield nn.functional.pad(targets.labels, (0, 1), value=IGNORE_INDEX)[None]

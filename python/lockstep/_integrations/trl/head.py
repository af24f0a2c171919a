"""Runs TRL's fused head on a batch of any layout.

The fused head computes a loss or scores without holding the logits of a whole batch. It expects
one hidden state for each label, in the same order. That does not hold where samples share tokens
or are spread across ranks, so the hidden states are put in that order first.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from lockstep import Targets
from lockstep._model.call_state import CallState, install_once
from lockstep._model.compiling import not_compiled
from lockstep._model.loss import IGNORE_INDEX
from lockstep._model.skipping import only_at
from lockstep._upstream import peft


class _Selection(NamedTuple):
    """The hidden states that one call of a backbone is to return, by their flattened indices."""

    backbone: nn.Module
    indices: Tensor
    width: int


_selection = CallState[_Selection]()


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
    backbone = peft.base_model(model).base_model
    install_once(backbone, _after_backbone, before=False)
    selection = _Selection(backbone, nn.functional.pad(targets.places, (0, 1)), width)
    with _selection.holding(selection), only_at(model, targets.places):
        yield nn.functional.pad(targets.labels, (0, 1), value=IGNORE_INDEX)[None]


def _after_backbone(backbone: nn.Module, args: Any, output: Any) -> None:
    if _selection.in_use:
        _select_states(backbone, output)


@not_compiled
def _select_states(backbone: nn.Module, output: Any) -> None:
    selection = _selection.get()
    if selection is None or selection.backbone is not backbone:
        return
    # Prompt tuning puts virtual tokens before the batch's own.
    states = output.last_hidden_state[:, -selection.width :].flatten(0, 1)
    output.last_hidden_state = states.index_select(0, selection.indices.to(states.device))[None]

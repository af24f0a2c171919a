"""Runs TRL's fused head, which never holds a batch's logits, in any layout."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lockstep import Targets

IGNORE_INDEX = -100


@contextlib.contextmanager
def only_targets(model: Any, targets: Targets, width: int) -> Iterator[Tensor]:
    """Have the head see one token for each target, and yield the ``shift_labels`` for those.

    One more token, without a label, follows them, since the head cannot take none.
    """
    places = nn.functional.pad(targets.places, (0, 1))
    caller = threading.get_ident()

    def pick(module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() != caller:  # another batch, as under lockstep.score
            return
        states = output.last_hidden_state[:, -width:].flatten(0, 1)  # after any virtual tokens
        output.last_hidden_state = states.index_select(0, places.to(states.device))[None]

    core = model.get_base_model() if hasattr(model, "peft_config") else model
    with core.base_model.register_forward_hook(pick):
        yield nn.functional.pad(targets.labels, (0, 1), value=IGNORE_INDEX)[None]

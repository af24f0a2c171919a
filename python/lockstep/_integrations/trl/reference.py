"""Keeps TRL from loading a whole reference model into memory beside an offloaded model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lockstep import offload_pretrained
from lockstep._errors import InputError
from lockstep._offload.training.parameter import find_training_source
from lockstep._upstream.trl.references import loading_models_with

# The reference gets this part of the trained model's budget, in addition to that budget. Its state
# is a quarter of the trained model's under AdamW, so about as much of each stays in memory.
_SHARE_OF_BUDGET = 1 / 4


@contextlib.contextmanager
def offloading_reference(trainer: Any, model: Any) -> Iterator[None]:
    """Surround TRL's constructor. If the model is trained offloaded, so is its default reference.

    Raises:
        InputError: If ``sync_ref_model`` would have to change that reference.
    """
    source = None if isinstance(model, str) else find_training_source(model)
    if source is None:
        yield
        return

    def load(name: str, **options: Any) -> Any:
        if trainer.args.sync_ref_model:
            raise InputError(
                "sync_ref_model cannot change the reference of an offloaded model, which is read "
                "from the original checkpoint",
                "turn sync_ref_model off",
            )
        # With room for two weights, the next one is loaded while one is in use.
        largest_weight = max(weight.nbytes for weight in model.parameters())
        least = 2 * largest_weight + sum(buffer.nbytes for buffer in model.buffers())
        budget = max(int(_SHARE_OF_BUDGET * source.budget), least)
        options.pop("device_map", None)
        return offload_pretrained(name, budget=budget, device=source.device, **options)

    with loading_models_with(load):
        yield

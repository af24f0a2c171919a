"""Private names and patches of TRL's DPOTrainer, tested with 1.21."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from trl.trainer import dpo_trainer, utils

from lockstep._upstream import require
from lockstep._upstream.accelerate import leaving_unprepared
from lockstep._upstream.attributes import temporarily


@contextlib.contextmanager
def leaving_reference_in_place(reference: object) -> Iterator[None]:
    """Keep DPOTrainer's constructor from moving or sharding its reference model.

    TRL has no option for that. It calls one of three functions, according to the set-up.
    """

    def keep(model: Any, accelerator: Any) -> Any:
        return model

    with (
        leaving_unprepared(reference),
        temporarily(dpo_trainer, prepare_fsdp=keep, prepare_deepspeed=keep),
    ):
        yield


def reference_adapter(model: Any) -> AbstractContextManager[None]:
    """Make a PEFT model act as the reference, in the way that DPOTrainer does.

    The reference is TRL's frozen copy of the adapter if it made one, and otherwise the base model.
    """
    require(utils, "use_adapter")
    return utils.use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None)


def has_images(trainer: dpo_trainer.DPOTrainer) -> bool:
    """Return whether DPOTrainer found images in its dataset."""
    require(trainer, "_is_vision_dataset")
    return bool(trainer._is_vision_dataset)

"""Private names and patches of TRL's DPOTrainer and KTOTrainer, tested with 1.21."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trl.trainer import dpo_trainer, kto_trainer

from lockstep._upstream.accelerate import leaving_unprepared
from lockstep._upstream.attributes import temporarily


@contextlib.contextmanager
def leaving_reference_in_place(reference: object) -> Iterator[None]:
    """Keep a trainer's constructor from moving or sharding its reference model.

    TRL has no option for that. It calls one of three functions, according to the set-up.
    """

    def keep(model: Any, accelerator: Any) -> Any:
        return model

    with (
        leaving_unprepared(reference),
        temporarily(dpo_trainer, prepare_fsdp=keep, prepare_deepspeed=keep),
        temporarily(kto_trainer, prepare_fsdp=keep, prepare_deepspeed=keep),
    ):
        yield

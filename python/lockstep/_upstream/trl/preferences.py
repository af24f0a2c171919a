"""Private names and patches of TRL's DPOTrainer and KTOTrainer, tested with 1.21."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from trl.trainer import dpo_trainer, kto_trainer, utils

from lockstep._upstream import require
from lockstep._upstream.accelerate import leaving_unprepared
from lockstep._upstream.attributes import temporarily
from lockstep._upstream.trl.losses import loss_methods

DPO_LOSS_METHODS = loss_methods(dpo_trainer.DPOTrainer)
KTO_LOSS_METHODS = loss_methods(kto_trainer.KTOTrainer, "_compute_kl_logps")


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


@contextlib.contextmanager
def with_a_function_as_reference(trainer: Any, reference: Callable[..., Any]) -> Iterator[None]:
    """Have a trainer's loss call a function in place of its reference model.

    Before that call, the loss asks whether the model has adapters, and turns its checkpointing off
    and on again. Neither matters for a function. Together they take ten times as long as the rest
    of the loss, which runs several times for each micro-batch, so both are skipped.
    """
    module = dpo_trainer if isinstance(trainer, dpo_trainer.DPOTrainer) else kto_trainer
    skipped: dict[str, Any] = {
        "is_peft_model": lambda _: False,
        "disable_gradient_checkpointing": lambda *_: contextlib.nullcontext(),
    }
    with temporarily(trainer, ref_model=reference), temporarily(module, **skipped):
        yield


def reference_adapter(model: Any) -> AbstractContextManager[None]:
    """Make a PEFT model act as the reference, in the way that TRL's trainers do.

    The reference is TRL's frozen copy of the adapter if it made one, and otherwise the base model.
    """
    require(utils, "use_adapter")
    return utils.use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None)

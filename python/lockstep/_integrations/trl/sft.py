"""TRL's SFTTrainer, with the same steps on packed batches."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from trl.trainer.sft_trainer import SFTTrainer

from lockstep._integrations.steps.trainer import PackedStepTrainer
from lockstep._integrations.trl.losses import TRLLoss


class SFTLoss(TRLLoss):
    """The mean cross-entropy over a step's labels, or one of TRL's variants of it."""

    classes = (SFTTrainer,)
    is_supervised = True

    @cached_property
    def is_linear(self) -> bool:
        return self.trainer.args.loss_type == "nll" and super().is_linear


class PackedSFTTrainer(SFTTrainer, PackedStepTrainer):
    """A ``trl.SFTTrainer`` that takes the same steps with less computation.

    Each step holds the same samples as in TRL, and gives the same update and metrics. The model
    skips padding and whatever no label depends on, and computes common prefixes once. With
    ``gradient_checkpointing``, only as many layers are recomputed as memory requires.

    Args:
        *args: The arguments of ``SFTTrainer``.
        max_tokens: The most tokens that a rank computes at once. By default the size of a batch is
            chosen by measuring the model. The steps are the same either way.
        memory: The most memory that training may use, such as "40GiB". The default is all that the
            device has free.
        packing_kwargs: Further arguments of ``pack_step``, such as ``check_isolation``.
        **kwargs: The arguments of ``SFTTrainer``.

    Raises:
        ValueError: If ``max_tokens`` is given with a setting that cannot work on packed batches.
            The first step also raises it if the longest row exceeds ``max_tokens`` or ``memory``.
        TypeError: If ``packing_kwargs`` has an argument that the trainer decides itself.
    """

    _loss_class = SFTLoss

    def __init__(
        self,
        *args: Any,
        max_tokens: int | None = None,
        memory: int | str | None = None,
        packing_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_up_steps(max_tokens, memory, packing_kwargs)

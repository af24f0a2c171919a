"""TRL's DPOTrainer and KTOTrainer, with the same steps on packed batches."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from trl.trainer.dpo_trainer import DPOTrainer
from trl.trainer.kto_trainer import KTOTrainer

from lockstep._integrations.steps.calls import Role
from lockstep._integrations.steps.trainer import PackedStepTrainer
from lockstep._integrations.trl.losses import TRLLoss
from lockstep._integrations.trl.reference import offloading_reference
from lockstep._upstream.trl import preferences as upstream


class _LossWithReference(TRLLoss):
    def replacing_reference(
        self, trainer: Any, reference: Callable[..., Any]
    ) -> AbstractContextManager[None]:
        return upstream.with_a_function_as_reference(trainer, reference)

    @contextlib.contextmanager
    def model_for(self, role: Role, policy: Any, reference: Any) -> Iterator[Any]:
        if role is Role.REFERENCE and reference is None:
            with upstream.reference_adapter(self.trainer.accelerator.unwrap_model(policy)):
                yield self.trainer.model
        else:
            yield reference if role is Role.REFERENCE else policy


class _KTOLoss(_LossWithReference):
    classes = (KTOTrainer,)
    methods = upstream.KTO_LOSS_METHODS


class _DPOLoss(_LossWithReference):
    classes = (DPOTrainer,)
    methods = upstream.DPO_LOSS_METHODS
    compares_pairs = True

    def obstacle(self) -> tuple[str, str] | None:
        for name in self.trainer.args.loss_type:
            if name in ("aot", "aot_unpaired"):
                return f"loss_type={name!r}", "it sorts the pairs of a padded batch"
        return None


class _WithReference:
    """What both trainers do about their reference model. List this class before TRL's trainer."""

    def __init__(
        self: Any,
        model: Any,
        ref_model: Any = None,
        *args: Any,
        max_tokens: int | None = None,
        memory: int | str | None = None,
        packing_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        is_offloaded = hasattr(ref_model, "offload_stats")  # Such a model must stay where it is.
        keep = upstream.leaving_reference_in_place
        with (
            keep(ref_model) if is_offloaded else contextlib.nullcontext(),
            offloading_reference(self, model),
        ):
            super().__init__(model, ref_model, *args, **kwargs)  # type: ignore[call-arg]
        self._set_up_steps(max_tokens, memory, packing_kwargs)

    def compute_ref_log_probs(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute a batch's log-probabilities under the reference as TRL does, without padding."""
        with self._own_batches.packed():
            return super().compute_ref_log_probs(*args, **kwargs)  # type: ignore[misc]


class PackedDPOTrainer(_WithReference, DPOTrainer, PackedStepTrainer):
    """A ``trl.DPOTrainer`` that takes the same steps with less computation.

    Each step holds the same pairs as in TRL, and gives the same update and metrics. The pairs of
    all ranks are packed into balanced batches, and each pair's prompt is computed once.

    Args:
        model: The model to train, or its name, as for ``DPOTrainer``.
        ref_model: The reference model, as for ``DPOTrainer``. It may also be offloaded.
        *args: Further arguments of ``DPOTrainer``.
        max_tokens: The most tokens that a rank computes at once. By default the size of a batch is
            chosen by measuring the model. The steps are the same either way.
        memory: The most memory that training may use, such as "40GiB". The default is all that the
            device has free.
        packing_kwargs: Further arguments of ``pack_step``, such as ``check_isolation``.
        **kwargs: Further arguments of ``DPOTrainer``.

    Raises:
        ValueError: If ``max_tokens`` is given with a setting that cannot work on packed batches,
            such as ``loss_type="aot"``. The first step also raises it if the dataset's longest pair
            exceeds ``max_tokens`` or ``memory``.
        TypeError: If ``packing_kwargs`` has an argument that the trainer decides itself.
    """

    _loss_class = _DPOLoss


class PackedKTOTrainer(_WithReference, KTOTrainer, PackedStepTrainer):
    """A ``trl.KTOTrainer`` that takes the same steps with less computation.

    The arguments and the errors are those of ``PackedDPOTrainer``, with ``KTOTrainer`` in place of
    ``DPOTrainer``. The passes that estimate the KL divergence are packed too.
    """

    _loss_class = _KTOLoss

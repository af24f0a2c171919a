"""TRL's GRPOTrainer and RLOOTrainer, with each prompt computed once for all its completions."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.rloo_trainer import RLOOTrainer

from lockstep import WeightSync
from lockstep._errors import InputError
from lockstep._integrations.steps.trainer import PackedStepTrainer
from lockstep._integrations.trl.losses import TRLLoss
from lockstep._integrations.trl.reference import offloading_reference
from lockstep._upstream.attributes import temporarily
from lockstep._upstream.trl import online as upstream


class _RLOOLoss(TRLLoss):
    classes = (RLOOTrainer,)
    methods = upstream.RLOO_LOSS_METHODS
    generates = True


class _GRPOLoss(TRLLoss):
    classes = (GRPOTrainer,)
    methods = upstream.GRPO_LOSS_METHODS
    generates = True

    def obstacle(self) -> tuple[str, str] | None:
        if self.trainer.args.top_entropy_quantile < 1:
            return "top_entropy_quantile", "it ranks the tokens of a padded batch"
        return None


class _WithPackedPasses(upstream.LogProbsHook):
    """Packs the passes of the reference and the old policy, which need no gradients."""

    def _compute_log_probs(self: Any, model: Any, compute: Callable[..., Any]) -> Any:
        # During a packed step's loss, the model is a function that returns known scores.
        if isinstance(model, nn.Module) and not torch.is_grad_enabled():
            return self._without_gradients(model, partial(compute, in_one_call=True), compute)
        return compute(model)


class PackedRLOOTrainer(_WithPackedPasses, RLOOTrainer, PackedStepTrainer):  # type: ignore[misc]
    """A ``trl.RLOOTrainer`` that takes the same steps with less computation.

    Sampling and rewards are TRL's own. The keywords ``max_tokens``, ``memory`` and
    ``packing_kwargs`` are those of ``PackedGRPOTrainer``, and all other arguments are TRL's.
    """

    _loss_class = _RLOOLoss

    def __init__(
        self,
        model: Any,
        *args: Any,
        max_tokens: int | None = None,
        memory: int | str | None = None,
        packing_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        with offloading_reference(self, model):
            super().__init__(model, *args, **kwargs)
        self._set_up_steps(max_tokens, memory, packing_kwargs)


class PackedGRPOTrainer(  # type: ignore[misc]
    _WithPackedPasses, upstream.WholeCheckpointHook, GRPOTrainer, PackedStepTrainer
):
    """A ``trl.GRPOTrainer`` that takes the same steps with less computation.

    Sampling and rewards are TRL's own, and each step gives the same update and metrics as in TRL.
    The completions of all ranks are packed into balanced batches, and each prompt is computed once
    in a batch. The same goes for the passes of the reference model and the old policy.

    With ``vllm_mode="server"``, the weights are sent by ``WeightSync``. The server must then be a
    stock vLLM server with Lockstep's back end.

    Args:
        model: The model to train, or its name, as for ``GRPOTrainer``.
        reward_funcs: The reward functions, as for ``GRPOTrainer``.
        args: The ``GRPOConfig``.
        *others: Further arguments of ``GRPOTrainer``.
        max_tokens: The most tokens that a rank computes at once. By default the size of a batch is
            chosen by measuring the model. A step in which one prompt and its completion need more
            gets a larger limit, and a warning.
        memory: The most memory that the training passes may use, such as "40GiB". The default is
            all that the device has free.
        packing_kwargs: Further arguments of ``pack_step``, such as ``check_isolation``.
        ref_model: A reference model to use in place of the copy that TRL would load. It is not
            moved, so it may be offloaded.
        **kwargs: Further arguments of ``GRPOTrainer``.

    Raises:
        ValueError: If ``max_tokens`` is given with a setting that cannot work on packed batches,
            such as ``top_entropy_quantile``. Also if ``ref_model`` is given with a ``beta`` of 0 or
            with ``sync_ref_model``.
        TypeError: If ``packing_kwargs`` has an argument that the trainer decides itself.
    """

    args: Any
    model: Any
    _loss_class = _GRPOLoss

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        max_tokens: int | None = None,
        memory: int | str | None = None,
        packing_kwargs: Mapping[str, Any] | None = None,
        ref_model: Any = None,
        **kwargs: Any,
    ) -> None:
        if ref_model is not None and not (args and args.beta and not args.sync_ref_model):
            raise InputError(
                "ref_model is used only with a beta above 0, and without sync_ref_model",
                "set those in the GRPOConfig, or leave ref_model out",
                ["ref_model"],
            )
        uses_server = args and args.use_vllm and args.vllm_mode == "server"
        with contextlib.ExitStack() as patches:
            patches.enter_context(offloading_reference(self, model))
            if uses_server:
                patches.enter_context(upstream.connecting_without_weight_sync())
            if ref_model is not None:  # With a beta of 0, TRL loads no reference of its own.
                patches.enter_context(temporarily(args, beta=0.0))
            super().__init__(model, reward_funcs, args, *others, **kwargs)
        if ref_model is not None:
            upstream.set_reference(self, ref_model)
        if uses_server:
            upstream.replace_weight_sync(self, lambda: self._weight_sync.run())
        self._set_up_steps(max_tokens, memory, packing_kwargs)

    @cached_property
    def _weight_sync(self) -> WeightSync:
        """The connection to the server. It is made at the first sync, after any sharding."""
        return WeightSync(send=self.model, to=upstream.server_url(self))

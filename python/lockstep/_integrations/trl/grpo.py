"""TRL's GRPOTrainer, with each prompt computed once for all of its completions."""

import contextlib
import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import nn

from lockstep import WeightSync
from lockstep._errors import InputError
from lockstep._integrations.trl.scores import (
    ModelCall,
    SampleIndex,
    Samples,
    Scores,
    on_cpu,
    scores_of_call,
)
from lockstep._integrations.trl.step_trainer import PackedStepTrainer
from lockstep._upstream.attributes import temporarily
from lockstep._upstream.trl import grpo as upstream


class PackedGRPOTrainer(upstream.GRPOTrainerWithHook, PackedStepTrainer):  # type: ignore[misc]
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
        max_tokens: The most tokens that a rank computes at once. A step in which one prompt and
            its completion need more gets a larger limit, and a warning.
        packing_kwargs: Further arguments of ``pack_step``, such as ``context_parallel``.
        ref_model: A reference model to use in place of the copy that TRL would load. It is not
            moved, so it may be offloaded.
        **kwargs: Further arguments of ``GRPOTrainer``.

    Raises:
        ValueError: If a setting cannot work on packed batches, such as ``top_entropy_quantile``,
            or if ``ref_model`` is given with a ``beta`` of 0 or with ``sync_ref_model``.
        TypeError: If ``packing_kwargs`` has an argument that the trainer decides itself.
    """

    args: Any
    model: Any

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        max_tokens: int,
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
            if uses_server:
                patches.enter_context(upstream.connecting_without_weight_sync())
            if ref_model is not None:  # With a beta of 0, TRL loads no reference of its own.
                patches.enter_context(temporarily(args, beta=0.0))
            super().__init__(model, reward_funcs, args, *others, **kwargs)
        if ref_model is not None:
            upstream.set_reference(self, ref_model)
        if uses_server:
            upstream.replace_weight_sync(self, lambda: self._weight_sync.run())

        defaults = {"share_prefixes": True, "divide_groups": True}
        self._set_up_packing(max_tokens, {**defaults, **(packing_kwargs or {})})
        if self.args.top_entropy_quantile < 1:
            raise self._unsupported("top_entropy_quantile", "it ranks the tokens of a padded batch")

    @cached_property
    def _weight_sync(self) -> WeightSync:
        """The connection to the server. It is made at the first sync, after any sharding."""
        return WeightSync(send=self.model, to=upstream.server_url(self))

    def _group_key(self, call: ModelCall, index: SampleIndex) -> Hashable:
        return call.prompt(index.row)

    def _max_tokens_for(self, samples: Samples) -> int:
        """Raise the limit for a long completion, since an error now would end the whole run."""
        longest = samples.longest()
        ranks = self.accelerator.num_processes if self.packing_kwargs.get("context_parallel") else 1
        needed = math.ceil(longest / ranks)
        if needed > self.max_tokens and self.accelerator.is_main_process:
            warnings.warn(
                f"a prompt and its completion have {longest:,} tokens, so this step's batches may "
                f"have {needed:,} in place of max_tokens={self.max_tokens:,}",
                stacklevel=1,
            )
        return max(self.max_tokens, needed)

    def _compute_log_probs(self, model: Any, compute: Callable[..., Any]) -> Any:
        """Pack the passes of the reference and the old policy, which need no gradients."""
        # During a step's loss, the model is a function that returns known scores.
        if isinstance(model, nn.Module) and self.model.training and not torch.is_grad_enabled():
            with contextlib.suppress(_CannotPackError):
                return compute(partial(self._call_packed, model), in_one_call=True)
        return compute(model)

    def _call_packed(self, model: Any, **arguments: Any) -> Any:
        """Return the model's output for a padded call, by packing the calls of all ranks.

        All ranks must call this together, each with its own samples.
        """
        call = ModelCall.from_arguments(**arguments)
        samples = Samples(gather_object([call]))
        if (batches := self._pack_if_exact(samples)) is None:
            raise _CannotPackError
        scores: Scores = {}
        for of_batch in self._score_without_gradients(model, samples, batches):
            scores |= on_cpu(of_batch)
        for of_rank in gather_object([scores]):
            scores |= of_rank
        local = scores_of_call(scores, self.accelerator.process_index)
        return call.output(local, router_loss=torch.zeros((), device=self.args.device))


class _CannotPackError(Exception):
    """Ends a pass whose samples cannot be packed exactly. The pass is then run as TRL runs it."""

"""TRL's GRPOTrainer, with each prompt computed once."""

import contextlib
import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import nn
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from lockstep import WeightSync
from lockstep._integrations.setting import setting
from lockstep._integrations.trl.trainers.replay import ReplayingTrainer
from lockstep._integrations.trl.trainers.scores import Call, Samples, Scores, lines_of, on_host


class PackedGRPOTrainer(GRPOTrainer, ReplayingTrainer):  # type: ignore[misc]
    """A GRPOTrainer that takes the same steps, on packed and balanced batches with shared prompts.

    With ``vllm_mode="server"`` it syncs through ``WeightSync``, so the server needs that back end.

    Args:
        max_tokens: The most tokens that a rank computes at once, unless one rollout needs more.
            Sampling, and the completions that make a step, are TRL's.
        packing_kwargs: Further arguments of ``pack_step``, such as ``context_parallel``.
        ref_model: Takes the place of the copy that TRL would load. It is used where it is, so it
            may be offloaded.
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
        given = ref_model is not None
        if given and not (args and args.beta and not args.sync_ref_model):
            raise ValueError(
                "ref_model is used only with a beta above 0, and without sync_ref_model\n"
                "hint: set those in the GRPOConfig, or leave ref_model out"
            )
        served = args and args.use_vllm and args.vllm_mode == "server"
        with (
            setting(VLLMGeneration, _init_vllm=_connect) if served else contextlib.nullcontext(),
            setting(args, beta=0.0) if given else contextlib.nullcontext(),  # so that it loads none
        ):
            super().__init__(model, reward_funcs, args, *others, **kwargs)
        if given:
            self.beta, self.ref_model = args.beta, ref_model.eval()
            add_fused_lm_head(ref_model, self.temperature, args.cast_lm_head_to_fp32)
        if served:
            vars(self.vllm_generation).update(sync_weights=lambda: self._weight_sync.run())

        defaults = {"share_prefixes": True, "divide_groups": True}
        self._configure(max_tokens, {**defaults, **(packing_kwargs or {})})
        reason = "it ranks the tokens of a padded batch"
        self._refuse(self.top_entropy_quantile < 1, "top_entropy_quantile", reason)

    @cached_property
    def _weight_sync(self) -> WeightSync:
        """It is made at the first sync, when the model has been sharded."""
        return WeightSync(send=self.model, to=_url(self.vllm_generation))

    def _group(self, call: Call, number: int, line: int) -> object:
        return call.prompt(line)

    def _budget(self, samples: Samples) -> int:
        """A rollout's length is known only now, when an error would cost the run."""
        longest = max(
            int(samples.calls[call].attended[line].sum()) for call, line in samples.places
        )
        ranks = self.accelerator.num_processes if self.packing_kwargs.get("context_parallel") else 1
        budget = max(self.max_tokens, -(-longest // ranks))
        if budget > self.max_tokens and self.accelerator.is_main_process:
            warnings.warn(
                f"a prompt and its completion have {longest:,} tokens, so this step's batches may "
                f"have {budget:,} in place of max_tokens={self.max_tokens:,}",
                stacklevel=1,
            )
        return budget

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Pack the passes that need no gradient too: those of the reference and the old policy."""
        usual = super()._get_per_token_logps_and_entropies
        if isinstance(model, nn.Module) and self.model.training and not torch.is_grad_enabled():
            with contextlib.suppress(_NotPackedError):
                together = partial(self._score_together, model)
                return usual(together, *args, **kwargs | {"batch_size": None})
        return usual(model, *args, **kwargs)

    def _score_together(self, model: Any, **inputs: Any) -> Any:
        """Answer a call that all ranks make at once, each with samples of its own."""
        call = Call.of(**inputs)
        samples = Samples(gather_object([call]))
        if (batches := self._pack_if_exact(samples)) is None:
            raise _NotPackedError
        scores: Scores = {}
        for own in self._score_frozen(model, samples, batches):
            scores |= on_host(own)
        for part in gather_object([scores]):
            scores |= part
        lines = lines_of(scores, self.accelerator.process_index)
        return call.answer(lines, torch.zeros((), device=self.args.device))


class _NotPackedError(Exception):
    """Ends a pass whose samples cannot be packed, which then runs in TRL's own batches."""


def _connect(generation: Any) -> None:
    """Reach the server as TRL does, without setting up or checking for TRL's own weight sync."""
    if generation.accelerator.is_main_process:
        generation.vllm_client = VLLMClient(
            base_url=_url(generation), connection_timeout=generation.server_timeout
        )
    generation.accelerator.wait_for_everyone()


def _url(generation: Any) -> str:
    return generation.server_base_url or f"http://{generation.server_host}:{generation.server_port}"

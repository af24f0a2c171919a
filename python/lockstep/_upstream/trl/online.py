"""Private names and patches of TRL's GRPOTrainer and RLOOTrainer, tested with 1.21."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import utils
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.rloo_trainer import RLOOTrainer

from lockstep._upstream import require
from lockstep._upstream.attributes import temporarily
from lockstep._upstream.trainer import writing_checkpoint
from lockstep._upstream.trl.losses import loss_methods

GRPO_LOSS_METHODS = loss_methods(
    GRPOTrainer, "_get_per_token_logps_and_entropies", "get_off_policy_mask", "get_gamma_weights"
)
RLOO_LOSS_METHODS = loss_methods(RLOOTrainer, "_get_per_token_logps_and_entropies")


class LogProbsHook:
    """Lets a subclass of GRPOTrainer or RLOOTrainer take over the passes for log-probabilities.

    The passes of the reference and of the old policy go through a private method and no public one.
    List this class before TRL's trainer.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require(super(), "_get_per_token_logps_and_entropies")
        super().__init__(*args, **kwargs)

    def _compute_log_probs(self, model: Any, compute: Callable[..., Any]) -> Any:
        """Return ``compute(model)``, or a result that is equal to it.

        Args:
            model: The model whose log-probabilities TRL asks for.
            compute: Runs TRL's pass with any callable as the model. With ``in_one_call=True`` it
                passes all samples at once, and otherwise in TRL's micro-batches.
        """
        raise NotImplementedError

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        usual = super()._get_per_token_logps_and_entropies  # type: ignore[misc]
        call = inspect.signature(usual).bind(model, *args, **kwargs)

        def compute(model: Any, in_one_call: bool = False) -> Any:
            changes = {"model": model, "batch_size": None} if in_one_call else {"model": model}
            return usual(**call.arguments | changes)

        return self._compute_log_probs(model, compute)


class WholeCheckpointHook:
    """Makes the files that GRPOTrainer adds after Trainer's a part of the same checkpoint.

    List this class before TRL's trainer.
    """

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with writing_checkpoint(self, trial):
            super()._save_checkpoint(model, trial)  # type: ignore[misc]


def set_reference(trainer: GRPOTrainer, reference: Any) -> None:
    """Give a reference model to a trainer that was constructed with a ``beta`` of 0.

    GRPOTrainer has no argument for a reference, and loads one of its own for any other ``beta``.
    """
    require(trainer, "beta", "ref_model")
    require(utils, "add_fused_lm_head")
    args: Any = trainer.args
    trainer.beta, trainer.ref_model = args.beta, reference.eval()
    utils.add_fused_lm_head(reference, args.temperature, args.cast_lm_head_to_fp32)


def connecting_without_weight_sync() -> AbstractContextManager[None]:
    """Have a new trainer connect to its vLLM server without setting up TRL's own weight sync.

    That set-up would fail on a server that was started with Lockstep's back end.
    """

    def connect(generation: Any) -> None:
        if generation.accelerator.is_main_process:
            generation.vllm_client = VLLMClient(
                base_url=_url(generation), connection_timeout=generation.server_timeout
            )
        generation.accelerator.wait_for_everyone()

    return temporarily(VLLMGeneration, _init_vllm=connect)


def replace_weight_sync(trainer: GRPOTrainer, sync: Callable[[], object]) -> None:
    """Have the trainer call ``sync`` whenever it would send its weights to the vLLM server."""
    generation: Any = trainer.vllm_generation
    require(generation, "sync_weights")
    generation.sync_weights = sync


def server_url(trainer: GRPOTrainer) -> str:
    """Return the address of the vLLM server that the trainer samples from."""
    return _url(trainer.vllm_generation)


def _url(generation: Any) -> str:
    return generation.server_base_url or f"http://{generation.server_host}:{generation.server_port}"

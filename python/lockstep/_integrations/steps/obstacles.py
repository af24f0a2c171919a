"""The settings of a trainer that rule out packed batches for a whole run."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers.training_args import OptimizerNames

from lockstep._integrations.steps.losses import KnownLoss
from lockstep._integrations.steps.own_batches import divides_sequences
from lockstep._upstream.sharding import is_sharded
from lockstep._upstream.torch.compiler import uncompiled
from lockstep._upstream.torch.modules import forward_hooks, forward_pre_hooks
from lockstep._upstream.trainer import newer_argument

_LIBRARIES = "lockstep", "transformers", "trl"


def obstacle_for(loss: KnownLoss) -> tuple[str, str] | None:
    """Return the first such setting and the reason, or None if there is none."""
    trainer: Any = loss.trainer
    args, adapter = trainer.args, getattr(trainer.model, "active_peft_config", None)
    has_other_parallelism = trainer.get_tp_size() > 1 or divides_sequences(trainer)
    obstacles = [
        (
            args.n_gpu > 1,
            "several GPUs in one process",
            "nn.DataParallel cannot split a packed row",
        ),
        (
            has_other_parallelism,
            "tensor, context or sequence parallelism",
            "ranks exchange samples",
        ),
        (
            args.label_smoothing_factor and loss.is_supervised,
            "label_smoothing_factor",
            "it reads logits",
        ),
        (newer_argument(args, "ddp_static_graph"), "ddp_static_graph", "packed batches vary"),
        (_ranks_drift_apart(trainer), "several ranks without DDP", "ranks exchange samples"),
        (args.neftune_noise_alpha, "neftune_noise_alpha", "samples share tokens"),
        (
            args.optim in (OptimizerNames.LOMO, OptimizerNames.ADALOMO),
            "a LOMO optimizer",
            "that optimizer updates the weights after each micro-batch",
        ),
        (
            adapter and adapter.is_prompt_learning and loss.is_supervised,
            "prompt learning",
            "a virtual token may predict a label",
        ),
    ]
    return next(((name, why) for applies, name, why in obstacles if applies), loss.obstacle())


def obstacle_to_taking_turns(loss: KnownLoss) -> str | None:
    """Return why a loss must end one micro-batch before it begins the next, or None.

    Batches that share the loads of an offloaded model pause inside their calls of the model. Code
    that keeps a value from before such a call, or from a hook, would then read another batch's.
    """
    trainer = loss.trainer
    if method := loss.replacement(None):
        return f"{method} may keep state while it calls the model"
    if not loss.is_supervised:
        return f"{type(trainer).__name__} changes its models or its state in each micro-batch"
    for module in trainer.model.modules() if trainer.compute_loss_func else ():
        for hook in (*forward_pre_hooks(module), *forward_hooks(module)):
            if str(getattr(hook, "__module__", "")).partition(".")[0] not in _LIBRARIES:
                return f"compute_loss_func may read what a hook on {type(module).__name__} keeps"
    return None


def _ranks_drift_apart(trainer: Any) -> bool:
    """Report whether each rank trains its own weights, as if ``evaluate`` preceded ``train``."""
    if not trainer.is_in_train or trainer.args.world_size == 1:
        return False
    model = trainer.model_wrapped
    return not (isinstance(uncompiled(model), DistributedDataParallel) or is_sharded(model))

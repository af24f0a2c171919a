"""The settings of a trainer that rule out packed batches for a whole run."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers.training_args import OptimizerNames

from lockstep._integrations.steps.losses import KnownLoss
from lockstep._integrations.steps.own_batches import divides_sequences
from lockstep._upstream.sharding import is_sharded
from lockstep._upstream.torch.compiler import uncompiled
from lockstep._upstream.trainer import newer_argument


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


def _ranks_drift_apart(trainer: Any) -> bool:
    """Report whether each rank trains its own weights, as if ``evaluate`` preceded ``train``."""
    if not trainer.is_in_train or trainer.args.world_size == 1:
        return False
    model = trainer.model_wrapped
    return not (isinstance(uncompiled(model), DistributedDataParallel) or is_sharded(model))

"""Refuses the settings of a trainer that cannot work with an offloaded training state."""

from typing import Any

from lockstep._errors import InputError
from lockstep._offload.training.parameter import TrainedTensor
from lockstep._offload.training.source import TrainingSource

_SHARDS_ITSELF = "leave it out; offloading shards the state among the ranks by itself"


def refuse_settings(trainer: Any, model: Any, source: TrainingSource) -> None:
    """Raise an ``InputError`` that names the first setting which cannot work."""
    args, accelerator = trainer.args, trainer.accelerator
    parallelism = accelerator.parallelism_config
    settings = [
        ("fsdp", args.fsdp or trainer.is_fsdp_enabled, _SHARDS_ITSELF),
        ("deepspeed", args.deepspeed or trainer.is_deepspeed_enabled, _SHARDS_ITSELF),
        (
            "tensor, context or sequence parallelism",
            parallelism and parallelism.non_data_parallel_size > 1,
            _SHARDS_ITSELF,
        ),
        (
            "nn.DataParallel",
            args.n_gpu > 1,
            "launch one process for each GPU, with lockstep run or torchrun",
        ),
        (
            "fp16",
            args.fp16 or accelerator.scaler is not None,
            "use bf16=True, which needs no loss scaling",
        ),
        *(
            (name, getattr(args, name), "leave it out, and give offload_pretrained a dtype")
            for name in ("fp16_full_eval", "bf16_full_eval")
        ),
        (
            "activation_offloading",
            getattr(args, "activation_offloading", False),  # Only TRL has this argument.
            "leave it out, and give offload_pretrained offload_activations=True",
        ),
        (
            "auto_find_batch_size",
            args.auto_find_batch_size,
            "turn it off, since the trainer chooses the size of its packed batches",
        ),
        (
            "use_vllm",
            getattr(args, "use_vllm", False),  # Only the trainers that sample have this argument.
            "leave it out, so that the model generates by itself",
        ),
        (
            "enable_jit_checkpoint",
            args.enable_jit_checkpoint,
            "leave it out, and lower save_steps; a kill leaves the last checkpoint whole",
        ),
        (
            "save_on_each_node",
            args.save_on_each_node,
            "leave it out, and give an output_dir that all ranks can read",
        ),
    ]
    for name, is_set, hint in settings:
        if is_set:
            raise InputError(f"{name} cannot be used with a model that is trained offloaded", hint)
    _refuse_model(model, source, args)


def _refuse_model(model: Any, source: TrainingSource, args: Any) -> None:
    if not any(isinstance(p, TrainedTensor) and p.requires_grad for p in model.parameters()):
        raise InputError(
            "the model was offloaded with train=True, but all of its offloaded weights are frozen",
            "to train only adapters or a new head, offload the model without train=True",
        )
    if model is not source.model or "save_pretrained" not in vars(model):
        raise InputError(
            f"the trainer could not save a {type(model).__name__} that is trained offloaded",
            "give it the model that offload_pretrained returned, or train in a loop of your own "
            "with offload_optimizer",
        )
    own, wanted = source.device, args.device
    if own.type != wanted.type or (own.type != "cpu" and own.index != wanted.index):
        raise InputError(
            f"the model was offloaded for {own}, but the trainer runs on {wanted}",
            "create the TrainingArguments first, and give offload_pretrained device=args.device",
        )
    if source.ranks.size != args.world_size:
        raise InputError(
            f"the training state is divided among {source.ranks.size} of the trainer's "
            f"{args.world_size} ranks",
            "leave out process_group, and create the TrainingArguments before you call the model "
            "or offload_optimizer",
        )

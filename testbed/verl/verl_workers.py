"""Makes verl's training workers, and the data that verl's trainers give them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.workers import config as configs
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import left_right_2_no_padding

FLOAT32 = {"param_dtype": "fp32"}


class Rollout(NamedTuple):
    prompt: list[int]
    response: list[int]


def worker_config(
    path: Path,
    model_type: str = "language_model",
    model: dict[str, Any] | None = None,
    **engine: Any,
) -> Any:
    """Return the settings of a worker that trains with SGD, in float32 by default."""
    engine = {"strategy": "fsdp2", "mixed_precision": FLOAT32, "use_torch_compile": False, **engine}
    return configs.TrainingWorkerConfig(
        model_type=model_type,
        model_config=configs.HFModelConfig(path=str(path), load_tokenizer=False, **model or {}),
        engine_config=configs.FSDPEngineConfig(**engine),
        optimizer_config=configs.FSDPOptimizerConfig(
            optimizer="SGD", lr=0.1, weight_decay=0, total_training_steps=100
        ),
        checkpoint_config=CheckpointConfig(),
    )


def make_worker(path: Path, **settings: Any) -> Any:
    """Return a worker with its model loaded. The settings are those of ``worker_config``."""
    torch.manual_seed(0)
    worker = TrainingWorker(worker_config(path, **settings))
    worker.reset()
    return worker


def actor_loss(policy_loss: dict[str, Any] | None = None, **settings: Any) -> Any:
    """Return verl's loss function for an actor with some settings."""
    settings["policy_loss"] = configs.PolicyLossConfig(**policy_loss or {})
    config = configs.ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, **settings)
    return partial(ppo_loss, config=config)


def nested(rows: Sequence[Any]) -> Tensor:
    return torch.nested.as_nested_tensor(list(map(torch.as_tensor, rows)), layout=torch.jagged)


def nested_data(rollouts: Sequence[Rollout], **by_response: Sequence[Tensor]) -> Any:
    """Return rollouts as verl's default trainer passes them, without any padding."""
    columns = {name: nested(rows) for name, rows in by_response.items()}
    columns["prompts"] = nested([each.prompt for each in rollouts])
    columns["responses"] = nested([each.response for each in rollouts])
    columns["input_ids"] = nested([each.prompt + each.response for each in rollouts])
    columns["position_ids"] = nested([torch.arange(len(p + r)) for p, r in rollouts])
    return tensordict_utils.get_tensordict({**columns, "loss_mask": columns["response_mask"]})


def padded_data(rollouts: Sequence[Rollout], **by_response: Sequence[Tensor]) -> Any:
    """Return rollouts as verl's older trainer passes them, with padded prompts and responses."""

    def pad(rows: Sequence[Any], side: str = "right") -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), True, 0, side)

    prompts, responses = zip(*rollouts, strict=True)
    columns = {name: pad(rows) for name, rows in by_response.items()}
    columns["prompts"], columns["responses"] = pad(prompts, "left"), pad(responses)
    columns["input_ids"] = torch.cat([columns["prompts"], columns["responses"]], dim=1)
    masks = pad([[1] * len(p) for p in prompts], "left"), pad([[1] * len(r) for r in responses])
    columns["attention_mask"] = torch.cat(masks, dim=1)
    columns["position_ids"] = (columns["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return left_right_2_no_padding(tensordict_utils.get_tensordict(columns))


def with_options(data: Any, **options: Any) -> Any:
    """Return a copy of some data, with the options that a trainer adds for one call."""
    data = data.copy()
    tensordict_utils.assign_non_tensor(data, **options)
    return data

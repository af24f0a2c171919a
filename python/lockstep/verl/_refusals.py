"""Finds the settings and the data under which the plug-in cannot give verl's own results."""

from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.model import extract_multi_modal_inputs

TURN_OFF = "remove lockstep.verl from VERL_USE_EXTERNAL_MODULES"


def refusal(cause: str, fix: str | None = None) -> ValueError:
    """Return the error for a cause that rules the plug-in out."""
    hint = f"{fix}, or {TURN_OFF}" if fix else TURN_OFF
    return ValueError(f"lockstep.verl cannot be used, since {cause}\nhint: {hint}")


def refuse_settings(model_config: Any, engine_config: Any) -> None:
    """Raise an error for a setting that is known before the model is loaded."""
    if (size := engine_config.ulysses_sequence_parallel_size) > 1:
        raise refusal(f"ulysses_sequence_parallel_size is {size}", "set it to 1")
    if model_config.enable_activation_offload:
        # verl's offloading loses count of the layers in a forward pass that has no backward pass.
        raise refusal("enable_activation_offload is on", "set it to false")
    if engine_config.qat.enable and engine_config.qat.mode == "w4a4":
        raise refusal("qat.mode is w4a4, whose scales depend on the batches", "set it to w4a16")


def refuse_data(data: Any, hf_config: Any) -> None:
    """Raise an error for a mini-batch of which one rank's part cannot be computed."""
    if tensordict_utils.get_non_tensor_data(data, "distillation_use_topk", False):
        raise refusal(
            "distillation_loss.loss_mode compares the teacher's top k logits",
            "choose a mode that reads only log-probabilities, such as k3",
        )
    if isinstance(data.get("temperature", None), Tensor):
        raise refusal("each sample has a temperature of its own", "pass one number as temperature")
    for name, values in extract_multi_modal_inputs(data.get("multi_modal_inputs", [])).items():
        if not isinstance(values, Tensor) or values.any():
            raise refusal(f"the samples have {name}, from data.image_key or a key like it")

    offsets = data["input_ids"].offsets()
    positions = torch.arange(offsets[-1]) - offsets[:-1].repeat_interleave(offsets.diff())
    if (data["position_ids"].values() != positions).any():
        raise refusal("the position_ids of a sample do not count its tokens from 0")
    if (limit := _rope_limit(hf_config)) and positions.max() >= limit:
        raise refusal(
            f"a sample of more than {limit:,} tokens changes this model's rotary frequencies for "
            "all samples of its batch",
            "lower data.max_prompt_length or data.max_response_length",
        )


def _rope_limit(hf_config: Any) -> int | None:
    """Return the length beyond which LongRoPE or dynamic RoPE depends on the longest sample."""
    config = hf_config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("longrope", "dynamic"):
        return None
    name = "original_max_position_embeddings"
    return int(rope.get(name) or getattr(config, name, None) or config.max_position_embeddings)

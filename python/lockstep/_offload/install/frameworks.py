"""Keeps DDP and PEFT from looking for the memory of an offloaded weight."""

import functools
from typing import Any

import torch

from lockstep._offload.tensor.offloaded import OffloadedTensor
from lockstep._offload.training.parameter import TrainedTensor
from lockstep._upstream.torch.modules import exclude_from_ddp
from lockstep._upstream.transformers_loading import is_transformers_model

# In a PEFT model's state dict and saved files, this follows an adapted layer's name.
_PEFT_BASE_LAYER = ".base_layer."


@functools.cache
def prepare_for_ddp() -> None:
    """Make DDP leave offloaded weights out of its broadcast. This acts once in a process."""
    exclude_from_ddp(_offloaded_names)


def prepare_for_peft(model: Any) -> None:
    """Let PEFT save an embedding or an output head beside its adapter, as it does by default."""
    if is_transformers_model(model):
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding) or module is model.get_output_embeddings():
                module.register_state_dict_post_hook(_copy_if_adapted)


def _offloaded_names(model: torch.nn.Module) -> list[str]:
    if any(isinstance(p, TrainedTensor) and p.requires_grad for p in model.parameters()):
        raise RuntimeError(
            "DDP cannot wrap a model that is trained offloaded\n"
            "hint: leave DDP out, since offload_optimizer averages the gradients; in place of "
            "Trainer, use lockstep.PackedTrainer"
        )
    return [name for name, value in model.named_parameters() if isinstance(value, OffloadedTensor)]


def _copy_if_adapted(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Put ordinary copies of a module's weights in a state dict, if the module has an adapter."""
    if prefix.endswith(_PEFT_BASE_LAYER):
        for key in (prefix + name for name, _ in module.named_parameters()):
            if isinstance(state[key], OffloadedTensor):
                state[key] = state[key].detach().clone()

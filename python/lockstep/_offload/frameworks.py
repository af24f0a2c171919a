"""Keeps DDP and PEFT from looking for memory behind an offloaded weight."""

import functools
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from lockstep._model.info import is_pretrained
from lockstep._offload.tensor import OffloadedTensor


def accommodate(model: Any) -> None:
    _watch_for_ddp()
    if is_pretrained(model):
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding) or module is model.get_output_embeddings():
                module.register_state_dict_post_hook(_copy_for_peft)


@functools.cache
def _watch_for_ddp() -> None:
    """DDP takes the names to ignore from the outermost module, which may not exist yet."""
    register_module_module_registration_hook(_spare_from_broadcast)


def _spare_from_broadcast(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module":
        parent.parameters_to_ignore.update(
            key for key, value in child.named_parameters() if isinstance(value, OffloadedTensor)
        )


def _copy_for_peft(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """PEFT saves an embedding or a head that has an adapter beside that adapter."""
    if prefix.endswith(".base_layer."):
        for key in (prefix + name for name, _ in module.named_parameters()):
            if isinstance(state[key], OffloadedTensor):
                state[key] = state[key].detach().clone()

"""What packing needs to know of a model's backbone."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn

from lockstep._model.info import ModelInfo
from lockstep._pack_model.arguments import Arguments
from lockstep._pack_model.packed import PackedCall
from lockstep._upstream.transformers import eager_sources


class Backbone:
    """The part of a model that turns tokens into hidden states.

    Attributes:
        name: That of the whole model.
        parameters: The names of the arguments of its ``forward``, in order.
        computes_positions: Whether it takes any position, as RoPE does and a table does not.
    """

    def __init__(self, model: ModelInfo) -> None:
        self.module: Any = model.backbone
        self.name, self.config = type(model.core).__name__.removeprefix("FSDP"), model.config
        self.parameters = list(inspect.signature(type(self.module).forward).parameters)[1:]
        self.computes_positions, self.context = not model.has_position_table, model.context
        self._eager_sources = eager_sources(self.module)

    @property
    def implementation(self) -> str:
        return self.config._attn_implementation or "eager"

    def arguments_of(self, packed: PackedCall, unpack: Any = None) -> dict[str, Any]:
        return packed.arguments(self.implementation, self._eager_sources, unpack)

    def circumstances(self, call: Arguments) -> tuple[Any, ...]:
        """Return what chooses the code that a call runs, and is the same on all ranks."""
        device, weight = call.tokens.device.type, next(self.module.parameters(), None)
        return (
            call.kind,
            self.module.training,
            self.implementation,
            device,
            getattr(weight, "dtype", None),
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            tuple(type(module).__name__ for module in self.module.modules()),  # with any adapters
        )

    def returns_cache(self, call: Arguments) -> bool:
        """Report whether the plain call would return a cache."""
        if not call.given.get("use_cache", getattr(self.config, "use_cache", False)):
            return False
        checkpoints = (
            vars(module).get("gradient_checkpointing") for module in self.module.modules()
        )
        return not (self.module.training and torch.is_grad_enabled() and any(checkpoints))

    def has_arguments_by_row(self) -> bool:
        """Report whether PEFT is handing the layers an adapter, or an offset, for each row."""
        hooks = (hook for m in self.module.modules() for hook in m._forward_pre_hooks.values())
        return any(isinstance(h, partial) and h.func.__module__.startswith("peft.") for h in hooks)

    def active_adapters(self) -> str:
        """Describe which of PEFT's adapters are in use."""
        layers = (module for module in self.module.modules() if "_active_adapter" in vars(module))
        layer = next(layers, None)
        return "" if layer is None or layer.disable_adapters else str(layer.active_adapters)

    def noisy_embedding(self) -> nn.Module | None:
        """Return the embedding if it adds NEFTune's noise, which depends on the batch's width."""
        embedding: nn.Module = self.module.get_input_embeddings()
        return (
            embedding if embedding.training and "neftune_noise_alpha" in vars(embedding) else None
        )

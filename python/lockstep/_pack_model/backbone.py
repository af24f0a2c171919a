"""What ``pack_model`` needs to know about a model's backbone."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lockstep._model.compiling.handles import give_handles
from lockstep._model.images.format import ImageFormat
from lockstep._model.info import ModelInfo
from lockstep._model.positions import counting_after
from lockstep._model.skipping import choose_tokens
from lockstep._pack_model.arguments import BackboneCall
from lockstep._pack_model.packed import PackedCall
from lockstep._upstream.torch.modules import all_modules
from lockstep._upstream.transformers import (
    attention_implementation,
    checkpointed_modules,
    eager_sources,
    has_neftune,
)


class Backbone:
    """The part of a model that turns tokens into hidden states.

    Attributes:
        module: The backbone itself.
        name: The class name of the whole model, for messages.
        config: The configuration of the model's text part.
        parameters: The names of the arguments of the backbone's forward method, in order.
        takes_any_position: Whether the model computes its position embeddings, as RoPE does. A
            table of positions has a last row.
        context: The length of the longest sample that the model was made for, if that is known.
        positions_after: The pad token, if the model's positions start after that number.
        image_format: What the backbone expects of images, if it takes any.
    """

    def __init__(self, model: ModelInfo) -> None:
        self.module: Any = model.backbone
        self.name, self.config = type(model.core).__name__.removeprefix("FSDP"), model.config
        self.parameters = list(inspect.signature(type(self.module).forward).parameters)[1:]
        self.takes_any_position, self.context = not model.has_position_table, model.context
        self.positions_after = model.positions_after
        self.image_format = ImageFormat.of(model)
        self._eager_sources = eager_sources(self.module)
        give_handles(self.module)

    def read(self, args: Any, kwargs: dict[str, Any]) -> BackboneCall:
        """Return the call of this backbone that has some arguments."""
        call = BackboneCall.of(self.parameters, args, kwargs)
        return replace(call, image_format=self.image_format) if call.attachments else call

    def arguments_of(
        self, packed: PackedCall, unpack: Callable[[Any], Any] | None = None
    ) -> dict[str, Any]:
        """Return the keyword arguments with which this backbone computes a packed call."""
        kwargs = packed.arguments(
            attention_implementation(self.config), self._eager_sources, unpack
        )
        # A call with embeddings does not show its pad tokens, and is left to fail its check.
        pad_token, ids = self.positions_after, kwargs.get("input_ids")
        if pad_token is not None and ids is not None and not packed.has_callers_positions:
            kwargs = counting_after(pad_token, ids, kwargs)
        if packed.read_indices is None:
            return kwargs
        return choose_tokens(self.module, kwargs, packed.read_indices)

    def circumstances(self, call: BackboneCall) -> tuple[Any, ...]:
        """Return the facts that choose the code that a call runs. They are equal on all ranks."""
        device, weight = call.tokens.device.type, next(self.module.parameters(), None)
        return (
            call.kind,
            self.module.training,
            attention_implementation(self.config),
            device,
            None if weight is None else weight.dtype,
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            tuple(
                type(module).__name__ for module in all_modules(self.module)
            ),  # Adapters show here.
        )

    def returns_cache(self, call: BackboneCall) -> bool:
        """Report whether a call would return a cache if it ran unpacked."""
        if not call.given.get("use_cache", getattr(self.config, "use_cache", False)):
            return False
        # transformers turns the cache off while it checkpoints activations.
        is_training = self.module.training and torch.is_grad_enabled()
        return not (is_training and checkpointed_modules(self.module))

    def noisy_embedding(self) -> nn.Module | None:
        """Return the embedding if it adds NEFTune's noise, which depends on the batch's width."""
        embedding: nn.Module = self.module.get_input_embeddings()
        return embedding if embedding.training and has_neftune(embedding) else None

"""What can be told of a model without running it."""

import contextlib
import inspect
import sys
from functools import cached_property
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

_STATEFUL_LAYERS = ("Mixer", "Conv1d", "DeltaNet", "Rglru", "RwkvSelfAttention", "LSTM", "GRU")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


class ModelInfo:
    """A model, seen through its wrappers.

    Attributes:
        module: The model without DDP and ``torch.compile``, so calling it waits for neither.
        core: The outermost transformers model in it, if there is one.
        config: The configuration of that model's text part.
    """

    def __init__(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model is a {type(model).__name__}, not a torch.nn.Module\n"
                "hint: pass the model that will be given the batches"
            )
        while inner := _wrapped(model):
            (model,) = inner
        self.module: nn.Module = model
        self.core: Any = next(filter(is_pretrained, model.modules()), None)
        self.config: Any = self.core and self.core.config.get_text_config()
        self.name = type(self.core or model).__name__.removeprefix("FSDP")
        if hasattr(model, "peft_config"):
            self.name += " with its adapter"

        # A wrapper such as PEFT's hands the arguments that it does not name to the model inside.
        self.inputs, self.takes_any = _parameters(model)
        if self.core and self.takes_any:
            named, self.takes_any = _parameters(self.core)
            self.inputs |= named

    @property
    def backbone(self) -> Any:
        """The part of the core that turns tokens into hidden states, which every head calls."""
        backbone = self.core.base_model
        # A model may name no backbone, as Llama 4 does, or name one whose only part its head calls
        # directly, as OPT does.
        while backbone.can_generate() or len(list(backbone.children())) == 1:
            parts = filter(is_pretrained, backbone.children())
            inner = [part for part in parts if part.config.get_text_config() is self.config]
            if not inner:
                break
            backbone = inner[0]
        return backbone

    @property
    def encoder_decoder(self) -> bool:
        return bool(self.core and self.core.config.is_encoder_decoder)

    @cached_property
    def causal(self) -> bool:
        """Whether it may predict each token from those before. One of the user's own making may."""
        if self.core is None:
            return True
        if self.core.base_model is self.core and not self.core.can_generate():  # it has no head
            causal = self.has_causal_attention
        else:
            causal = self.core.can_generate()
        return causal and not self.encoder_decoder

    @property
    def has_causal_attention(self) -> bool:
        """Whether it has a layer that tells transformers' attention functions that it is causal."""
        return bool(self.core) and any(getattr(m, "is_causal", False) for m in self.core.modules())

    @property
    def attention(self) -> str | None:
        """The name of the attention that it was loaded with."""
        return getattr(self.config, "_attn_implementation", None)

    @property
    def pad_token_id(self) -> int:
        """The token by which a classifier finds the end of a sample."""
        return max(getattr(self.config, "pad_token_id", None) or 0, 0)

    @property
    def context(self) -> int | None:
        """The most tokens in a sample that the model was made for."""
        unused = getattr(self._position_table, "padding_idx", None)  # RoBERTa counts on from it
        return self._positions - (0 if unused is None else unused + 1) or None

    @property
    def rope_limit(self) -> int | None:
        """The length past which a batch's highest position sets all its rotary frequencies."""
        rope = [getattr(self.config, name, None) for name in ("rope_parameters", "rope_scaling")]
        if not any(kind in str(rope) for kind in ("longrope", "dynamic")):
            return None
        listed = (r.get(_ORIGINAL_CONTEXT) for r in rope if r and "longrope" in str(r))
        return getattr(self.config, _ORIGINAL_CONTEXT, None) or next(listed, None) or self.context

    @property
    def has_position_table(self) -> bool:
        """Whether it looks positions up, and so cannot run past its context at all."""
        return self._position_table is not None

    @property
    def _positions(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", None)
        return max(positions, 0) if isinstance(positions, int) else 0

    @cached_property
    def _position_table(self) -> nn.Embedding | None:
        for layer in self.module.modules() if self._positions else ():
            if not isinstance(layer, nn.Embedding) or layer is self.embedding:
                continue
            if 0 <= layer.num_embeddings - self._positions <= 2:  # some have an offset
                return layer
        return None

    @property
    def stateful_layers(self) -> list[str]:
        """The kinds of layer that seem to carry state along the sequence."""
        decoder = self.core.get_decoder() if hasattr(self.core, "get_decoder") else None
        kinds = {type(layer).__name__ for layer in (decoder or self.module).modules()}
        return sorted(kind for kind in kinds if kind.endswith(_STATEFUL_LAYERS))

    @property
    def embedding(self) -> nn.Module:
        """The layer that embeds tokens. Under tensor parallelism it may be no nn.Embedding."""
        declared = None
        with contextlib.suppress(AttributeError, NotImplementedError):
            declared = self.core.get_input_embeddings()
        for layer in (self.module if declared is None else declared).modules():
            if isinstance(layer, nn.Embedding):
                return layer
        if isinstance(declared, nn.Module) and hasattr(declared, "weight"):
            return declared
        raise TypeError(
            f"cannot check {self.name}: it has no nn.Embedding for tokens\n"
            "hint: pass model=None, and keep the samples of a batch apart yourself"
        )

    @property
    def weight(self) -> torch.Tensor:
        """One of its weights, which stands for where and how all are held."""
        return cast(torch.Tensor, self.embedding.weight)

    @property
    def vocabulary(self) -> int:
        """The number of tokens that it can embed."""
        return int(getattr(self.embedding, "num_embeddings", None) or self.config.vocab_size)

    @property
    def circumstances(self) -> tuple[Any, ...]:
        """What chooses the kernels that it runs. A check holds while these do."""
        return id(self.module), self.weight.device, self.weight.dtype, self.attention

    def runs_on(self, device: torch.device | None) -> bool:
        """Report whether it has reached the device that it will train on, as far as is known."""
        if isinstance(self.module, FSDPModule | FullyShardedDataParallel):
            return not self.weight.is_meta  # it moves weights and inputs itself
        if not self.weight.numel() or self.weight.is_meta:
            return False
        return device is None or device.type == self.weight.device.type


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")  # without importing it
    return library is not None and isinstance(module, library.PreTrainedModel)


def _wrapped(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return [model.module]
    return [child for name, child in model.named_children() if name == "_orig_mod"]


def _parameters(module: nn.Module) -> tuple[frozenset[str], bool]:
    """Return the names of a module's arguments, and whether it takes any others."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    named = (p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return frozenset(named), any(p.kind is p.VAR_KEYWORD for p in parameters)

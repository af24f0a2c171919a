"""What Lockstep can tell about a model without running it."""

import contextlib
import inspect
from functools import cached_property
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from lockstep._upstream.torch.compiler import uncompiled
from lockstep._upstream.transformers import attention_implementation
from lockstep._upstream.transformers_loading import is_transformers_model

# How the class names of recurrent and convolutional layers end.
_STATEFUL_LAYERS = ("Mixer", "Conv1d", "DeltaNet", "Rglru", "RwkvSelfAttention", "LSTM", "GRU")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# A table of positions may have this many more rows than the model has positions, as OPT's does.
_MOST_SPARE_POSITIONS = 2


class ModelInfo:
    """A description of a model that looks through its wrappers.

    Attributes:
        module: The model without DDP and ``torch.compile``. Calling it neither waits for other
            ranks nor compiles anything.
        core: The outermost transformers model inside ``module``, or None if there is none.
        config: The configuration of the text part of ``core``, or None.
        name: The name by which messages refer to the model.
        inputs: The names of the arguments that the model's forward method declares.
        takes_kwargs: Whether the forward method also accepts other keyword arguments.
    """

    def __init__(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model is a {type(model).__name__}, not a torch.nn.Module\n"
                "hint: pass the model that will be given the batches, as from_pretrained returns it"
            )
        self.module = model = _unwrap(model)
        self.core: Any = next(filter(is_transformers_model, model.modules()), None)
        self.config: Any = self.core and self.core.config.get_text_config()
        self.name = type(self.core or model).__name__.removeprefix("FSDP")
        if hasattr(model, "peft_config"):
            self.name += " with its adapter"

        # A wrapper such as PEFT's passes the arguments that it does not name to the model inside.
        self.inputs, self.takes_kwargs = _forward_parameters(model)
        if self.core and self.takes_kwargs:
            named, self.takes_kwargs = _forward_parameters(self.core)
            self.inputs |= named

    @property
    def backbone(self) -> Any:
        """The part of ``core`` that turns tokens into hidden states, which every head calls."""
        backbone = self.core.base_model
        # Llama 4's base_model is the whole model. OPT's has a single child, which the head calls
        # directly. In both cases the backbone lies further inside.
        while backbone.can_generate() or len(list(backbone.children())) == 1:
            parts = filter(is_transformers_model, backbone.children())
            inner = [part for part in parts if part.config.get_text_config() is self.config]
            if not inner:
                break
            if not (backbone.can_generate() or _only_forwards(backbone, inner[0])):
                break
            backbone = inner[0]
        return backbone

    @property
    def encoder_decoder(self) -> bool:
        return bool(self.core and self.core.config.is_encoder_decoder)

    @cached_property
    def causal(self) -> bool:
        """Whether the model may predict each token from the tokens before it.

        A model that does not use transformers is assumed to do so.
        """
        if self.core is None:
            return True
        has_head = self.core.base_model is not self.core or self.core.can_generate()
        causal = self.core.can_generate() if has_head else self.has_causal_attention
        return causal and not self.encoder_decoder

    @property
    def has_causal_attention(self) -> bool:
        """Whether any layer tells transformers' attention functions that it is causal."""
        return bool(self.core) and any(getattr(m, "is_causal", False) for m in self.core.modules())

    @property
    def attention(self) -> str | None:
        """The name of the attention that a transformers model was loaded with, such as "sdpa"."""
        return attention_implementation(self.config) if self.core else None

    @property
    def pad_token_id(self) -> int:
        """The token to pad with. A classifier finds the end of a sample by this token."""
        return max(getattr(self.config, "pad_token_id", None) or 0, 0)

    @property
    def context(self) -> int | None:
        """The length of the longest sample that the model was made for, if its config says."""
        unused = 0 if self.positions_after is None else self.positions_after + 1
        return self._max_positions - unused or None

    @property
    def positions_after(self) -> int | None:
        """The pad token, if the model's positions start after that number, as RoBERTa's do."""
        return getattr(self._position_table, "padding_idx", None)

    @property
    def rope_limit(self) -> int | None:
        """The length beyond which a batch's highest position changes all its rotary frequencies.

        This is None unless the model uses LongRoPE or dynamic RoPE.
        """
        rope = [getattr(self.config, name, None) for name in ("rope_parameters", "rope_scaling")]
        if not any(kind in str(rope) for kind in ("longrope", "dynamic")):
            return None
        listed = (r.get(_ORIGINAL_CONTEXT) for r in rope if r and "longrope" in str(r))
        return getattr(self.config, _ORIGINAL_CONTEXT, None) or next(listed, None) or self.context

    @property
    def has_position_table(self) -> bool:
        """Whether the model looks positions up in a table, and so cannot run past its context."""
        return self._position_table is not None

    @property
    def _max_positions(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", None)
        return max(positions, 0) if isinstance(positions, int) else 0

    @cached_property
    def _position_table(self) -> nn.Embedding | None:
        for layer in self.module.modules() if self._max_positions else ():
            if not isinstance(layer, nn.Embedding) or layer is self.embedding:
                continue
            if 0 <= layer.num_embeddings - self._max_positions <= _MOST_SPARE_POSITIONS:
                return layer
        return None

    @property
    def stateful_layers(self) -> list[str]:
        """The class names of the layers that seem to carry state from one token to the next."""
        decoder = self.core.get_decoder() if hasattr(self.core, "get_decoder") else None
        kinds = {type(layer).__name__ for layer in (decoder or self.module).modules()}
        return sorted(kind for kind in kinds if kind.endswith(_STATEFUL_LAYERS))

    @property
    def embedding(self) -> nn.Module:
        """The layer that embeds tokens. Under tensor parallelism it may not be an nn.Embedding."""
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
        """The embedding's weight, whose device and dtype are taken to be those of the model."""
        return cast(torch.Tensor, self.embedding.weight)

    @property
    def vocabulary(self) -> int:
        """The number of different tokens that the model can embed."""
        return int(getattr(self.embedding, "num_embeddings", None) or self.config.vocab_size)

    @property
    def circumstances(self) -> tuple[Any, ...]:
        """The facts that choose the model's kernels. If one changes, the check must be repeated."""
        return id(self.module), self.weight.device, self.weight.dtype, self.attention

    def runs_on(self, device: torch.device | None) -> bool:
        """Report whether the model has its weights, and has them on the device that will train it.

        Args:
            device: That device, or None if it is not known.
        """
        if isinstance(self.module, FSDPModule | FullyShardedDataParallel):
            return not self.weight.is_meta  # FSDP moves the weights and the inputs by itself.
        if not self.weight.numel() or self.weight.is_meta:
            return False
        return device is None or device.type == self.weight.device.type


def _unwrap(model: nn.Module) -> nn.Module:
    """Remove DDP and ``torch.compile`` from around a model, in whichever order they wrap it."""
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    inner: Any = model.module if is_ddp else uncompiled(model)
    return model if inner is model else _unwrap(inner)


def _only_forwards(outer: nn.Module, inner: nn.Module) -> bool:
    """Report whether a module takes no argument that the module inside it lacks."""
    return _forward_parameters(outer)[0] <= _forward_parameters(inner)[0]


def _forward_parameters(module: nn.Module) -> tuple[frozenset[str], bool]:
    """Return the names of a module's arguments, and whether it also takes ``**kwargs``."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    named = (p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return frozenset(named), any(p.kind is p.VAR_KEYWORD for p in parameters)

"""Turns the attention of ``attention.py`` on for the length of a call with a packed batch.

A transformers model picks its attention by a name in its config, anew in each call. Changing
the name only while a packed batch runs leaves every other call, and all that is saved, alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lockstep._model.attention import OTHER, PACKED
from lockstep._model.info import ModelInfo, is_pretrained
from lockstep._model.samples import Samples
from lockstep._model.segments import SEGMENTS, Segments

_KEY = "lockstep_samples"  # the argument that takes the boundaries down to the layers

Call = tuple[tuple[Any, ...], dict[str, Any]]


class AttentionSwitch:
    """The hooks on a model. They are methods, so that a copy of the model has its own."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.enabled = False  # until the model is known to be exact with this attention
        self.takes_segments = False  # likewise
        self._own: str | None = None  # the attention to go back to
        self._owner: nn.Module | None = None  # whose call switched it on, and will switch back

    @classmethod
    def of(cls, model: ModelInfo) -> "AttentionSwitch":
        """Return the model's switch, installing one if it has none."""
        switch: AttentionSwitch = vars(model.core).get("_lockstep_attention") or cls(model.config)
        for module in model.module.modules():
            shares_config = vars(module).get("config") is model.config
            if "_lockstep_attention" in vars(module):
                continue
            if module is model.module or module is model.core:
                hook = switch._enter_model
            elif shares_config and is_pretrained(module):
                hook = switch._enter_backbone
            elif shares_config and hasattr(module, "is_causal"):
                hook = switch._enter_layer
            else:
                continue
            vars(module)["_lockstep_attention"] = switch
            module.register_forward_pre_hook(hook, with_kwargs=True)
            module.register_forward_hook(switch._leave, always_call=True)
        return switch

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Let other calls of the model run in the middle of this one."""
        if (owner := self._owner) is not None:
            self._switch_back()
        yield
        if owner is not None:
            self._switch_on(owner)

    def _enter_model(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Call:
        if _KEY not in kwargs and self._owner is not None:
            self._switch_back()  # after Ctrl-C, which runs no hooks
        return self._enter_backbone(module, args, kwargs)

    def _enter_backbone(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Call:
        if self.takes_segments and isinstance(kwargs.get(SEGMENTS), Segments):
            kwargs = {name: value for name, value in kwargs.items() if name != "seq_idx"}
            kwargs[_KEY] = kwargs.pop(SEGMENTS)
        elif _KEY not in kwargs and self._is_packed(kwargs):
            kwargs = {**kwargs, _KEY: Samples(kwargs["cu_seq_lens_q"], kwargs["max_length_q"])}
        return self._enter_layer(module, args, kwargs)

    def _enter_layer(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Call:
        """Activation checkpointing runs a layer again when the model's call is long over."""
        if _KEY in kwargs and self._owner is None:
            self._switch_on(module)
        return args, kwargs

    def _switch_on(self, owner: nn.Module) -> None:
        self._owner, self._own = owner, self.config._attn_implementation
        self.config._attn_implementation = PACKED.get(self._own or "eager", OTHER)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._owner is module:
            self._switch_back()

    def _switch_back(self) -> None:
        self._owner = None
        if self.config._attn_implementation in (*PACKED.values(), OTHER):
            self.config._attn_implementation = self._own

    def _is_packed(self, kwargs: dict[str, Any]) -> bool:
        return (
            self.enabled
            and self.config._attn_implementation in PACKED
            and kwargs.get("cu_seq_lens_q") is not None
            and kwargs.get("max_length_q") is not None
            and kwargs.get("attention_mask") is None
            and kwargs.get("use_cache") is False
            and not kwargs.get("output_attentions")
        )

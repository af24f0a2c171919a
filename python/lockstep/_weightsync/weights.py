"""Reads the ``send`` or ``receive`` argument of WeightSync, at first and then before each run."""

import fnmatch
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lockstep._weightsync import adapter_settings, adapters, zero
from lockstep._weightsync.adapter_settings import Layer, Settings
from lockstep._weightsync.layout import Layout
from lockstep._weightsync.owners import Owners, refuse_vllm
from lockstep._weightsync.pieces import Pieces, Weight, storage_of
from lockstep._weightsync.renaming import Renaming

Source = Module | Mapping[str, Any] | Callable[[], Mapping[str, Any]]

# What torch.compile, activation checkpointing and the first FSDP add to names.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")

_ZERO_RECEIVER = (
    "ZeRO-3 has partitioned it, and would go on computing with the copies that it has gathered\n"
    "hint: receive into a model that is not under ZeRO-3"
)


class Weights:
    """Keeps no views between runs, so that a model can free its memory.

    Attributes:
        source: The argument, without DistributedDataParallel or a DeepSpeed engine around it.
        model: The source, if that is a module.
        merges: Whether to read a PEFT model with its adapters merged.
        renames: Whether to read a transformers model as its checkpoint has it.
        layout: What ``describe`` found, and every run must find again.
        reads_settings: Whether adapters travel unmerged, so that their settings must agree.
        settings: The adapters' settings that the last ``read`` found.
    """

    def __init__(self, argument: str, source: Source | None, ignore: Sequence[str]) -> None:
        source = _unwrapped(source)
        self.model = source if isinstance(source, Module) else None
        self.merges = self.renames = self.reads_settings = False
        self.settings: Settings = {}
        self.layout = Layout()
        self._argument, self.source, self._ignore = argument, source, ignore
        self._owners: Owners | None = None
        self._renaming: Renaming | None = None

    def describe(self) -> Layout:
        self._renaming = None
        pieces = self._read(self._state())
        self.layout = pieces.layout()
        if self._argument == "receive":
            refuse_vllm(self.model.modules() if self.model is not None else ())
            memory = {n: storage_of(p.tensor) for n, w in pieces.weights.items() for p in w.pieces}
            del pieces
            if copies := [name for name, storage in memory.items() if storage.expired()]:
                raise ValueError(
                    f"{copies[0]} in receive= is a copy that is made for each call, so no model "
                    "would get what is received\nhint: return the parameters themselves"
                )
        return self.layout

    def read(self) -> Pieces:
        state = self._state()
        if self._owners and self._argument == "send" and state is self.source:
            self._owners.warn_if_unchanged(state)
        pieces = self._read(state)
        if (now := pieces.layout()) != self.layout:
            before, after = self.layout.entries, now.entries
            changed = (name for name in [*before, *after] if before.get(name) != after.get(name))
            raise RuntimeError(
                f"{next(changed, 'the tying of weights')} in {self._argument}= has come, gone, or "
                "changed its shape, dtype or sharding since the plan was made\n"
                "hint: make a new WeightSync on every rank"
            )
        if self.reads_settings:
            layers = self._adapted_layers(state)
            self.settings = adapter_settings.read(self._argument, layers, self.layout.entries)
        return pieces

    def _adapted_layers(self, state: Mapping[str, Any]) -> dict[str, Layer]:
        if self.model is not None:
            modules = self.model.named_modules(remove_duplicate=False)
            layers = {path: Layer(m) for path, m in modules if adapter_settings.has_settings(m)}
        else:
            layers = self._owners.adapted_layers(state) if self._owners else {}
        return {_WRAPPERS.sub("", path).rstrip("."): layer for path, layer in layers.items()}

    def _state(self) -> Mapping[str, Any]:
        if self.model is not None:
            # For a state dict, FSDP2 drops what it has gathered.
            return zero.with_parameters(self.model.state_dict(), self.model)
        source = self.source
        state = source() if callable(source) else {} if source is None else source
        if not isinstance(state, Mapping):
            raise TypeError(
                "expected a module, a state dict or a function that returns one, not "
                f"{type(state)}\nhint: wrap named_parameters() in dict()"
            )
        if state:
            self._owners = self._owners or Owners(self._argument, state)
            self._owners.check(state)
            if self.merges:
                adapters.refuse_unmerged(self._owners.parents)
        return state

    @torch.no_grad()
    def _read(self, state: Mapping[str, Any]) -> Pieces:
        weights = {}
        for key, value in state.items():
            name = _WRAPPERS.sub("", key)
            if not name.endswith("_extra_state") and not self._ignores(name):
                try:
                    if self._argument == "receive" and zero.is_partitioned(value):
                        raise ValueError(_ZERO_RECEIVER)
                    weights[name] = Weight.of(value)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None

        if self.model is not None and (self.merges or self.renames):
            modules = self.model.named_modules(remove_duplicate=False)
            paths: Any = {_WRAPPERS.sub("", path).rstrip("."): module for path, module in modules}
            if self.merges:
                weights = self._kept(adapters.merged(paths, weights))
            if self.renames:
                base = getattr(paths[""], "get_base_model", lambda: paths[""])()
                self._renaming = self._renaming or Renaming(base, weights)
                weights = self._kept(self._renaming.apply(weights))

        pieces = Pieces(weights)
        if self._argument == "receive":
            pieces.require_writable()
        return pieces

    def _ignores(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._ignore)

    def _kept(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        """A pattern may be written for any of a weight's names, since errors show the last."""
        return {name: weight for name, weight in weights.items() if not self._ignores(name)}


def _unwrapped(source: Source | None) -> Source | None:
    """Return the model inside DistributedDataParallel or a DeepSpeed engine."""
    inner: Any = getattr(source, "_orig_mod", source)
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", DistributedDataParallel)
    return inner.module if isinstance(inner, DistributedDataParallel | engine) else source

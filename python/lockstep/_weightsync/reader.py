"""Reads the ``send`` or ``receive`` argument of WeightSync: once to plan, and again in each run."""

import fnmatch
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lockstep._upstream import deepspeed, peft
from lockstep._upstream.torch.compiler import uncompiled
from lockstep._upstream.torch.model_weights import without_wrappers
from lockstep._weightsync import adapter_settings, adapters, zero
from lockstep._weightsync.adapter_settings import AdapterLayer, AdapterSettings
from lockstep._weightsync.layout import Layout
from lockstep._weightsync.owners import Owners, refuse_vllm
from lockstep._weightsync.renaming import Renaming
from lockstep._weightsync.views import LocalWeight, LocalWeights, storage_of

Source = Module | Mapping[str, Any] | Callable[[], Mapping[str, Any]]

_ZERO_RECEIVER = (
    "ZeRO-3 has partitioned it, and would go on computing with the copies that it has gathered\n"
    "hint: receive into a model that is not under ZeRO-3"
)


class WeightReader:
    """Reads one argument. It keeps no views between runs, so that a model can free its memory.

    The caller sets the first three attributes before ``describe``, to suit the receivers.

    Args:
        argument: "send" or "receive".
        source: The argument's value.
        ignore: Patterns for the names to leave out.

    Attributes:
        merge_adapters: Whether to read a PEFT model as if its adapters were merged.
        use_checkpoint_names: Whether to give a transformers model's weights the names and shapes
            that its checkpoint has.
        read_adapter_settings: Whether ``read`` fills in ``adapter_settings``.
        source: The argument, without DistributedDataParallel or a DeepSpeed engine around it.
        model: The source if it is a module, and otherwise None.
        layout: What ``describe`` found. Every ``read`` must find the same.
        adapter_settings: How the model applied its adapters at the last ``read``.
        is_unchanged_copy: Whether the last ``read`` found a dict that shares no memory with a model
            and has not changed since the ``read`` before. That is usually a mistake.
    """

    def __init__(self, argument: str, source: Source | None, ignore: Sequence[str]) -> None:
        self.merge_adapters = self.use_checkpoint_names = self.read_adapter_settings = False
        self.source = _unwrapped(source)
        self.model = self.source if isinstance(self.source, Module) else None
        self.layout = Layout()
        self.adapter_settings: AdapterSettings = {}
        self.is_unchanged_copy = False
        self._argument, self._ignore = argument, ignore
        self._owners: Owners | None = None
        self._renaming: Renaming | None = None

    def describe(self) -> Layout:
        """Find the layout that the plan will be made for."""
        self._renaming = None
        local = self._to_views(self._state_dict())
        self.layout = local.layout()
        if self._argument == "receive":
            refuse_vllm(self.model.modules() if self.model is not None else ())
            storages = {n: storage_of(v.tensor) for n, w in local.weights.items() for v in w.views}
            del local  # Memory that is freed now belonged to no model.
            if copies := [name for name, storage in storages.items() if storage.expired()]:
                raise ValueError(
                    f"{copies[0]} in receive= is a copy that is made for each call, so no model "
                    "would get what is received\nhint: return the parameters themselves"
                )
        return self.layout

    def read(self) -> LocalWeights:
        """Return views of the current weights, or raise if their layout has changed."""
        state = self._state_dict()
        if self._owners and self._argument == "send" and state is self.source:
            self.is_unchanged_copy = self._owners.is_unchanged_copy(state)
        local = self._to_views(state)
        if (layout := local.layout()) != self.layout:
            before, after = self.layout.entries, layout.entries
            changed = (name for name in [*before, *after] if before.get(name) != after.get(name))
            raise RuntimeError(
                f"{next(changed, 'the tying of weights')} in {self._argument}= has come, gone, or "
                "changed its shape, dtype or sharding since the plan was made\n"
                "hint: make a new WeightSync on every rank"
            )
        if self.read_adapter_settings:
            layers, names = self._adapter_layers(state), self.layout.entries
            self.adapter_settings = adapter_settings.read(self._argument, layers, names)
        return local

    def _adapter_layers(self, state: Mapping[str, Any]) -> dict[str, AdapterLayer]:
        if self.model is not None:
            modules = _modules_by_path(self.model).items()
            return {path: AdapterLayer(m) for path, m in modules if peft.has_adapters(m)}
        layers = self._owners.adapter_layers(state) if self._owners else {}
        return {without_wrappers(path): layer for path, layer in layers.items()}

    def _state_dict(self) -> Mapping[str, Any]:
        if self.model is not None:
            # state_dict() also makes FSDP2 drop the weights that it has gathered.
            return zero.with_parameters(self.model.state_dict(), self.model)
        if self.source is None:
            return {}
        state = self.source() if callable(self.source) else self.source
        if not isinstance(state, Mapping):
            raise TypeError(
                "expected a module, a state dict or a function that returns one, not "
                f"{type(state)}\nhint: wrap named_parameters() in dict()"
            )
        if state:
            self._owners = self._owners or Owners(self._argument, state)
            self._owners.refuse_stale(state)
            if self.merge_adapters:
                adapters.refuse_unmerged(self._owners.parents)
        return state

    @torch.no_grad()
    def _to_views(self, state: Mapping[str, Any]) -> LocalWeights:
        weights = {}
        for key, value in state.items():
            name = without_wrappers(key)
            if not name.endswith("_extra_state") and not self._ignores(name):
                try:
                    if self._argument == "receive" and deepspeed.is_partitioned(value):
                        raise ValueError(_ZERO_RECEIVER)
                    weights[name] = LocalWeight.of(value)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None

        # Merging and renaming change the names. An error shows the final name, so a pattern in
        # ignore may match the name at any stage.
        if self.model is not None and (self.merge_adapters or self.use_checkpoint_names):
            modules = _modules_by_path(self.model)
            if self.merge_adapters:
                weights = self._without_ignored(adapters.merged(modules, weights))
            if self.use_checkpoint_names:
                self._renaming = self._renaming or Renaming(peft.base_model(modules[""]), weights)
                weights = self._without_ignored(self._renaming.apply(weights))

        local = LocalWeights(weights)
        if self._argument == "receive":
            local.require_writable()
        return local

    def _ignores(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._ignore)

    def _without_ignored(self, weights: dict[str, LocalWeight]) -> dict[str, LocalWeight]:
        return {name: weight for name, weight in weights.items() if not self._ignores(name)}


def _modules_by_path(model: Module) -> dict[str, Module]:
    """Return all modules of a model. A wrapped module takes the place of its wrapper."""
    modules = model.named_modules(remove_duplicate=False)
    return {without_wrappers(path): module for path, module in modules}


def _unwrapped(source: Source | None) -> Source | None:
    """Return the model inside DistributedDataParallel or a DeepSpeed engine."""
    wrappers: list[type] = [DistributedDataParallel]
    if library := sys.modules.get("deepspeed"):
        wrappers.append(library.DeepSpeedEngine)
    inner = uncompiled(source)
    is_wrapped = isinstance(inner, tuple(wrappers))
    return inner.module if is_wrapped else source

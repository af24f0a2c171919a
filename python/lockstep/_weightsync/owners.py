"""Finds the modules whose memory a state dict shares, since they are what computes with it.

A state dict shares memory with its model until the model is moved, cast or offloaded, and FSDP2
computes with gathered copies. In both cases a sync would succeed and yet send old weights, or write
where no one reads. A tensor does not know its module, so all live modules are searched, once.
"""

import gc
import itertools
import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module

from lockstep._weightsync import adapter_settings, zero
from lockstep._weightsync.adapter_settings import Layer
from lockstep._weightsync.pieces import is_plain, storage_of
from lockstep.layouts import Slice

_HINT = "hint: pass the model, or a function that returns its state dict, in place of the dict"


class _Owner(NamedTuple):
    module: "weakref.ref[Module]"
    attribute: str
    storage: StorageWeakRef


class Owners:
    """Watches the dicts of one argument of WeightSync, and keeps no module or memory alive.

    Attributes:
        parents: The modules that an owner is a child of, such as the adapter around a layer.
    """

    def __init__(self, argument: str, state: Mapping[str, Any]) -> None:
        self._argument = argument
        # Module.state_dict() marks its result. Any other dict may well outlive its model.
        self._needs_model = hasattr(state, "_metadata")
        if self._needs_model:
            gc.collect()  # so that a model which is already garbage is not found, and then missed
        modules = _live_modules()
        sharded = [module for module in modules if isinstance(module, FSDPModule)]
        for module in sharded:
            module.reshard()  # or it would show its gathered weights

        _refuse_partitioned(argument, state, modules)
        stored = _stored(state)
        self._owners = [
            _Owner(weakref.ref(module), attribute, storage)
            for module in modules
            for attribute, tensor in _own_tensors(module)
            if (storage := _storage(tensor)) in stored
        ]
        owning = {id(owner.module()) for owner in self._owners}
        self._sharded = weakref.WeakSet(m for m in sharded if owning & {*map(id, m.modules())})
        self.parents = weakref.WeakSet(
            m for m in modules if owning & {*map(id, m._modules.values())}
        )
        self._adapted = weakref.WeakSet(filter(adapter_settings.has_settings, modules))
        if argument == "receive":
            refuse_vllm(owner.module() for owner in self._owners)
        self._stamp: list[tuple[int, int]] | None = None

    def check(self, state: Mapping[str, Any]) -> None:
        """Raise if the dict has memory that its model has given up."""
        for sharded in self._sharded:
            sharded.reshard()
        stored = _stored(state)
        for index, owner in enumerate(self._owners):
            module = owner.module()
            now = None if module is None else _storage(getattr(module, owner.attribute, None))
            if now is not None and now in stored:
                self._owners[index] = owner._replace(storage=now)
            elif owner.storage in stored and (module is not None or self._needs_model):
                raise RuntimeError(
                    f"the state dict in {self._argument}= is stale: its model has replaced "
                    f"{stored[owner.storage]}, as moving, casting or offloading it does\n{_HINT}"
                )

    def adapted_layers(self, state: Mapping[str, Any]) -> dict[str, Layer]:
        """Return the PEFT layers whose adapters are in the dict, by their paths in the dict."""
        names: dict[Any, list[str]] = {}
        for name, value in state.items() if self._adapted else ():
            for address in filter(None, map(_address, _tensors(value))):
                names.setdefault(address, []).append(name)
        layers = {}
        for module in self._adapted:
            renamed: dict[str, str] = {}
            for own_name, parameter in module.named_parameters():
                child, *inner = own_name.split(".")  # such as lora_A.default.weight
                for name in names.get(_address(parameter), []) if child != "base_layer" else ():
                    path, found, rest = name.rpartition(f".{child}")
                    if found:
                        layers[path] = Layer(module, renamed)
                    if found and inner and f".{inner[0]}." not in f"{rest}.":
                        renamed.setdefault(inner[0], rest.removesuffix(".weight").lstrip("."))
        return layers

    def warn_if_unchanged(self, state: Mapping[str, Any]) -> None:
        tensors = [] if self._owners else [t for value in state.values() for t in _tensors(value)]
        stamp = [(id(t), 0 if t.is_inference() else t._version) for t in tensors]
        if stamp and stamp == self._stamp:
            warnings.warn(
                "the tensors in send= share memory with no model and have not changed since the "
                f"last run, so the same weights are sent again\n{_HINT}",
                stacklevel=9,
            )
        self._stamp = stamp


def refuse_vllm(modules: Iterable[Module | None]) -> None:
    """Raise if vLLM computes with these, in a release whose loader can place weights for us."""
    if "vllm.model_executor.model_loader.reload.plan" in sys.modules and any(
        kind.__module__.startswith("vllm.") for module in modules for kind in type(module).__mro__
    ):
        raise ValueError(
            "receive= has the weights of a vLLM model, which reorders some of them without "
            "changing their names or shapes\nhint: pass receive=lockstep.layouts.vllm(model)"
        )


def _refuse_partitioned(argument: str, state: Mapping[str, Any], modules: list[Module]) -> None:
    """Raise if the dict has the empty tensors that ``state_dict()`` gives under ZeRO-3."""
    parameters = (parameter for module in modules for parameter in module._parameters.values())
    emptied = {storage_of(p) for p in parameters if p is not None and zero.is_partitioned(p)}
    for name, value in state.items() if emptied else ():
        empty = type(value) is torch.Tensor and value.shape == (0,)
        if empty and storage_of(value) in emptied:
            raise ValueError(
                f"{name} in {argument}= is empty, because ZeRO-3 has partitioned the model\n"
                "hint: pass the model itself, or dict(model.named_parameters())"
            )


def _live_modules() -> list[Module]:
    frozen = gc.get_freeze_count()  # vLLM freezes its heap, which hides it
    gc.unfreeze()
    objects = gc.get_objects()
    if frozen:
        gc.freeze()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Module)}
    modules = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    return [module for module in modules if "_modules" in vars(module)]  # which are initialized


def _own_tensors(module: Module) -> list[tuple[str, Any]]:
    return [*module._parameters.items(), *module._buffers.items()]


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    if isinstance(value, DTensor):
        return [value, value._local_tensor]  # each counts its own changes
    value = value.tensor if isinstance(value, Slice) else value
    return [value] if isinstance(value, torch.Tensor) else []


def _stored(state: Mapping[str, Any]) -> dict[StorageWeakRef, str]:
    return {
        storage: name
        for name, value in state.items()
        for tensor in _tensors(value)
        if (storage := _storage(tensor))
    }


def _address(tensor: Any) -> tuple[StorageWeakRef, int] | None:
    """Tell apart even the parameters that share one flat buffer."""
    storage = _storage(tensor)
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return None if storage is None else (storage, int(local.storage_offset()))


def _storage(tensor: Any) -> StorageWeakRef | None:
    if zero.is_partitioned(tensor):
        tensor = tensor.ds_tensor
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if not isinstance(local, torch.Tensor) or torch.nn.parameter.is_lazy(local):
        return None
    return storage_of(local) if is_plain(local) and local.numel() else None

"""Finds the modules that own the memory of a state dict, and checks that they still own it.

A state dict shares memory with its model until the model is moved, cast or offloaded. FSDP2 also
computes with gathered copies of the weights in the dict. In both cases a sync would succeed, and
yet would send old weights or write to memory that no model reads. Only the model can tell.

None of this is needed, and none of it runs, when WeightSync is given the model itself.
"""

import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module

from lockstep._upstream import deepspeed, peft, vllm
from lockstep._upstream.torch import model_weights
from lockstep._upstream.torch.distributed import local_tensor
from lockstep._weightsync.adapter_settings import AdapterLayer
from lockstep._weightsync.slices import Slice
from lockstep._weightsync.views import is_plain, storage_of

PASS_THE_MODEL = (
    "hint: pass the model, or a function that returns its state dict, in place of the dict"
)


class _Owner(NamedTuple):
    """A module's parameter or buffer, with the memory that it had at the last check."""

    module: "weakref.ref[Module]"
    attribute: str
    storage: StorageWeakRef


class Owners:
    """The modules behind one argument of WeightSync. It keeps no module or memory alive.

    Attributes:
        parents: The modules that have an owner as a child, such as the adapter around a layer.
    """

    def __init__(self, argument: str, state: Mapping[str, Any]) -> None:
        self._argument = argument
        # A model's own state dict is stale once the model is gone. A dict that the user has put
        # together may outlive the modules that its tensors came from.
        self._needs_model = model_weights.is_from_state_dict_method(state)
        if self._needs_model:
            gc.collect()  # Otherwise an unreachable model could be found now, and be gone later.
        modules = model_weights.live_modules()
        sharded = [module for module in modules if isinstance(module, FSDPModule)]
        for module in sharded:
            module.reshard()  # Otherwise its parameters could be the gathered copies.

        _refuse_partitioned(argument, state, modules)
        names = _names_by_storage(state)
        self._owners = [
            _Owner(weakref.ref(module), attribute, storage)
            for module in modules
            for attribute, tensor in model_weights.own_tensors(module)
            if (storage := _storage(tensor)) in names
        ]
        owning = {id(owner.module()) for owner in self._owners}
        self._sharded = weakref.WeakSet(m for m in sharded if owning & {*map(id, m.modules())})
        self.parents = weakref.WeakSet(m for m in modules if owning & {*map(id, m.children())})
        self._adapter_layers = weakref.WeakSet(filter(peft.has_adapters, modules))
        if argument == "receive":
            refuse_vllm(owner.module() for owner in self._owners)
        self._versions: list[tuple[int, int]] = []

    def refuse_stale(self, state: Mapping[str, Any]) -> None:
        """Make FSDP2 drop its gathered weights, and raise if a model has left the dict's memory."""
        for sharded in self._sharded:
            sharded.reshard()
        names = _names_by_storage(state)
        for index, owner in enumerate(self._owners):
            module = owner.module()
            current = None if module is None else _storage(getattr(module, owner.attribute, None))
            if current is not None and current in names:
                self._owners[index] = owner._replace(storage=current)
            elif owner.storage in names and (module is not None or self._needs_model):
                raise RuntimeError(
                    f"the state dict in {self._argument}= is stale: its model has replaced "
                    f"{names[owner.storage]}, as moving, casting or offloading it does\n"
                    f"{PASS_THE_MODEL}"
                )

    def adapter_layers(self, state: Mapping[str, Any]) -> dict[str, AdapterLayer]:
        """Return the PEFT layers whose adapters are in the dict, by their paths in the dict."""
        if not self._adapter_layers:
            return {}
        names_by_address: dict[Any, list[str]] = {}
        for name, value in state.items():
            for address in filter(None, map(_address, _tensors(value))):
                names_by_address.setdefault(address, []).append(name)

        layers = {}
        for module in self._adapter_layers:
            names_in_dict: dict[str, str] = {}
            for own_name, parameter in module.named_parameters():
                child, *inner = own_name.split(".")  # such as lora_A, and [default, weight]
                if child == peft.BASE_LAYER:
                    continue
                for name in names_by_address.get(_address(parameter), []):
                    path, found, rest = name.rpartition(f".{child}")
                    if not found:
                        continue
                    layers[path] = AdapterLayer(module, names_in_dict)
                    if inner and f".{inner[0]}." not in f"{rest}.":
                        names_in_dict.setdefault(inner[0], rest.removesuffix(".weight").lstrip("."))
        return layers

    def is_unchanged_copy(self, state: Mapping[str, Any]) -> bool:
        """Report whether the dict belongs to no model, and is as it was at the last call."""
        if self._owners:
            return False
        tensors = [tensor for value in state.values() for tensor in _tensors(value)]
        before, self._versions = (
            self._versions,
            [(id(t), model_weights.version(t)) for t in tensors],
        )
        return bool(before) and before == self._versions


def refuse_vllm(modules: Iterable[Module | None]) -> None:
    """Raise if any of these modules is vLLM's, in a release that ``layouts.vllm`` supports."""
    if any(map(vllm.is_vllm_module, modules)) and vllm.has_reloading():
        raise ValueError(
            "receive= has the weights of a vLLM model, which reorders some of them without "
            "changing their names or shapes\nhint: pass receive=lockstep.layouts.vllm(model)"
        )


def _refuse_partitioned(argument: str, state: Mapping[str, Any], modules: list[Module]) -> None:
    """Raise if the dict has the empty tensors that ``state_dict()`` returns under ZeRO-3."""
    tensors = (tensor for module in modules for _, tensor in model_weights.own_tensors(module))
    emptied = {storage_of(tensor) for tensor in tensors if deepspeed.is_partitioned(tensor)}
    for name, value in state.items() if emptied else ():
        is_empty = type(value) is torch.Tensor and value.shape == (0,)
        if is_empty and storage_of(value) in emptied:
            raise ValueError(
                f"{name} in {argument}= is empty, because ZeRO-3 has partitioned the model\n"
                "hint: pass the model itself, or dict(model.named_parameters())"
            )


def _tensors(value: Any) -> list[torch.Tensor]:
    """Return the tensors in one value of a state dict."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    if isinstance(value, DTensor):
        return [value, local_tensor(value)]  # The two count their changes separately.
    value = value.tensor if isinstance(value, Slice) else value
    return [value] if isinstance(value, torch.Tensor) else []


def _names_by_storage(state: Mapping[str, Any]) -> dict[StorageWeakRef, str]:
    return {
        storage: name
        for name, value in state.items()
        for tensor in _tensors(value)
        if (storage := _storage(tensor))
    }


def _address(tensor: Any) -> tuple[StorageWeakRef, int] | None:
    """Return a key for a tensor's memory that differs even between parts of one flat buffer."""
    storage = _storage(tensor)
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    return None if storage is None else (storage, int(local.storage_offset()))


def _storage(tensor: Any) -> StorageWeakRef | None:
    """Return the storage that holds this rank's elements of a tensor, or None if there is none."""
    if deepspeed.is_partitioned(tensor):
        tensor = deepspeed.stored_partition(tensor)
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    if not isinstance(local, torch.Tensor) or torch.nn.parameter.is_lazy(local):
        return None
    return storage_of(local) if is_plain(local) and local.numel() else None

"""Notices state dicts that no longer follow their model.

A module's state dict shares memory with its parameters, until the module is moved, cast or
offloaded. After that a sync would succeed and yet send old weights, or write where no one reads.
The sign is that the dict has become the only owner of the memory.
"""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

_HINT = "hint: pass the model, or a function that returns its state dict, in place of the dict"


class StaleCheck:
    """Watches one argument of WeightSync. Modules and functions cannot go stale."""

    def __init__(self, argument: str, source: object) -> None:
        self._argument = argument
        self._state: Mapping[str, Any] = source if isinstance(source, Mapping) else {}
        # Module.state_dict() marks its result. Any other dict may well own its tensors.
        self._followed = _shared(self._state) if hasattr(source, "_metadata") else set()
        self._stamp: list[tuple[int, int]] | None = None

    def check(self) -> None:
        shared = _shared(self._state)
        if lost := sorted(self._followed - shared):
            raise RuntimeError(
                f"the state dict in {self._argument}= is stale: its model has replaced {lost[0]}, "
                f"as moving, casting or offloading a model does\n{_HINT}"
            )
        tensors = [value for value in self._state.values() if isinstance(value, torch.Tensor)]
        if self._argument != "send" or shared or not tensors:
            return
        stamp = [(id(t), 0 if t.is_inference() else t._version) for t in tensors]
        if stamp == self._stamp:
            warnings.warn(
                "the tensors in send= share memory with no model and have not changed since the "
                f"last run, so the same weights are sent again\n{_HINT}",
                stacklevel=5,
            )
        self._stamp = stamp


def _shared(state: Mapping[str, Any]) -> set[str]:
    """Return the names of parameters, and of tensors whose memory is also used outside the dict."""
    if not state or not hasattr(torch._C, "_storage_Use_Count"):
        return set(state)
    names = {name for name, value in state.items() if isinstance(value, torch.nn.Parameter)}
    tensors = {}
    for name, value in state.items():
        local = value._local_tensor if isinstance(value, DTensor) else value
        if type(local) is torch.Tensor and local.layout == torch.strided and local.numel():
            tensors[name] = local
    inside = Counter(
        t.untyped_storage()._cdata for t in {id(t): t for t in tensors.values()}.values()
    )
    overhead = _owners(torch.empty(1)) - 1
    return names | {
        name
        for name, tensor in tensors.items()
        if _owners(tensor) - overhead > inside[tensor.untyped_storage()._cdata]
    }


def _owners(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)

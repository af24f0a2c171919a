"""Tensors that stand for Python objects in a compiled graph.

The compiler specializes a graph on each Python value that the traced code reads, but not on the
values in a tensor. A *handle* is a tensor on the CPU that holds the number of an object. The object
lives for as long as any tensor shares the handle's memory, so a handle that autograd has saved
keeps its object until the backward pass has run or the graph is dropped.
"""

import itertools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.bounds import outside_inference_mode
from lockstep._upstream.torch.modules import all_modules, children_table


class _Memory(bytearray):
    """The memory of a handle, which owns the handle's object."""

    value: Any


_numbers = itertools.count()
_memories = weakref.WeakValueDictionary[int, _Memory]()


@outside_inference_mode
def handle_for(value: Any) -> Tensor:
    """Return a new handle for an object.

    The object must not refer to the handle. The garbage collector cannot see through a tensor's
    memory, so it would never free the two.
    """
    number = next(_numbers)
    memory = _Memory(number.to_bytes(torch.int64.itemsize, sys.byteorder))
    memory.value, _memories[number] = value, memory
    # The handle has one dimension, because the compiler may move a scalar to the GPU.
    return torch.frombuffer(memory, dtype=torch.int64)


def value_of(handle: Tensor) -> Any:
    """Return a handle's object, or None if this tensor is a copy that has outlived the handle."""
    memory = _memories.get(int(handle))
    return None if memory is None else memory.value


class ModuleHandle:
    """A module's handle, which the module holds. A copy of the module gets a handle of its own.

    Layers that are compiled one by one share a graph, so the graph cannot refer to any one of them.

    Attributes:
        tensor: The handle, whose object is a weak reference to the module.
    """

    def __init__(self, module: nn.Module) -> None:
        self.tensor = handle_for(weakref.ref(module))

    def __reduce__(self) -> tuple[Any, ...]:
        module = value_of(self.tensor)()
        return (type(None), ()) if module is None else (ModuleHandle, (module,))


def give_handles(model: nn.Module) -> None:
    """Give a handle to each of a model's modules that has children, as any attention module has."""
    for module in all_modules(model):
        if children_table(module) and vars(module).get("_lockstep_handle") is None:
            vars(module)["_lockstep_handle"] = ModuleHandle(module)


def module_handle(module: nn.Module) -> Tensor | None:
    """Return a module's handle, or None if it has none. The compiler can trace this function."""
    handle: ModuleHandle | None = getattr(module, "_lockstep_handle", None)
    return None if handle is None else handle.tensor

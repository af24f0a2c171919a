"""Measures the memory that tensors hold on a device."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lockstep._offload.tensor.offloaded import OffloadedTensor
from lockstep._upstream.torch.write_tracing import TorchDispatchMode, tensor_arguments

# The functions of a device's module, such as torch.cuda, that report on its caching allocator.
_ALLOCATOR = (
    *("memory_stats", "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"),
    *("memory_reserved", "mem_get_info", "synchronize"),
)


class Meter(Protocol):
    """A running measurement."""

    @property
    def level(self) -> int:
        """The bytes that tensors hold now, counted from an arbitrary zero."""

    @property
    def peak(self) -> int:
        """The most bytes that tensors have held beyond those at the start of the measurement."""


@cache
def allocator_of(device: torch.device) -> Any:
    """Return a module such as ``torch.cuda`` if the device's allocator keeps statistics."""
    module: Any = getattr(torch, device.type, None)
    if not all(hasattr(module, name) for name in _ALLOCATOR):
        return None
    try:
        module.memory_stats(device), module.mem_get_info(device)
    except RuntimeError:  # A pluggable allocator has no statistics, and some cards report nothing.
        return None
    return module


@contextlib.contextmanager
def measuring(device: torch.device) -> Iterator[Meter]:
    """Measure a block. On a GPU this resets the allocator's peak, which is the only way."""
    if allocator_of(device):
        yield _AllocatorMeter(device)
    else:
        with TensorCounter(device) as counter:
            yield counter


def bytes_of(tensors: Iterable[Tensor], device: torch.device) -> int:
    """Return the bytes that some tensors hold on a device. Shared storage counts once."""
    storages = (_storage(local(tensor), device) for tensor in tensors)
    return sum({id(s): s.nbytes() for s in list(storages) if s is not None}.values())


def local(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this rank holds."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_in_memory(tensor: Tensor) -> bool:
    """Report whether a tensor is not offloaded. The budget of offloading covers those that are."""
    return not isinstance(tensor, OffloadedTensor)


def _storage(tensor: Tensor, device: torch.device) -> torch.UntypedStorage | None:
    is_here = tensor.device.type == device.type and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_here and is_in_memory(tensor) else None


class _AllocatorMeter:
    """Reads the statistics of a caching allocator, which does not wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._allocator = device, allocator_of(device)
        self._allocator.reset_peak_memory_stats(device)
        self._start: int = self._allocator.memory_allocated(device)

    @property
    def level(self) -> int:
        # The allocated bytes are rounded up by as much as a MiB for each tensor, which would look
        # like attention scores in a small probe. Not every allocator counts the requested bytes.
        statistics = self._allocator.memory_stats(self._device)
        requested = statistics.get("requested_bytes.all.current")
        return int(requested or statistics["allocated_bytes.all.current"])

    @property
    def peak(self) -> int:
        return max(int(self._allocator.max_memory_allocated(self._device)) - self._start, 0)


class TensorCounter(TorchDispatchMode):
    """Counts the storage that operators return, for a device whose allocator keeps no statistics.

    The count misses the scratch memory that a kernel frees before it returns.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.level = self.peak = 0
        self._device = device
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # DTensor then calls the operators on its local tensors.
            return NotImplemented
        result = func(*args, **kwargs or {})
        for output in result if isinstance(result, tuple | list) else [result]:
            storage = _storage(output, self._device) if type(output) is Tensor else None
            if storage is not None and id(storage) not in self._live:
                inputs = tensor_arguments(args, kwargs)
                if not any(storage is _storage(tensor, self._device) for tensor in inputs):
                    self._add(storage)
        return result

    def _add(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def remove(_: object) -> None:
            self.level -= size
            del self._live[key]

        self._live[key] = weakref.ref(storage, remove)
        self.level += size
        self.peak = max(self.peak, self.level)

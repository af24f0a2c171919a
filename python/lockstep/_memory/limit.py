"""Finds the memory that one batch may use."""

import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from lockstep._distributed import gather
from lockstep._errors import InputError
from lockstep._memory.host import (
    available_memory,
    keep_large_tensors_off_the_heap,
    unmaps_freed_tensors,
)
from lockstep._memory.meters import allocator_of, bytes_of, is_in_memory, local
from lockstep._memory.offloaded import offloaded_bytes
from lockstep._memory.optimizers import OptimizerMemory
from lockstep._offload.training.parameter import find_training_source
from lockstep._planner import bytes_in

_MIB, _GIB = 2**20, 2**30
# What a GPU may yet need outside torch's allocator, for NCCL's buffers and for kernels.
_OUTSIDE_ALLOCATOR = _GIB // 2
# The part of the room that a batch may plan to use. Of a device's free memory, the rest is for
# fragmentation, and on a host also for other processes. Of memory=, the rest is for what no probe
# shows: scratch memory inside kernels, masks, and the step's own batches.
_OF_A_FREE_GPU, _OF_A_FREE_HOST, _OF_A_LIMIT = 0.85, 0.6, 0.95
# A CPU's attention has masks that grow faster than the tokens. Its heap also keeps freed tensors
# resident, unless it is told to unmap them. In runs of a Qwen3 of width 256, the masks added up to
# 10% to the memory of a batch, and the heap up to 30%.
_OF_A_LIMIT_ON_A_CPU, _OF_A_LIMIT_ON_A_HEAP = 0.85, 0.65
# What a process on a CPU comes to hold beside its tensors, such as modules that are imported late,
# the pages of kernels' code, and each thread's buffers for matrix products. It was measured in the
# same runs, and takes at most a third of a small limit.
_BESIDE_TENSORS, _FOR_A_THREAD, _MOST_BESIDE_TENSORS = 88 * _MIB, 8 * _MIB, 1 / 3


class Room(NamedTuple):
    """How the limit is divided, in bytes.

    Attributes:
        budget: What one batch may use. It is negative if the fixed part leaves no room.
        limit: The user's limit, or else what the process holds and what is free.
        fixed: The weights, the gradients, the optimizer's state, and all else that stays.
        scratch: What the optimizer needs beside the fixed part during its step.
    """

    budget: int
    limit: int
    fixed: int
    scratch: int

    def __str__(self) -> str:
        limit, fixed = size_text(self.limit), size_text(self.fixed)
        return f"{limit}, of which {fixed} is for the model and its optimizer"


class Limit:
    """The limit on the memory of one rank. All ranks of the group construct it together.

    Args:
        model: The model that is trained.
        memory: The user's limit as a number of bytes or a size, or None for what is free.
        optimizer: The optimizer, in any wrappers, or None.
        device: The device that computes.
        group: The ranks that train together.
        others: Other models on the device, such as a reference model.
        is_compiled: Whether the model runs under ``torch.compile``.

    Attributes:
        memory: The user's limit in bytes, or None.
        is_measurable: Whether the memory of a batch can be measured and compared with a limit.
        is_offloaded: Whether the model is offloaded for training.
    """

    def __init__(
        self,
        model: nn.Module,
        memory: int | str | None,
        optimizer: Any,
        device: torch.device,
        group: "dist.ProcessGroup | None",
        others: Sequence[nn.Module],
        is_compiled: bool,
    ) -> None:
        self.memory = None if memory is None else bytes_in("memory", memory)
        if memory is not None and device.type == "cpu":
            keep_large_tensors_off_the_heap()
        self._model, self._others = model, others
        self.is_offloaded = find_training_source(model) is not None
        self._optimizer = OptimizerMemory(optimizer, device)
        self._device, self._allocator = device, allocator_of(device)
        self._group, self._has_ranks = group, group is not None and group.size() > 1
        places = gather(place := self._place(), group)
        self._sharers = places.count(place)

        # Counting tensors turns torch.compile off, and only a host's free memory is known. In other
        # cases, tensors are counted only if the user has set a limit.
        is_counted = device.type == "cpu" and not is_compiled
        is_counted |= device.type in ("cpu", "mps", "meta") and memory is not None
        devices = {p.device for p in model.parameters() if p.device.type == device.type}
        self.is_measurable = bool(self._allocator or is_counted) and len(devices) <= 1
        if memory is not None and not self.is_measurable:
            where = f"{len(devices)} devices" if len(devices) > 1 else f"a {device.type} device"
            raise InputError(
                f"memory cannot be measured for a model on {where}",
                "pass max_tokens instead of memory",
                ["memory", "max_tokens"],
            )

    @property
    def may_keep_layers(self) -> bool:
        """Whether spare memory may go to layers that the user has turned checkpointing on for.

        A user who offloads has said how much memory to use, so free memory does not count as spare.
        """
        return self.memory is not None or not self.is_offloaded

    def room(self) -> Room:
        """Divide the limit, given what the process holds now. Call this between batches."""
        pending, scratch = self._optimizer.needs()
        held = self._held()
        if not self._allocator:  # An allocator has counted the arenas already.
            pending += offloaded_bytes([self._model, *self._others], self._device)
        fixed = held + self.missing_gradients() + pending
        limit = self.memory or held + self._free()
        if self.memory and self._allocator:
            limit = min(limit, held + self._free())
        elif self.memory and self._device.type == "cpu":
            beside = _BESIDE_TENSORS + _FOR_A_THREAD * torch.get_num_threads()
            fixed += min(beside, int(limit * _MOST_BESIDE_TENSORS))
        return Room(int((limit - fixed) * self._share), limit, fixed, scratch)

    def least_room(self) -> Room:
        """Return the room of the rank that has the least. All ranks call this together."""
        rooms: list[Room] = gather(self.room(), self._group)
        return min(rooms)._replace(scratch=max(room.scratch for room in rooms))

    def refuse_unless_fits(self, room: Room, batch: int = 0) -> None:
        """Raise if the user's limit cannot hold the optimizer's step, or a batch of some bytes."""
        needed = room.fixed + max(room.scratch, int(batch / self._share))
        if self.memory is None or needed <= self.memory:
            return
        rest = "the optimizer's step" if room.scratch >= batch else "the smallest batch"
        hint = "raise memory, or train with LoRA, a fused or 8-bit optimizer, or FSDP on more ranks"
        if self.is_offloaded:
            hint = "raise memory, or offload the model with a lower budget and a directory"
        raise InputError(
            f"memory is {size_text(self.memory)}, but training needs at least {size_text(needed)}: "
            f"{size_text(room.fixed)} for the model, its gradients and its optimizer, "
            f"and {size_text(needed - room.fixed)} for {rest}",
            hint,
            ["memory"],
        )

    @property
    def _share(self) -> float:
        """The part of the room that a batch may plan to use."""
        if self.memory is None:
            return _OF_A_FREE_GPU if self._allocator else _OF_A_FREE_HOST
        if self._device.type != "cpu":
            return _OF_A_LIMIT
        return _OF_A_LIMIT_ON_A_CPU if unmaps_freed_tensors() else _OF_A_LIMIT_ON_A_HEAP

    def _place(self) -> tuple[str, str]:
        """Return a name that is equal for the ranks that share a device's memory."""
        if self._device.type == "cuda":
            return socket.gethostname(), str(torch.cuda.get_device_properties(self._device).uuid)
        return socket.gethostname(), str(self._device if self._allocator else self._device.type)

    def _held(self) -> int:
        if self._allocator:
            return int(self._allocator.memory_allocated(self._device))
        models = self._model, *self._others
        tensors = [t for model in models for t in (*model.parameters(), *model.buffers())]
        gradients = [p.grad for p in self._parameters() if p.grad is not None]
        held = bytes_of([*tensors, *gradients, *self._optimizer.tensors()], self._device)
        # DDP's buckets and ZeRO's gradients are out of reach. They are as large as the gradients.
        return held + self._has_ranks * self._gradient_bytes(self._parameters())

    def missing_gradients(self) -> int:
        """Return the bytes of the gradients that are yet to be allocated."""
        if self._optimizer.holds_gradients:
            return 0
        return self._gradient_bytes([p for p in self._parameters() if p.grad is None])

    def _parameters(self) -> list[nn.Parameter]:
        return list(filter(is_in_memory, self._model.parameters()))

    def _gradient_bytes(self, parameters: list[nn.Parameter]) -> int:
        here = (p for p in parameters if p.requires_grad and p.device.type == self._device.type)
        return sum(local(p).numel() * p.element_size() for p in here)

    def _free(self) -> int:
        """Return the bytes that this rank can still get for tensors."""
        if not self._allocator:
            return available_memory() // self._sharers
        free, total = self._allocator.mem_get_info(self._device)
        reserved = self._allocator.memory_reserved(self._device)
        most = reserved + free // self._sharers - _OUTSIDE_ALLOCATOR
        if self._device.type == "cuda":
            most = min(most, total * torch.cuda.get_per_process_memory_fraction(self._device.index))
        return int(most - self._held())


def size_text(count: int) -> str:
    """Return a number of bytes in a unit that suits it."""
    if count < _MIB:
        return f"{count:,} bytes"
    unit, name = (_GIB, "GiB") if count >= _GIB else (_MIB, "MiB")
    return f"{count / unit:,.1f} {name}"

"""Works out which parts of a DeepSpeed ZeRO-3 parameter this rank has.

ZeRO-3 flattens a parameter, pads it, and gives each rank an equal range of it as ``ds_tensor``. The
parameter itself has the shape (0,) unless it is gathered. A range of a flattened tensor is a few
boxes of that tensor, so a rank can send its partition as it is, and nothing has to be gathered.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from lockstep._weightsync.layout import Box, Index
from lockstep.layouts import Slice


def is_partitioned(value: object) -> bool:
    return isinstance(value, torch.Tensor) and getattr(value, "ds_tensor", None) is not None


def shape_of(tensor: Any) -> Index:
    """Return the whole shape of any tensor, whether or not it is partitioned."""
    return tuple(tensor.ds_shape if is_partitioned(tensor) else tensor.shape)


def with_parameters(state: Mapping[str, Any], model: Module) -> Mapping[str, Any]:
    """Put the partitioned parameters back into a state dict, which has only empty stand-ins."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {**state, **{name: p for name, p in parameters if is_partitioned(p) and name in state}}


def slices_of(parameter: Any) -> list[Slice]:
    """Return views of this rank's partition, without its padding."""
    shape, (first, values) = shape_of(parameter), _partition(parameter)
    boxes = list(_boxes(shape, first, first + len(values)))
    runs = values.split([math.prod(box.size) for box in boxes])
    return [Slice(run.view(b.size), shape, b.start) for b, run in zip(boxes, runs, strict=True)]


def gathered(parameter: Any) -> torch.Tensor:
    """Return a copy of a whole parameter. The ranks that share it call this together.

    DeepSpeed's own gather would release the parameter afterwards, even if DeepSpeed has prefetched
    it or means to keep it.
    """
    group, (_, values) = parameter.ds_process_group, _partition(parameter)
    padded: torch.Tensor = parameter.new_zeros(group.size(), parameter.ds_tensor.ds_numel)
    own = torch.zeros_like(padded[0])
    own[: len(values)] = values
    dist.all_gather(list(padded), own, group)
    return padded.flatten()[: parameter.ds_numel].view(shape_of(parameter))


def _partition(parameter: Any) -> tuple[int, torch.Tensor]:
    """Return the flat index of this rank's first element, and this rank's elements."""
    group, stored = parameter.ds_process_group, parameter.ds_tensor
    if stored.final_location == "nvme" or hasattr(stored, "ds_quant_scale"):
        raise ValueError(
            "ZeRO-3 keeps its partition on NVMe or quantized, so the partition cannot be read\n"
            'hint: give offload_param the device "cpu", and turn '
            "zero_quantized_nontrainable_weights off"
        )
    length = -(-parameter.ds_numel // group.size())
    if stored.numel() != length:
        raise ValueError(
            f"its ZeRO-3 partition has {stored.numel():,} elements, but a share of "
            f"{shape_of(parameter)} among {group.size()} ranks has {length:,}\n"
            "hint: call the engine's reload_states() if its states are offloaded, and turn MiCS off"
        )
    first = min(group.rank() * length, parameter.ds_numel)
    count = min(length, parameter.ds_numel - first)
    # The model computes with a gathered parameter, which may have been changed since the gather.
    if parameter.ds_status.name == "AVAILABLE":
        return first, parameter.detach().flatten()[first : first + count]
    return first, stored.detach()[:count]


def _boxes(shape: Index, low: int, high: int) -> Iterator[Box]:
    """Yield, in order, the boxes that make up a range of a flattened tensor."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while low < high:
        start = [low // stride % n for n, stride in zip(shape, strides, strict=True)]
        size = [1] * len(shape)
        for dim, stride in enumerate(strides):  # The first that fits gives the largest box.
            if low % stride == 0 and low + stride <= high:
                size[dim:] = min((high - low) // stride, shape[dim] - start[dim]), *shape[dim + 1 :]
                break
        yield Box.of(start, size)
        low += math.prod(size)

"""The attributes that DeepSpeed's ZeRO-3 puts on a parameter. Tested with DeepSpeed 0.20.

ZeRO-3 flattens a parameter, pads it, and gives each rank an equal range of it as ``ds_tensor``. The
parameter itself has the shape (0,) unless it is gathered. DeepSpeed's public functions can only
gather a whole parameter, and weight sync sends each partition as it is.
"""

import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Partition(NamedTuple):
    """This rank's range of a flattened parameter, without padding."""

    first: int  # The index of the first element in the flattened parameter.
    values: torch.Tensor


def is_partitioned(value: object) -> bool:
    """Report whether a value is a parameter that ZeRO-3 has partitioned.

    If DeepSpeed renamed the attribute, parameters would count as empty tensors, and a sync would
    refuse them for their shape.
    """
    return isinstance(value, torch.Tensor) and getattr(value, "ds_tensor", None) is not None


def whole_shape(tensor: Any) -> tuple[int, ...]:
    """Return the whole shape of any tensor, whether or not it is partitioned."""
    return tuple(tensor.ds_shape if is_partitioned(tensor) else tensor.shape)


def stored_partition(parameter: Any) -> torch.Tensor:
    """Return the tensor in which this rank keeps its partition between steps."""
    stored: torch.Tensor = parameter.ds_tensor
    return stored


def partition(parameter: Any) -> Partition:
    """Return a view of this rank's current elements of a partitioned parameter."""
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
            f"{whole_shape(parameter)} among {group.size()} ranks has {length:,}\n"
            "hint: call the engine's reload_states() if its states are offloaded, and turn MiCS off"
        )
    first = min(group.rank() * length, parameter.ds_numel)
    count = min(length, parameter.ds_numel - first)
    # The model computes with a gathered parameter, which may have been changed since the gather.
    if parameter.ds_status is type(parameter.ds_status).AVAILABLE:
        return Partition(first, parameter.detach().flatten()[first : first + count])
    return Partition(first, stored.detach()[:count])


def gathered(parameter: Any) -> torch.Tensor:
    """Return a copy of a whole parameter. The ranks that share the parameter call this together.

    DeepSpeed's own gather would release the parameter afterwards, even if DeepSpeed has prefetched
    the parameter or means to keep it.
    """
    group, values = parameter.ds_process_group, partition(parameter).values
    padded: torch.Tensor = parameter.new_zeros(group.size(), parameter.ds_tensor.ds_numel)
    own = torch.zeros_like(padded[0])
    own[: len(values)] = values
    dist.all_gather(list(padded), own, group)
    return padded.flatten()[: parameter.ds_numel].view(whole_shape(parameter))


def master_partitions(optimizer: Any) -> list[torch.Tensor]:
    """Return the float32 weights that a ZeRO optimizer updates on this rank, or none for another.

    Between steps, ZeRO-3 takes these tensors out of the groups of the optimizer that it wraps.
    """
    for module, kind, name in (
        ("stage_1_and_2", "DeepSpeedZeroOptimizer", "single_partition_of_fp32_groups"),
        ("stage3", "DeepSpeedZeroOptimizer_Stage3", "fp32_partitioned_groups_flat"),
    ):
        library = sys.modules.get(f"deepspeed.runtime.zero.{module}")
        if library and isinstance(optimizer, getattr(library, kind)):
            return list(getattr(optimizer, name))
    return []

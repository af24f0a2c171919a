"""Describes plain tensors that are slices or fusions of a model's weights, for ``WeightSync``.

A state dict may map a weight's name to a ``Slice``, or to a list of them, in place of a tensor.
Slices hold views, so a fused tensor is simply one view for each weight in it::

    gate, up = mlp.gate_up_proj.weight.chunk(2)
    receive = {
        "mlp.gate_proj.weight": layouts.shard(gate, dim=0, rank=tp_rank, ranks=tp_size),
        "mlp.up_proj.weight": layouts.shard(up, dim=0, rank=tp_rank, ranks=tp_size),
    }
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from lockstep._weightsync.loader import Loader

__all__ = ["Slice", "shard", "vllm"]


@dataclass(frozen=True, eq=False)
class Slice:
    """The part of a weight that one tensor holds.

    Args:
        tensor: The part itself. It may be any view, such as a transposed one, but not a copy.
        shape: The shape of the whole weight.
        start: The index in the whole weight of the tensor's first element.
    """

    tensor: torch.Tensor
    shape: Sequence[int]
    start: Sequence[int]

    def __post_init__(self) -> None:
        size = tuple(self.tensor.shape)
        if not len(size) == len(self.shape) == len(self.start) or not all(
            0 <= low <= whole - n
            for low, n, whole in zip(self.start, size, self.shape, strict=True)
        ):
            raise ValueError(
                f"a slice of size {size} that starts at {tuple(self.start)} "
                f"does not fit in the shape {tuple(self.shape)}"
            )


def shard(
    tensor: torch.Tensor, *, dim: int, rank: int, ranks: int, length: int | None = None
) -> Slice:
    """Describe one of the equal shards of a weight that is split along a dimension.

    Args:
        tensor: This rank's shard.
        dim: The dimension that is split.
        rank: Which shard this is.
        ranks: How many there are.
        length: The weight's size along ``dim``, if the shards are padded to be equal. The
            padding, which is at the end, is neither read nor written.
    """
    if not 0 <= rank < ranks:
        raise ValueError(f"rank is {rank}, but must be from 0 to {ranks - 1}")
    each = tensor.shape[dim]
    if length is not None and not 0 <= length <= each * ranks:
        raise ValueError(f"{ranks} shards of {each} cannot hold a length of {length}")
    shape, start = list(tensor.shape), [0] * tensor.ndim
    shape[dim] = each * ranks if length is None else length
    start[dim] = min(each * rank, shape[dim])
    return Slice(tensor.detach().narrow(dim, 0, min(each, shape[dim] - start[dim])), shape, start)


def vllm(
    model: torch.nn.Module,
    config: Any = None,
    *,
    tp_rank: int | None = None,
    tp_size: int | None = None,
) -> "Loader":
    """Describe the model in a vLLM worker, as ``receive=``, by asking vLLM's own loader.

    Each run is one of vLLM's reloads. Stopping requests and clearing the prefix cache are left to
    the caller. A server needs none of this: see ``to=``.

    Args:
        model: The worker's model.
        config: The worker's ``VllmConfig``. Most models keep it, and any other config is then
            passed over.
        tp_rank: If given, it is checked against the worker's.
        tp_size: Likewise.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "load_weights"):
        raise ValueError(
            f"only a model built by vLLM can place weights, not a {type(model).__name__}"
            "\nhint: pass worker.get_model(), or describe the tensors with Slice and shard"
        )
    from lockstep._weightsync.vllm.reload import in_worker

    return in_worker(model, config, tp_rank, tp_size)

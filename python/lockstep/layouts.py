"""Describes, for ``WeightSync``, tensors that hold parts of weights or several weights.

``WeightSync`` takes a plain tensor to be a whole weight. If a tensor is only a part, put a
``Slice``, or a list of slices, under the weight's name in the state dict. A slice holds a view, so
you describe a fused tensor by one view for each weight in it::

    gate, up = mlp.gate_up_proj.weight.chunk(2)
    receive = {
        "mlp.gate_proj.weight": layouts.shard(gate, dim=0, rank=tp_rank, ranks=tp_size),
        "mlp.up_proj.weight": layouts.shard(up, dim=0, rank=tp_rank, ranks=tp_size),
    }
"""

from typing import Any

import torch

from lockstep._weightsync.loader import Loader
from lockstep._weightsync.slices import Slice

__all__ = ["Slice", "shard", "vllm"]


def shard(
    tensor: torch.Tensor, *, dim: int, rank: int, ranks: int, length: int | None = None
) -> Slice:
    """Describe one shard of a weight that is split into equal shards along one dimension.

    Args:
        tensor: This rank's shard.
        dim: The dimension along which the weight is split.
        rank: The number of this shard, such as the rank in the tensor-parallel group.
        ranks: The number of shards.
        length: The weight's true size along ``dim``, if the weight was padded at the end to make
            the shards equal. The padding is neither read nor written.

    Returns:
        A slice to put in a state dict in place of the tensor.

    Raises:
        ValueError: If ``rank`` is out of range, or the shards cannot hold ``length``.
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


def vllm(model: torch.nn.Module, config: Any = None) -> Loader:
    """Let the model in a vLLM worker receive weights wherever vLLM's own loader would put them.

    Use this where a vLLM worker is a rank of the trainer's process group. You must then stop
    requests during a run, and clear the prefix cache afterwards. To sync into a vLLM server, pass
    its URL as ``to`` instead.

    Args:
        model: The worker's model.
        config: The worker's ``VllmConfig``. It is needed only if the model does not keep it.

    Returns:
        An object to pass to ``WeightSync`` as ``receive``.

    Raises:
        ValueError: If vLLM did not build the model, or its config cannot be found.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "load_weights"):
        raise ValueError(
            f"only a model built by vLLM can place weights, not a {type(model).__name__}"
            "\nhint: pass worker.get_model(), or describe the tensors with Slice and shard"
        )
    from lockstep._weightsync.vllm.loader import VllmLoader  # This imports vLLM.

    return VllmLoader(model, config)

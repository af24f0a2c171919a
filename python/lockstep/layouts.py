"""Describes plain tensors that are slices or fusions of a model's weights, for ``WeightSync``.

A state dict may map a weight's name to a ``Slice``, or to a list of them, in place of a tensor.
Slices hold views, so a fused tensor is simply one view for each weight in it::

    gate, up = mlp.gate_up_proj.weight.chunk(2)
    receive = {
        "mlp.gate_proj.weight": layouts.shard(gate, dim=0, rank=tp_rank, ranks=tp_size),
        "mlp.up_proj.weight": layouts.shard(up, dim=0, rank=tp_rank, ranks=tp_size),
    }
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

__all__ = ["Slice", "shard", "vllm"]

_VLLM_VOCABULARY_MULTIPLE = 64
_VLLM_CACHE_SCALES = ("_q_scale", "_k_scale", "_v_scale", "_prob_scale")  # which are not weights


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
    model: torch.nn.Module | Mapping[str, torch.Tensor],
    config: Any,
    *,
    tp_rank: int,
    tp_size: int,
) -> dict[str, torch.Tensor | Slice]:
    """Describe one rank of a Llama-family model in vLLM under the names that transformers uses.

    It covers ``qkv_proj`` with replicated KV heads, ``gate_up_proj``, ``o_proj``, ``down_proj``
    and the padded vocabulary. Any other parameter is taken to be whole, so ``WeightSync`` raises
    if it is not. Quantized weights are not covered.

    Args:
        model: The worker's model, or its parameters by name.
        config: The transformers config of the model.
        tp_rank: The worker's rank in its tensor-parallel group.
        tp_size: The size of that group.
    """
    if isinstance(model, torch.nn.Module):
        model = dict(model.named_parameters(remove_duplicate=False))
    place = {"rank": tp_rank, "ranks": tp_size}
    described: dict[str, torch.Tensor | Slice] = {}
    for name, tensor in model.items():
        if name.rpartition(".")[2] in _VLLM_CACHE_SCALES:
            continue
        *path, module, kind = ["", *name.split(".")]
        tensor = tensor.detach()
        parts: Mapping[str, torch.Tensor | Slice] = {module: tensor}
        if kind in ("weight", "bias") and module == "qkv_proj":
            parts = _split_qkv(name, tensor, config, tp_rank, tp_size)
        elif kind in ("weight", "bias") and module == "gate_up_proj":
            gate, up = (shard(half, dim=0, **place) for half in tensor.chunk(2))
            parts = {"gate_proj": gate, "up_proj": up}
        elif kind in ("weight", "bias") and module in ("embed_tokens", "lm_head"):
            parts = {module: _vocabulary(name, tensor, config.vocab_size, tp_rank, tp_size)}
        elif kind == "weight" and module in ("o_proj", "down_proj"):
            parts = {module: shard(tensor, dim=1, **place)}
        for module, part in parts.items():
            described[".".join([*path, module, kind][1:])] = part
    return described


def _split_qkv(
    name: str, tensor: torch.Tensor, config: Any, rank: int, ranks: int
) -> dict[str, Slice]:
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        raise ValueError(f"tp_size={ranks} cannot split {heads} heads and {kv_heads} KV heads")
    # With more ranks than KV heads, neighbours share one.
    kv_ranks = min(ranks, kv_heads)
    kv_rank, kv_rows = rank * kv_ranks // ranks, kv_heads // kv_ranks * head_dim
    rows = [heads // ranks * head_dim, kv_rows, kv_rows]
    _expect_rows(name, tensor, sum(rows), ranks)
    q, k, v = tensor.split(rows)
    return {
        "q_proj": shard(q, dim=0, rank=rank, ranks=ranks),
        "k_proj": shard(k, dim=0, rank=kv_rank, ranks=kv_ranks),
        "v_proj": shard(v, dim=0, rank=kv_rank, ranks=kv_ranks),
    }


def _vocabulary(name: str, tensor: torch.Tensor, words: int, rank: int, ranks: int) -> Slice:
    padded = words + -words % _VLLM_VOCABULARY_MULTIPLE
    _expect_rows(name, tensor, padded // ranks, ranks)
    return shard(tensor, dim=0, rank=rank, ranks=ranks, length=words)


def _expect_rows(name: str, tensor: torch.Tensor, rows: int, ranks: int) -> None:
    if len(tensor) != rows:
        raise ValueError(
            f"{name} has {len(tensor)} rows, but the config and tp_size={ranks} give it {rows}\n"
            "hint: pass the engine's own config and tensor-parallel size"
        )

"""The kernels of attention, experts and packed matrices."""

import itertools
import os

import torch
import torch.nn.functional as F

from vllm_torch_cpu.batches import spans

REPACK = os.environ.get("REPACK")

__all__ = [
    "cpu_attention_with_kv_cache",
    "cpu_attn_reshape_and_cache",
    "cpu_fused_moe",
    "prepack_moe_weight",
]
if REPACK == "all":
    __all__ += ["create_onednn_mm_handler", "onednn_mm", "release_dnnl_matmul_handler"]

_packed, _handles = {}, itertools.count(1)


def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *rest):
    size, slots = keys.shape[2], slots[: len(key)]
    keep = (slots >= 0).nonzero()[:, 0]
    keys[slots[keep] // size, :, slots[keep] % size] = key[keep]
    values[slots[keep] // size, :, slots[keep] % size] = value[keep]


def cpu_attention_with_kv_cache(
    q, keys, values, out, starts, lengths, scale, causal, alibi, window, table, cap, _, sinks, *rest
):
    assert causal
    assert sinks is None
    for i, _, a, b in spans(torch.arange(len(starts) - 1), starts):
        n = int(lengths[i])
        blocks = table[i, : -(-n // keys.shape[2])].long()
        k, v = (
            c[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, :n]
            .float()
            .repeat_interleave(q.shape[1] // c.shape[1], 0)
            for c in (keys, values)
        )
        scores = q[a:b].float().transpose(0, 1) @ k.mT * scale
        scores = (scores / cap).tanh() * cap if cap else scores
        back = torch.arange(n - (b - a), n)[:, None] - torch.arange(n)
        scores = scores if alibi is None else scores - alibi[:, None, None] * back
        scores.masked_fill_((back < 0) | (back >= (window if window > 0 else n)), -torch.inf)
        out[a:b] = (scores.softmax(-1) @ v).transpose(0, 1)


def prepack_moe_weight(weight, out, isa):
    """Like the real kernel it keeps the shape and reorders the bytes, though in another order."""
    e, n, k = weight.shape
    if REPACK:
        out, weight = out.view(e, n // 32, k, 32), weight.view(e, n // 32, 32, k).mT
    out.copy_(weight)


def _unpacked(weight):
    if REPACK:
        weight = weight.view(len(weight) // 32, -1, 32).mT.reshape(weight.shape)
    return weight.float()


def cpu_fused_moe(out, x, w13, w2, b13, b2, weights, ids, weighted, act, isa):
    assert (act, b13, b2, weighted) == ("silu", None, None, False)
    total = torch.zeros(out.shape)
    for e in ids.unique().tolist():
        rows, k = (ids == e).nonzero().T
        gate, up = F.linear(x[rows].float(), _unpacked(w13[e])).chunk(2, -1)
        total.index_add_(
            0, rows, F.linear(F.silu(gate) * up, _unpacked(w2[e])) * weights[rows, k, None]
        )
    out.copy_(total)


def create_onednn_mm_handler(weight, *args):
    """vLLM hands each matrix to oneDNN if this kernel exists, and then empties the layer's own."""
    _packed[handle := next(_handles)] = weight.detach().clone()
    return handle


def onednn_mm(out, x, bias, handle):
    out.copy_(F.linear(x, _packed[int(handle)].T, bias))


def release_dnnl_matmul_handler(handle):
    del _packed[int(handle)]

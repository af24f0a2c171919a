"""Lets verl's FSDP engine run on a CPU. List this module first in VERL_USE_EXTERNAL_MODULES.

verl gets a platform whose device is the CPU. transformers gets functions in place of flash
attention's, so that the models take the path that they take on a GPU.
"""

import contextlib
import os
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import _init_utils
from torch.nn.attention.bias import causal_lower_right
from transformers import PreTrainedModel, modeling_flash_attention_utils
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


def _nothing(*_: Any, **__: Any) -> int:
    return 0


_DEVICE = SimpleNamespace(
    get_device_name=lambda: "CPU",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
    is_available=lambda: False,
    mem_get_info=lambda: (0, 0),
    **dict.fromkeys(["empty_cache", "set_device", "synchronize"], _nothing),
    **dict.fromkeys(["memory_allocated", "max_memory_allocated"], _nothing),
    **dict.fromkeys(["memory_reserved", "max_memory_reserved"], _nothing),
)


class _DeviceId(str):
    """verl uses a device's id as the device, and also formats it into names such as "cuda:0"."""

    def __format__(self, _: str) -> str:
        return "0"


class PlatformCPU(PlatformCUDA):  # type: ignore[misc]
    device_name, device_module = "cpu", _DEVICE
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing

    def current_device(self) -> str:
        return _DeviceId("cpu")

    def communication_backend_name(self) -> str:
        return "gloo"

    def nvtx_range(self, msg: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Attend as ``flash_attn_func`` does, to states of the shape [rows, tokens, heads, size]."""
    mask = causal_lower_right(q.shape[1], k.shape[1]) if causal else None
    q, k, v = (states.transpose(1, 2) for states in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, dropout_p, scale=softmax_scale, enable_gqa=True
    ).transpose(1, 2)


def variable_length_flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Attend as ``flash_attn_varlen_func`` does, one sample after another."""
    queries, keys = ([b - a for a, b in pairwise(o.tolist())] for o in (cu_seqlens_q, cu_seqlens_k))
    assert max(queries) <= max_seqlen_q
    assert max(keys) <= max_seqlen_k
    samples = zip(q[None].split(queries, 1), *(s[None].split(keys, 1) for s in (k, v)), strict=True)
    outputs = [flash_attention(q, k, v, dropout_p, softmax_scale, causal) for q, k, v in samples]
    return torch.cat(outputs, dim=1)[0]


def _init_over_gloo(backend: str, *args: Any, **kwargs: Any) -> None:
    """verl asks for "cpu:gloo,cpu:gloo", which names a device twice."""
    _init_process_group("gloo", *args, **kwargs)


os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # verl registers its engines for that device.
set_platform(PlatformCPU())
_init_process_group, dist.init_process_group = dist.init_process_group, _init_over_gloo  # type: ignore[assignment]
Tensor.pin_memory = lambda self, *_, **__: self  # type: ignore[method-assign]
_fsdp: Any = _init_utils
_fsdp._check_module_states_for_sync_module_states = _nothing  # FSDP1 insists on a GPU.

_flash: Any = modeling_flash_attention_utils
_functions = flash_attention, variable_length_flash_attention, None
_flash._lazy_imports = lambda *_, **__: (*_functions, _flash._pad_input, _flash._unpad_input)
PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True  # type: ignore[method-assign]

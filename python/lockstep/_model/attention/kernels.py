"""The fast kernels, and the test that each must pass before a model's states go through it."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lockstep._model.attention.by_sample import attend_by_sample
from lockstep._model.attention.call import AttentionCall
from lockstep._model.attention.merging import attend_in_parts
from lockstep._model.attention.rectangles import attention_in_rectangles
from lockstep._model.samples import Samples, Window
from lockstep._model.sandbox import own_autograd
from lockstep._model.segments import Keys
from lockstep._upstream.transformers import registered_attention

Kernel = Callable[[AttentionCall], Tensor]

# The test's segments, as the start and size of each run of their keys. One is longer than a tile
# of flash attention, one has a single token, and the last two see ancestors.
_TEST_KEYS = [[(0, 150)], [(150, 1)], [(0, 70), (151, 37)], [(0, 70), (151, 9), (188, 20)]]
_TEST_WINDOW = 11
# The relative error that a kernel may have. Rounding gives under 1% in bf16.
_TOLERANCE_IN_16_BITS, _TOLERANCE = 0.04, 0.005
# From so many samples of up to these lengths on, rectangles are faster than a call for each. The
# CPU's figures were measured on models of width 64 and 256. The GPU's is an estimate.
_MANY_SAMPLES, _SHORT_ON_A_CPU, _SHORT_ON_A_GPU = 8, 128, 1024

log = logging.getLogger("lockstep")
_verdicts: dict[tuple[object, ...], bool] = {}


def choose_kernel(call: AttentionCall) -> Kernel:
    """Return the fastest kernel that computes this call's outputs and gradients correctly."""
    for fits, kernel in (
        (_fits_own_flash, own_flash_attention),
        (_fits_variable_length, variable_length_attention),
        (_fits_rectangles, attention_in_rectangles),
        (_fits_parts, attention_in_parts),
    ):
        if call.is_causal and fits(call) and _passes_test(kernel, call):
            return kernel
    return attend_by_sample


def _fits_own_flash(call: AttentionCall) -> bool:
    # Flash attention takes its window from the layer, and not from the mask.
    told = not call.window or call.options.get("sliding_window") == call.window.size
    return "flash" in call.implementation and told and not (call.window and call.window.chunked)


def own_flash_attention(call: AttentionCall) -> Tensor:
    """Call the flash attention that the model was loaded with, which has soft caps and sinks."""
    device = call.query.device
    options = call.options | {
        "cu_seq_lens_q": call.queries.bounds_on(device, "queries"),
        "cu_seq_lens_k": call.seen.bounds_on(device, "keys"),
        "max_length_q": call.queries.longest,
        "max_length_k": call.seen.longest,
    }
    own = registered_attention(call.implementation)
    output: Tensor = own(call.layer, call.query, *call.lined_up(), None, **options)[0]
    return output


@cache
def _varlen_attn() -> Callable[..., Tensor] | None:
    """Return the variable-length kernel, which takes a scale and a window from torch 2.11 on."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    kernel: Any = varlen_attn
    return kernel if "window_size" in _parameters(kernel) else None


@cache
def _parameters(function: Callable[..., Tensor]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _fits_variable_length(call: AttentionCall) -> bool:
    """Report whether FlashAttention 2, which is behind PyTorch's kernel, can take a call."""
    size = call.query.shape[-1]
    return (
        call.query.is_cuda
        and not (call.needs_eager or call.dropout or (call.window and call.window.chunked))
        and _varlen_attn() is not None
        and torch.version.hip is None
        and torch.cuda.get_device_capability(call.query.device) >= (8, 0)
        and call.dtype in (torch.float16, torch.bfloat16)
        and size == call.value.shape[-1] <= 256
        and size % 8 == 0
    )


def variable_length_attention(call: AttentionCall) -> Tensor:
    """Compute all samples in one call of PyTorch's variable-length kernel."""
    kernel: Any = _varlen_attn()
    query, key, value = (
        states[0].transpose(0, 1).to(call.dtype).contiguous()
        for states in (call.query, *call.lined_up())
    )
    behind, shared = call.window.size - 1 if call.window else -1, query.shape[1] // key.shape[1]
    options: dict[str, Any] = {"scale": call.scale, "window_size": (behind, 0)}
    if "enable_gqa" in _parameters(kernel):
        options["enable_gqa"] = shared > 1
    elif shared > 1:
        key, value = (states.repeat_interleave(shared, dim=1) for states in (key, value))
    # With more keys than queries, the kernel lines up their ends.
    queries, keys = call.queries, call.seen
    bounds = queries.bounds_on(query.device, "queries"), keys.bounds_on(query.device, "keys")
    output: Tensor = kernel(query, key, value, *bounds, queries.longest, keys.longest, **options)
    return output[None]


def _fits_rectangles(call: AttentionCall) -> bool:
    longest = _SHORT_ON_A_CPU if call.query.is_cpu else _SHORT_ON_A_GPU
    return call.seen.longest <= longest and len(call.queries.bounds) > _MANY_SAMPLES


def _fits_parts(call: AttentionCall) -> bool:
    return (
        call.query.is_cpu
        and call.keys is not None
        and not (call.needs_eager or call.window or call.dropout)
        and call.key.shape[-1] == call.value.shape[-1]
    )


def attention_in_parts(call: AttentionCall) -> Tensor:
    assert call.keys
    query, key, value = (states.to(call.dtype) for states in (call.query, call.key, call.value))
    return attend_in_parts(query, key, value, call.keys.parts, call.scale)


def _passes_test(kernel: Kernel, call: AttentionCall) -> bool:
    """Test a kernel once for each kind of call, in the precision that the call is made in."""
    heads = call.query.shape[1], call.key.shape[1], call.key.shape[-1], call.value.shape[-1]
    features = call.keys is None, call.window is None, call.needs_eager
    kind = kernel, call.implementation, call.query.device, call.dtype, heads, features
    if kind not in _verdicts:
        if fault := _test(kernel, call):
            name = kernel.__name__.replace("_", " ")
            log.warning("lockstep: a slower attention replaces %s, which %s", name, fault)
        _verdicts[kind] = fault is None
    return _verdicts[kind]


def _test(kernel: Kernel, like: AttentionCall) -> str | None:
    """Compare a kernel with each sample alone, forward and backward, and return any fault."""
    with own_autograd():
        call = _small_call(like)
        want = _outputs_and_gradients(attend_by_sample, call)
        try:
            got = _outputs_and_gradients(kernel, call)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            return f"fails ({type(error).__name__}: {first_line})"
    allowed = _TOLERANCE_IN_16_BITS if call.dtype.itemsize == 2 else _TOLERANCE
    for name, ours, right in zip(("outputs", *3 * ["gradients"]), got, want, strict=True):
        if not (ours - right).norm() <= allowed * right.norm():
            return f"gives wrong {name}"
    return None


def _small_call(like: AttentionCall) -> AttentionCall:
    """Return a call with few, random states, for the same layer and with the same features."""
    queries, device = Samples.of([runs[-1][1] for runs in _TEST_KEYS]), like.query.device
    generator = torch.Generator().manual_seed(0)

    def random(states: Tensor) -> Tensor:
        shape = 1, states.shape[1], sum(queries.lengths), states.shape[-1]
        return torch.randn(shape, generator=generator, device="cpu").to(states).requires_grad_()

    options = like.options | {"dropout": 0.0, "scaling": like.query.shape[-1] ** -0.5}
    if "sliding_window" in options:
        options["sliding_window"] = like.window and _TEST_WINDOW
    return replace(
        like,
        query=random(like.query),
        key=random(like.key),
        value=random(like.value),
        queries=queries,
        keys=like.keys and Keys(_TEST_KEYS, device),
        window=like.window and Window(_TEST_WINDOW, chunked=False),
        options=options,
    )


def _outputs_and_gradients(kernel: Kernel, call: AttentionCall) -> list[Tensor]:
    output = kernel(call).float()
    weights = torch.arange(output.numel(), device=output.device).view(output.shape).cos()
    gradients = torch.autograd.grad(output, (call.query, call.key, call.value), weights)
    return [output.detach(), *(gradient.float() for gradient in gradients)]

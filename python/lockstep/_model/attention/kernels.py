"""The fast kernels, and the test that each must pass before Lockstep uses it for a model."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lockstep._errors import in_one_line
from lockstep._model.attention.blocks import attention_in_blocks
from lockstep._model.attention.by_sample import attend_by_sample
from lockstep._model.attention.call import AttentionCall, Kernel
from lockstep._model.attention.flex import attention_with_soft_cap, compiler_is_on
from lockstep._model.attention.recomputing import in_runs_of_segments
from lockstep._model.attention.rectangles import attention_in_rectangles
from lockstep._model.attention.variable_length import has_flash_attention, variable_length_attention
from lockstep._model.bounds import AttentionWindow, SampleBounds
from lockstep._model.sandbox import separate_autograd
from lockstep._model.segments import SegmentKeys
from lockstep._upstream.transformers import registered_attention

# The segments on which a kernel is tested, in the form that SegmentKeys takes. The first is longer
# than a tile of flash attention, and the second has a single token. Two pairs of segments have
# ancestors in common, and a segment without any lies between the pairs.
_TEST_KEYS = [[(0, 150)], [(150, 1)], [(0, 70), (151, 37)], [(0, 70), (151, 9), (188, 20)]]
_TEST_KEYS += [[(208, 5)], [(208, 3), (213, 4)], [(208, 3), (217, 2)]]
_TEST_WINDOW = 11
_TEST_RANGES = (3, 40), (151, 170), (172, 188)
# The relative error that a kernel may have in the test. Rounding in bf16 gives less than 1%.
_TOLERANCE_IN_16_BITS, _TOLERANCE = 0.04, 0.005
# Rectangles are faster than one call for each sample if a row has at least this many samples, and
# none is longer than these lengths. The figures for a CPU were measured on models of width 64 and
# 256. The length for a GPU is an estimate.
_MANY_SAMPLES, _SHORT_ON_A_CPU, _SHORT_ON_A_GPU = 8, 128, 1024
# On a CPU, rectangles beat blocks too if a query has at most this many features in all its heads.
_NARROW = 64

log = logging.getLogger("lockstep")
# Whether a kernel has passed its test, for each kernel and kind of call.
_verdicts: dict[tuple[object, ...], bool] = {}


def choose_kernel(call: AttentionCall) -> Kernel:
    """Return the fastest kernel that computes this call's outputs and gradients correctly."""
    kernel = _fastest_kernel(call)
    if kernel in (variable_length_attention, attention_in_blocks) or not call.copies_many_keys:
        return kernel
    return partial(in_runs_of_segments, kernel)


def _fastest_kernel(call: AttentionCall) -> Kernel:
    for fits, kernel in (
        (_fits_own_flash, own_flash_attention),
        (_fits_variable_length, variable_length_attention),
        (_fits_flex, attention_with_soft_cap),
        (_fits_blocks, attention_in_blocks),
        (_fits_rectangles, attention_in_rectangles),
    ):
        if call.is_causal and fits(call) and _passes_test(kernel, call):
            return kernel
    return attend_by_sample


def _fits_own_flash(call: AttentionCall) -> bool:
    if "flash" not in call.implementation or call.bidirectional:
        return False
    if call.copies_many_keys and _fits_variable_length(call):
        return False
    # Flash attention takes its window from the layer's arguments, and not from the mask.
    window = call.window
    return not window or (not window.chunked and call.options.get("sliding_window") == window.size)


def own_flash_attention(call: AttentionCall) -> Tensor:
    """Call the flash attention that the model was loaded with, which has soft caps and sinks."""
    device = call.query.device
    options = call.options | {
        "cu_seq_lens_q": call.query_bounds.offsets_on(device),
        "cu_seq_lens_k": call.key_bounds.offsets_on(device),
        "max_length_q": call.query_bounds.longest,
        "max_length_k": call.key_bounds.longest,
    }
    attend = registered_attention(call.implementation)
    output: Tensor = attend(call.layer, call.query, *call.keys_and_values(), None, **options)[0]
    return output


def _is_known(call: AttentionCall) -> bool:
    """Report whether a call asks for a softmax without dropout, and at most a soft cap or sinks.

    A model that could use ``sdpa`` and was loaded with eager attention keeps its own function.
    """
    if call.dropout or (call.is_capped and call.sinks is not None):
        return False
    return call.has_caps_or_sinks or not call.needs_eager


def _has_flash_attention(call: AttentionCall) -> bool:
    size = max(call.key.shape[-1], call.value.shape[-1])
    return has_flash_attention(call.query.device, call.dtype, size)


def _fits_variable_length(call: AttentionCall) -> bool:
    return _is_known(call) and not call.is_capped and _has_flash_attention(call)


def _fits_flex(call: AttentionCall) -> bool:
    is_on_gpu = call.query.is_cuda and _has_flash_attention(call)
    return call.is_capped and _is_known(call) and is_on_gpu and compiler_is_on()


def _fits_rectangles(call: AttentionCall) -> bool:
    longest = _SHORT_ON_A_CPU if call.query.is_cpu else _SHORT_ON_A_GPU
    return call.key_bounds.longest <= longest and len(call.query_bounds.offsets) > _MANY_SAMPLES


def _fits_blocks(call: AttentionCall) -> bool:
    is_narrow = call.query.shape[1] * call.query.shape[3] <= _NARROW
    return (
        call.query.is_cpu
        and not (
            is_narrow and not (call.segment_keys or call.needs_eager) and _fits_rectangles(call)
        )
        # Despite its name, this says whether sdpa_kernel allows the CPU's flash attention too.
        and torch.backends.cuda.flash_sdp_enabled()
        and _is_known(call)
    )


def _passes_test(kernel: Kernel, call: AttentionCall) -> bool:
    """Test a kernel once for each kind of call, in the precision that the call is made in."""
    heads = call.query.shape[1], call.key.shape[1], call.key.shape[-1], call.value.shape[-1]
    features = call.segment_keys is None, not call.window, not call.bidirectional
    eager = call.needs_eager and (type(call.layer), call.sinks is None, call.is_capped)
    function = call.implementation, eager
    kind = kernel, function, call.query.device, call.dtype, heads, features
    if kind not in _verdicts:
        if fault := _find_fault(kernel, call):
            name = kernel.__name__.replace("_", " ")
            log.warning("lockstep: a slower attention replaces %s, which %s", name, fault)
        _verdicts[kind] = fault is None
    return _verdicts[kind]


def _find_fault(kernel: Kernel, real_call: AttentionCall) -> str | None:
    """Compare a kernel's outputs and gradients with those of each sample alone."""
    with separate_autograd():
        call = _test_call(real_call)
        expected = _outputs_and_gradients(attend_by_sample, call)
        try:
            actual = _outputs_and_gradients(kernel, call)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"fails ({in_one_line(error)})"
    allowed = _TOLERANCE_IN_16_BITS if call.dtype.itemsize == 2 else _TOLERANCE
    for name, got, want in zip(("outputs", *3 * ["gradients"]), actual, expected, strict=True):
        if not (got - want).norm() <= allowed * want.norm():
            return f"gives wrong {name}"
    return None


def _test_call(real: AttentionCall) -> AttentionCall:
    """Return a small call with random states, which has the layer and features of a real call."""
    bounds = SampleBounds.from_lengths([spans[-1][1] for spans in _TEST_KEYS])
    generator = torch.Generator().manual_seed(0)

    def random(states: Tensor) -> Tensor:
        shape = 1, states.shape[1], sum(bounds.lengths), states.shape[-1]
        return torch.randn(shape, generator=generator, device="cpu").to(states).requires_grad_()

    options = real.options | {"dropout": 0.0, "scaling": real.query.shape[-1] ** -0.5}
    if "sliding_window" in options:
        options["sliding_window"] = real.window and _TEST_WINDOW
    return replace(
        real,
        query=random(real.query),
        key=random(real.key),
        value=random(real.value),
        query_bounds=bounds,
        segment_keys=real.segment_keys and SegmentKeys(_TEST_KEYS, real.query.device),
        window=real.window and AttentionWindow(_TEST_WINDOW, chunked=False),
        options=options,
        wanted_queries=None,
        bidirectional=real.bidirectional and _TEST_RANGES,
        is_test=True,
    )


def _outputs_and_gradients(kernel: Kernel, call: AttentionCall) -> list[Tensor]:
    output = kernel(call).float()
    weights = torch.arange(output.numel(), device=output.device).view(output.shape).cos()
    gradients = torch.autograd.grad(output, (call.query, call.key, call.value), weights)
    return [output.detach(), *(gradient.float() for gradient in gradients)]

"""The attention of packed batches in half precision, beside each sample alone in float32."""

import itertools
import unittest
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

import kinds
import lockstep
from attention_cases import Case, completions
from calls import attend_in_layer, forked_rows, labelled, padded
from device import DEVICE, ON_GPU, needs_gpu
from lockstep._data.plans.placement import NO_FILLER, Sample, place
from lockstep._model.attention import kernels, part_plan
from lockstep._model.bounds import AttentionWindow, SampleBounds
from lockstep._upstream.torch.attention import HAS_CUDA_FLASH
from trees import make_trees

LENGTHS = [1, 700, 33, 128, 2, 257]
SCALE = 0.1
LAYERS = ["sliding_attention", "full_attention"]
WINDOWS = [None, AttentionWindow(100, chunked=False), AttentionWindow(150, chunked=True)]
# On a CPU, the rehearsal would take minutes in bf16.
HALF = {"device": DEVICE, "dtype": torch.bfloat16 if ON_GPU else torch.float32}


def alone(query, key, value, window):
    at = torch.arange(query.shape[2], device=DEVICE)
    behind = at[:, None] - at
    key, value = (s.repeat_interleave(query.shape[1] // s.shape[1], 1) for s in (key, value))
    scores = (query @ key.mT * SCALE).masked_fill((behind < 0) | (behind >= window), -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)


def with_gradients(output, inputs):
    weights = torch.linspace(-1, 1, output.numel(), device=DEVICE).view(output.shape).cos()
    return [output, *torch.autograd.grad(output, inputs, weights.to(output.dtype))]


def assert_close(got, half, want, full):
    for ours, theirs in zip(with_gradients(got, half), with_gradients(want, full), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def operators(action):
    """Count the operators that an action runs, those inside other operators too."""
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        action()
    return Counter(event.name for event in recorded.events())


def tree(seed):
    return [row["input_ids"] for row in make_trees(seed, 2, 4, 250)]


def kept_and_peak(case):
    """Return what a call keeps, and the peak of both passes, as multiples of the call's states."""
    case.attend().sum().backward()
    torch.cuda.reset_peak_memory_stats()
    before, output = torch.cuda.memory_allocated(), case.attend()
    kept = torch.cuda.memory_allocated() - before
    output.sum().backward()
    states = sum(each.nbytes for each in case.inputs)
    return kept / states, (torch.cuda.max_memory_allocated() - before) / states


class Attention(unittest.TestCase):
    def tearDown(self):
        assert all(kernels._verdicts.values()), "a fast kernel has failed its test"

    def test_outputs_and_gradients(self):
        bounds = torch.tensor([0, *LENGTHS], device=DEVICE).cumsum(0).int()
        samples = SampleBounds(bounds, max(LENGTHS))
        for size, shared, window in itertools.product([64, 128], [1, 4], [None, 3, 100]):
            with self.subTest(size=size, shared=shared, window=window):
                torch.manual_seed(0)
                shapes = [(1, heads, sum(LENGTHS), size) for heads in (4, 4 // shared, 4 // shared)]
                half = [torch.randn(s).to(DEVICE, torch.bfloat16).requires_grad_() for s in shapes]
                full = [states.detach().float().requires_grad_() for states in half]

                layer = SimpleNamespace(num_key_value_groups=shared, is_causal=True)
                mask = window and AttentionWindow(window, chunked=False)
                got = attend_in_layer(layer, *half, samples, mask, "sdpa", scaling=SCALE)
                each = zip(*(states.split(LENGTHS, 2) for states in full), strict=True)
                want = torch.cat([alone(*sample, window or max(LENGTHS)) for sample in each], 1)
                assert_close(got, half, want, full)

    def test_segments_see_their_ancestors(self):
        pieces = [(Sample(NO_FILLER, 0, 0), *piece) for piece in [(301, 700), (0, 300), (300, 301)]]
        _, placement = place([pieces], 0)
        places = torch.from_numpy(placement.row_indices).to(DEVICE)
        for window in None, 3, 100:
            with self.subTest(window=window):
                torch.manual_seed(0)
                shapes = [(1, heads, 700, 64) for heads in (4, 2, 2)]
                half = [torch.randn(s).to(DEVICE, torch.bfloat16).requires_grad_() for s in shapes]
                full = [states.detach().float().requires_grad_() for states in half]

                layer = SimpleNamespace(num_key_value_groups=2, is_causal=True)
                line = [states[:, :, places.argsort()] for states in half]
                mask = window and AttentionWindow(window, chunked=False)
                got = attend_in_layer(layer, *line, placement.segments, mask, "sdpa", scaling=SCALE)
                assert_close(got[:, places], half, alone(*full, window or 700), full)

    def test_masks_of_any_shape_in_float32(self):
        """These calls miss the variable-length kernel, and their masks are of odd sizes."""
        torch.manual_seed(0)
        shapes = [(1, heads, 1003, 64) for heads in (4, 2, 2)]
        states = [torch.randn(s).to(DEVICE).requires_grad_() for s in shapes]
        _, placement = place([[(Sample(NO_FILLER, 0, 0), *p) for p in [(0, 301), (301, 1003)]]], 0)
        layer = SimpleNamespace(num_key_value_groups=2, is_causal=True)
        for window in None, 3, 101:
            with self.subTest(window=window):
                mask = window and AttentionWindow(window, chunked=False)
                got = attend_in_layer(
                    layer, *states, placement.segments, mask, "sdpa", scaling=SCALE
                )
                assert_close(got, states, alone(*states, window or 1003), states)

    def test_trees_with_sinks_narrow_values_and_ranges(self):
        """With these limits, a small call is divided into parts as a large one is."""
        limits = {"_PART_COST": 0, "_QUERY_COST": 0, "_SMALL_PART": 0, "_MOST_QUERIES": 64}
        sizes = [(64, 64), (192, 128), (256, 256), (20, 20)]
        cases = itertools.product([None, "sinks"], WINDOWS, sizes, [False, True])
        for seed, (feature, window, size, has_ranges) in enumerate(cases):
            settings = {"sizes": size, "has_ranges": has_ranges, "shares": seed % 3 > 0}
            with (
                self.subTest(feature=feature, window=window, **settings),
                mock.patch.multiple(part_plan, **limits),
            ):
                torch.manual_seed(seed)
                assert Case(tree(seed), feature, window, **settings, **HALF).error() < 0.015

    def test_single_tokens_after_a_prompt(self):
        for prompt, dtype in itertools.product([1, 700], [torch.bfloat16, torch.float16]):
            with self.subTest(prompt=prompt, dtype=dtype):
                torch.manual_seed(0)
                samples = completions(1, prompt, 300 if ON_GPU else 9, 1)
                case = Case(samples, heads=(16, 2), sizes=(128, 128), dtype=dtype, device=DEVICE)
                assert case.error() < 0.015

    def test_soft_caps(self):
        """Only the first batch compiles a kernel."""
        cases = itertools.product(WINDOWS, [False, True], [False, True])
        for seed, (window, has_ranges, shares) in enumerate(cases):
            settings = {"sizes": (256, 256), "has_ranges": has_ranges, "shares": shares}
            with (
                self.subTest(window=window, **settings),
                torch.compiler.set_stance("fail_on_recompile" if seed else "default"),
            ):
                torch.manual_seed(seed)
                case = Case(tree(seed), "cap", window, **settings, **HALF)
                assert case.error() < 0.015
                assert not (ON_GPU and operators(case.attend)["aten::tanh"])
        loss = case.attend().sum()
        torch.testing.assert_close(
            *(torch.autograd.grad(loss, case.inputs, retain_graph=True) for _ in range(2))
        )

    def test_calls_that_flash_attention_cannot_take(self):
        """Gemma 4's heads of 512 and float32 go to other kernels, a few segments at a time."""
        calls = [(feature, 64, torch.float32) for feature in (None, "sinks", "cap")]
        calls.append((None, 512, HALF["dtype"]))
        for (feature, size, dtype), window in itertools.product(calls, WINDOWS):
            with self.subTest(feature=feature, size=size, window=window):
                torch.manual_seed(0)
                settings = {"sizes": (size, size), "has_ranges": True, "dtype": dtype}
                case = Case(completions(2, 301, 7, 9), feature, window, **settings, device=DEVICE)
                assert case.error() < (1e-4 if dtype == torch.float32 else 0.015)

    @needs_gpu
    def test_memory_is_linear(self):
        """Scores would be 100 times the states, and a prompt's copies about 10 times."""
        samples, windows = completions(1, 8192, 64, 64), [None, AttentionWindow(4096, False)]
        for feature, size, window in [
            *itertools.product([None, "sinks"], [128], windows),
            ("cap", 256, None),
            (None, 512, None),
        ]:
            with self.subTest(feature=feature, size=size, window=window):
                heads = (4, 2) if feature == "cap" else (32, 8)
                case = Case(samples, feature, window, heads, (size, size), **HALF)
                kept, peak = kept_and_peak(case)
                assert kept < 1, kept
                assert peak < 12, peak

    @needs_gpu
    def test_narrow_values_and_sinks_take_one_call(self):
        for feature in None, "sinks":
            case = Case(completions(9, 50, 1, 50), feature, sizes=(192, 128), shares=False, **HALF)
            case.attend()
            ran = operators(lambda: case.attend().sum().backward())  # noqa: B023
            assert ran["aten::_flash_attention_forward"] == 1
            assert ran["aten::_flash_attention_backward"] == 1

    @unittest.skipUnless(HAS_CUDA_FLASH, "needs torch 2.11")
    def test_which_kernel_runs(self):
        """Each layer makes one call of flash attention in each direction, and none of cuDNN."""
        prefix = "aten::_flash_attention" if ON_GPU else "aten::_scaled_dot_product_flash_attention"
        forward, backward = (
            ("_forward", "_backward") if ON_GPU else ("_for_cpu", "_for_cpu_backward")
        )
        # Rows over 128 tokens without a window are those that cuDNN would take.
        rows = forked_rows((300, 170, 260, 40))
        for way, dtype in itertools.product(("loader", "pack_model"), (torch.bfloat16, None)):
            model = kinds.tiny("gemma3_text", sliding_window=16, layer_types=LAYERS).to(
                DEVICE, dtype
            )
            with self.subTest(way=way, dtype=dtype), torch.autocast(DEVICE.type, torch.bfloat16):
                if way == "loader":
                    (batch,) = lockstep.PackedLoader(rows, 1024, model=model, device=DEVICE)
                else:
                    batch = {name: t.to(DEVICE) for name, t in labelled(padded(rows)).items()}
                    lockstep.pack_model(model)(**batch)  # which runs the check
                ran = operators(lambda: model(**batch).loss.backward())  # noqa: B023
                assert ran[prefix + forward] == ran[prefix + backward] >= len(LAYERS)
                assert ran[prefix + forward] == len(LAYERS) or not ON_GPU
                assert not any("cudnn_attention" in name for name in ran)

"""The attention of packed batches in half precision, beside each sample alone in float32."""

import itertools
import unittest
from collections import Counter
from types import SimpleNamespace

import torch
from torch.profiler import ProfilerActivity, profile

import kinds
import lockstep
from calls import attend_in_layer, forked_rows, labelled, padded
from device import DEVICE, ON_GPU
from lockstep._data.plans.placement import NO_FILLER, Sample, place
from lockstep._model.attention import kernels
from lockstep._model.bounds import AttentionWindow, SampleBounds

LENGTHS = [1, 700, 33, 128, 2, 257]
SCALE = 0.1
LAYERS = ["sliding_attention", "full_attention"]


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

    @unittest.skipIf(kernels._varlen_attn() is None, "needs torch 2.11")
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

"""The attention of packed batches in half precision, beside each sample alone in float32."""

import itertools
import unittest
from types import SimpleNamespace
from unittest import mock

import torch

import kinds
import lockstep
from device import DEVICE, needs_gpu
from lockstep._model import attention
from lockstep._packing.placement import NO_FILLER, Sample, place

LENGTHS = [1, 700, 33, 128, 2, 257]


def alone(query, key, value, window):
    at = torch.arange(query.shape[2], device=DEVICE)
    behind = at[:, None] - at
    key, value = (s.repeat_interleave(query.shape[1] // s.shape[1], 1) for s in (key, value))
    scores = (query @ key.mT * 0.1).masked_fill((behind < 0) | (behind >= window), -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)


def with_gradients(output, inputs):
    weights = torch.linspace(-1, 1, output.numel(), device=DEVICE).view(output.shape).cos()
    return [output, *torch.autograd.grad(output, inputs, weights.to(output.dtype))]


def assert_close(got, half, want, full):
    for ours, theirs in zip(with_gradients(got, half), with_gradients(want, full), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


class Attention(unittest.TestCase):
    def test_outputs_and_gradients(self):
        bounds = torch.tensor([0, *LENGTHS], device=DEVICE).cumsum(0).int()
        samples = attention.Samples(bounds, max(LENGTHS))
        for size, shared, window in itertools.product([64, 128], [1, 4], [None, 3, 100]):
            with self.subTest(size=size, shared=shared, window=window):
                torch.manual_seed(0)
                shapes = [(1, heads, sum(LENGTHS), size) for heads in (4, 4 // shared, 4 // shared)]
                half = [torch.randn(s).to(DEVICE, torch.bfloat16).requires_grad_() for s in shapes]
                full = [states.detach().float().requires_grad_() for states in half]

                layer = SimpleNamespace(num_key_value_groups=shared, is_causal=True)
                mask = window and attention.Window(window, chunked=False)
                got, _ = attention._attend(False, layer, *half, mask, samples, scaling=0.1)
                each = zip(*(states.split(LENGTHS, 2) for states in full), strict=True)
                want = torch.cat([alone(*sample, window or max(LENGTHS)) for sample in each], 1)
                assert_close(got, half, want, full)

    def test_segments_see_their_ancestors(self):
        pieces = [(Sample(NO_FILLER, 0, 0), *piece) for piece in [(301, 700), (0, 300), (300, 301)]]
        _, placement = place([pieces], 0)
        places = torch.from_numpy(placement.places).to(DEVICE)
        for window in None, 3, 100:
            with self.subTest(window=window):
                torch.manual_seed(0)
                shapes = [(1, heads, 700, 64) for heads in (4, 2, 2)]
                half = [torch.randn(s).to(DEVICE, torch.bfloat16).requires_grad_() for s in shapes]
                full = [states.detach().float().requires_grad_() for states in half]

                layer = SimpleNamespace(num_key_value_groups=2, is_causal=True)
                line = [states[:, :, places.argsort()] for states in half]
                mask = window and attention.Window(window, chunked=False)
                got, _ = attention._attend(
                    False, layer, *line, mask, placement.segments, scaling=0.1
                )
                assert_close(got[:, places], half, alone(*full, window or 700), full)

    @needs_gpu
    @unittest.skipIf(attention._kernel() is None, "needs torch 2.11")
    def test_a_model_gets_the_kernel_in_bf16_and_under_autocast(self):
        for dtype in torch.bfloat16, torch.float32:
            model = kinds.tiny("gemma3_text", sliding_window=16).to(DEVICE, dtype)
            spy = mock.patch.object(attention, "_in_one_call", wraps=attention._in_one_call)
            with self.subTest(dtype=dtype), torch.autocast("cuda", torch.bfloat16):
                loader = lockstep.PackedLoader(kinds.texts(), 128, model=model, device=DEVICE)
                with spy as kernel:
                    model(**next(iter(loader))).loss.backward()
                assert kernel.call_count == model.config.num_hidden_layers

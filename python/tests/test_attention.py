"""Attention on each sample, beside a dense mask over the whole batch."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention

from kinds import texts, tiny
from lockstep import PackedLoader
from lockstep._model import attention
from lockstep._packing.placement import NO_FILLER, Sample, place

LAYER = LlamaAttention(LlamaConfig(hidden_size=32, num_attention_heads=4, num_key_value_heads=2), 0)


def states(tokens, **options):
    return [torch.randn(1, heads, tokens, 8, requires_grad=True, **options) for heads in (4, 2, 2)]


def attend(query, key, value, lengths, window=None, eager=False):
    bounds = torch.tensor([0, *lengths]).cumsum(0).int()
    samples = attention.Samples(bounds, max(lengths))
    return attention._attend(eager, LAYER, query, key, value, window, samples, scaling=0.4)[0]


def dense(query, key, value, lengths, window):
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    at = torch.cat([torch.arange(n) for n in lengths])
    mask = (sample[:, None] == sample) & (at[:, None] >= at)
    if window and window.chunked:
        mask &= at[:, None] // window.size == at // window.size
    elif window:
        mask &= at[:, None] - at < window.size
    key, value = (s.repeat_interleave(len(query[0]) // len(s[0]), 1) for s in (key, value))
    scores = (query @ key.mT * 0.4).masked_fill(~mask, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)


def assert_same(got, want, inputs):
    torch.testing.assert_close(got, want)
    weights = torch.randn_like(want)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, weights) for x in (got, want)))


@given(
    lengths=st.lists(st.integers(1, 40) | st.integers(250, 600), min_size=1, max_size=3),
    window=st.none() | st.builds(attention.Window, st.integers(1, 300), st.booleans()),
    eager=st.booleans(),
)
def test_equals_a_dense_mask(lengths, window, eager):
    torch.manual_seed(0)
    inputs = states(sum(lengths))
    assert_same(attend(*inputs, lengths, window, eager), dense(*inputs, lengths, window), inputs)


@given(
    length=st.integers(2, 40) | st.integers(250, 600),
    cuts=st.lists(st.floats(0, 1), min_size=1, max_size=3),
    window=st.none() | st.builds(attention.Window, st.integers(1, 300), st.booleans()),
    eager=st.booleans(),
)
def test_segments_in_any_order_equal_their_sample(length, cuts, window, eager):
    torch.manual_seed(0)
    bounds = sorted({0, length, *(1 + int(cut * (length - 2)) for cut in cuts)})
    pieces = [(Sample(NO_FILLER, 0, 0), *piece) for piece in pairwise(bounds)][::-1]
    _, placement = place([pieces], 0)
    inputs, places = states(length), torch.from_numpy(placement.places)
    line = [s[:, :, places.argsort()] for s in inputs]
    got, _ = attention._attend(eager, LAYER, *line, window, placement.segments, scaling=0.4)
    assert_same(got[:, places], dense(*inputs, [length], window), inputs)


def test_a_model_does_no_work_across_samples_or_outside_a_window():
    def flops(lengths, **settings):
        model = tiny("mistral", attn_implementation="eager", **settings)
        (batch,) = PackedLoader(texts(lengths), 2048, model=model)
        with FlopCounterMode(display=False) as counter:
            model(**batch)
        return counter.get_total_flops()

    assert flops([64] * 32) == 32 * flops([64])
    assert flops([2048], sliding_window=64) < flops([2048], sliding_window=None) / 2


@pytest.mark.parametrize("shares_keys", [False, True])
@pytest.mark.parametrize("window", [None, attention.Window(5, False)])
def test_the_kernel_is_asked_for_the_same(monkeypatch, window, shares_keys):
    """A stand-in does what the kernel's documentation says. make test-gpu has the real one."""

    def kernel(query, key, value, bounds, _, longest, __, *, scale, window_size, enable_gqa=False):
        assert (scale, window_size[1], longest) == (0.4, 0, 20)
        assert enable_gqa == (query.shape != key.shape) == shares_keys
        own = attention.Window(window_size[0] + 1, False) if window_size[0] >= 0 else None
        inputs = (s.transpose(0, 1)[None] for s in (query, key, value))
        return dense(*inputs, bounds.diff().tolist(), own)[0]

    monkeypatch.setattr(attention, "_fits_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "_kernel", lambda: kernel)
    monkeypatch.setattr(attention, "_kernel_shares_keys", lambda: shares_keys)
    inputs, lengths = states(30), [3, 20, 7]
    assert_same(attend(*inputs, lengths, window), dense(*inputs, lengths, window), inputs)


@pytest.mark.skipif(attention._kernel() is None, reason="needs torch 2.11")
def test_the_installed_kernel_takes_the_call():
    with FakeTensorMode():
        samples = SimpleNamespace(bounds=torch.zeros(3, dtype=torch.int32), longest=20)
        inputs, window = states(30, dtype=torch.bfloat16), attention.Window(5, False)
        assert attention._in_one_call(*inputs, samples, samples, window, 0.4).shape == (1, 30, 4, 8)

"""Compares Lockstep's attention on a packed row with attention under one dense mask.

No public name calls one layer's attention or chooses a kernel, so most tests here use private ones.
"""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import AttentionInterface, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention

from calls import attend_in_layer
from flash import flash_forward
from kinds import texts, tiny
from lockstep import PackedLoader
from lockstep._data.plans.placement import NO_FILLER, Sample, place
from lockstep._model.attention import blocks, by_sample, kernels, layer
from lockstep._model.attention.call import AttentionCall
from lockstep._model.attention.chosen import ChosenTokens, LastLayer
from lockstep._model.attention.masks import LayerMask, PackedRow
from lockstep._model.bounds import AttentionWindow, SampleBounds
from lockstep._pack_model.balancing import Share
from lockstep._pack_model.tree import PrefixTree
from lockstep._upstream.torch.attention import HAS_CUDA_FLASH, FlashLayout
from trees import make_trees

LAYER = LlamaAttention(LlamaConfig(hidden_size=32, num_attention_heads=4, num_key_value_heads=2), 0)


def states(tokens, **options):
    return [torch.randn(1, heads, tokens, 8, requires_grad=True, **options) for heads in (4, 2, 2)]


def attend(query, key, value, samples, window=None, implementation="sdpa", **options):
    samples = SampleBounds.from_lengths(samples) if isinstance(samples, list) else samples
    return attend_in_layer(LAYER, query, key, value, samples, window, implementation, **options)


def dense(query, key, value, lengths, window, bidirectional=()):
    """Compute attention over the whole row, under a mask that keeps the samples apart."""
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    at = torch.cat([torch.arange(n) for n in lengths])
    mask = (sample[:, None] == sample) & (at[:, None] >= at)
    for start, stop in bidirectional:
        mask[start:stop, start:stop] = True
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
    window=st.none() | st.builds(AttentionWindow, st.integers(1, 300), st.booleans()),
    implementation=st.sampled_from(["sdpa", "eager"]),
)
def test_equals_a_dense_mask(lengths, window, implementation):
    torch.manual_seed(0)
    inputs = states(sum(lengths))
    assert_same(
        attend(*inputs, lengths, window, implementation), dense(*inputs, lengths, window), inputs
    )


@given(
    lengths=st.lists(st.integers(1, 40), min_size=8, max_size=12),
    window=st.none() | st.builds(AttentionWindow, st.integers(1, 30), st.booleans()),
    implementation=st.sampled_from(["sdpa", "eager"]),
    split=st.booleans(),
)
def test_many_short_samples_or_segments_equal_a_dense_mask(lengths, window, implementation, split):
    torch.manual_seed(0)
    inputs, samples = states(sum(lengths)), SampleBounds.from_lengths(lengths)
    if split and max(lengths) > 1:
        halves = (
            (n, a, b)
            for n, size in enumerate(lengths)
            for a, b in pairwise(sorted({0, size // 2, size}))
        )
        samples = place([[(Sample(NO_FILLER, 0, n), a, b) for n, a, b in halves]], 0)[1].segments
    got = attend(*inputs, samples, window, implementation)
    assert_same(got, dense(*inputs, lengths, window), inputs)
    assert all(kernels._verdicts.values())


@given(
    length=st.integers(2, 40) | st.integers(250, 600),
    splits=st.lists(st.floats(0, 1), min_size=1, max_size=3),
    window=st.none() | st.builds(AttentionWindow, st.integers(1, 300), st.booleans()),
    implementation=st.sampled_from(["sdpa", "eager"]),
)
def test_segments_in_any_order_equal_their_sample(length, splits, window, implementation):
    torch.manual_seed(0)
    bounds = sorted({0, length, *(1 + int(split * (length - 2)) for split in splits)})
    pieces = [(Sample(NO_FILLER, 0, 0), *piece) for piece in pairwise(bounds)][::-1]
    _, placement = place([pieces], 0)
    inputs, places = states(length), torch.from_numpy(placement.row_indices)
    row = [s[:, :, places.argsort()] for s in inputs]
    got = attend(*row, placement.segments, window, implementation)
    assert_same(got[:, places], dense(*inputs, [length], window), inputs)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    longest=st.sampled_from([12, 90, 250]),
    chosen=st.sampled_from([1, 0.5, 0.05, 0]),
)
def test_any_queries_of_a_tree_equal_those_of_their_samples(seed, longest, chosen):
    torch.manual_seed(seed)
    samples = [np.array(row["input_ids"])[:, None] for row in make_trees(seed, 2, 4, longest)]
    packed = Share.own(PrefixTree.of(samples, shares=True)).computed
    layout, indices = packed.layout()
    inputs, wanted = states(packed.size), torch.rand(packed.size) < chosen
    choice = ChosenTokens(LastLayer(LAYER, ()), wanted.nonzero()[:, 0].numpy(), packed.size)
    mask = LayerMask(PackedRow(layout, "sdpa", chosen=choice), None)
    got = layer.attend(LAYER, *inputs, mask, scaling=0.4)[0][:, indices]
    each = torch.from_numpy(indices).split(packed.lengths.tolist())
    want = torch.cat([dense(*(s[:, :, i] for s in inputs), [len(i)], None) for i in each], dim=1)
    assert got.isfinite().all()
    assert_same(got[:, wanted[indices]], want[:, wanted[indices]], inputs)
    assert all(kernels._verdicts.values())


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from([(1, 700), (3, 60), (9, 20)]),
    window=st.none() | st.builds(AttentionWindow, st.integers(1, 300), st.booleans()),
    implementation=st.sampled_from(["sdpa", "eager"]),
    split=st.booleans(),
)
def test_tokens_of_a_range_attend_both_ways(seed, shape, window, implementation, split):
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    lengths = random.integers(2, shape[1], shape[0]).tolist()
    pieces = [
        (Sample(NO_FILLER, 0, number), *piece)
        for number, size in enumerate(lengths)
        for piece in pairwise([0, size // 2, size] if split else [0, size])
    ]
    samples = place([pieces], 0)[1].segments if split else lengths
    ranges, offset = [], 0
    for _, start, stop in pieces:
        edges = np.unique(random.integers(offset, offset + stop - start + 1, 4)).tolist()
        ranges += [pair for pair in pairwise(edges) if random.random() < 0.7]
        offset += stop - start
    inputs = states(sum(lengths))
    got = attend(*inputs, samples, window, implementation, bidirectional=tuple(ranges))
    assert_same(got, dense(*inputs, lengths, window, ranges), inputs)
    assert all(kernels._verdicts.values())


def test_a_layer_that_is_not_causal_gets_no_causal_kernel():
    lengths, inputs = list(range(5, 15)), states(95)
    attend(*inputs, lengths)  # The kernel for short samples passes its test in this call.
    samples = zip(*(s.split(lengths, 2) for s in inputs), strict=True)
    alone = [attend(*sample, [sample[0].shape[2]], is_causal=False) for sample in samples]
    assert_same(attend(*inputs, lengths, is_causal=False), torch.cat(alone, dim=1), inputs)


def test_a_model_does_no_work_across_samples_or_outside_a_window():
    def flops(lengths, **settings):
        model = tiny("mistral", attn_implementation="eager", **settings)
        (batch,) = PackedLoader(texts(lengths), 2048, model=model)
        with FlopCounterMode(display=False) as counter:
            model(**batch)
        return counter.get_total_flops()

    assert flops([64] * 32) == 32 * flops([64])
    assert flops([2048], sliding_window=64) < flops([2048], sliding_window=None) / 2


@pytest.fixture(autouse=True)
def untested_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "_verdicts", {})


def in_segments(inputs, window, *others, **options):
    """Return the attention of one sample of 30 tokens, computed as three segments."""
    _, placement = place([[(Sample(NO_FILLER, 0, 0), *p) for p in [(9, 30), (0, 4), (4, 9)]]], 0)
    places = torch.from_numpy(placement.row_indices)
    row = [s[:, :, places.argsort()] for s in inputs]
    return attend(*row, placement.segments, window, *others, **options)[:, places]


@pytest.mark.parametrize("window", [None, AttentionWindow(5, False)])
def test_a_models_own_flash_attention_is_given_the_bounds(monkeypatch, caplog, window):
    calls = []

    def flash(layer, *states, scaling, sliding_window, cu_seq_lens_q, cu_seq_lens_k, **_):
        calls.append(states[3])
        flat, behind = (s[0].transpose(0, 1) for s in states[:3]), (sliding_window or 0) - 1
        layout = FlashLayout(cu_seq_lens_q, cu_seq_lens_k, 10**6, 10**6, (behind, 0))
        return flash_forward(*flat, layout=layout, scale=scaling)[0][None], 0

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash", flash)
    inputs = states(30)
    got = in_segments(inputs, window, "flash", sliding_window=window and window.size)
    assert_same(got, dense(*inputs, [30], window), inputs)
    assert (calls, caplog.records) == ([None, None], [])


@pytest.mark.parametrize("fault", ["wrong outputs", "wrong gradients", "fails"])
def test_a_kernel_that_fails_its_test_is_replaced(monkeypatch, caplog, fault):
    name = "cpu_flash_forward" if fault == "wrong outputs" else "cpu_flash_backward"
    right = getattr(blocks, name)

    def wrong(*args, **kwargs):
        first, *others = right(*args, **kwargs)
        return None if fault == "fails" else (first * 1.1, *others)

    monkeypatch.setattr(blocks, name, wrong)
    inputs = states(30)
    for _ in range(2):
        assert_same(in_segments(inputs, None), dense(*inputs, [30], None), inputs)
    (line,) = caplog.messages
    assert "a slower attention replaces attention in blocks" in line
    assert fault in line


def call_on_meta(lengths, heads, size, window=None):
    shapes = ((1, count, sum(lengths), size) for count in heads)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return AttentionCall(
        LAYER, "sdpa", *inputs, SampleBounds.from_lengths(lengths), None, window, {}
    )


@pytest.mark.skipif(not HAS_CUDA_FLASH, reason="needs torch 2.11")
def test_the_installed_kernel_takes_the_call_of_an_8b_model():
    call = call_on_meta([9000, 384, 7000], (32, 8, 8), 128, AttentionWindow(4096, False))
    inputs = [states.requires_grad_() for states in (call.query, call.key, call.value)]
    output = kernels.variable_length_attention(call)
    assert output.shape == (1, 16384, 32, 128)
    gradients = torch.autograd.grad(output.sum(), inputs)
    assert [g.shape for g in gradients] == [states.shape for states in inputs]


def test_no_mask_on_a_gpu_is_misaligned(monkeypatch):
    masks = []

    def sdpa(query, key, value, mask, *_, **__):
        masks.append(mask)
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    by_sample.attend_by_sample(
        call_on_meta([9001, 5003], (32, 8, 8), 128, AttentionWindow(4099, False))
    )
    tensors = {id(mask): mask for mask in masks if type(mask) is torch.Tensor}.values()
    assert 0 < len(tensors) < len(masks) / 4
    assert {(mask.storage_offset(), mask.stride(2) % 16) for mask in tensors} == {(0, 0)}

"""Offloaded models give the same results as the same models in memory."""

import functools
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import lockstep
from offloading import (
    PIXELS,
    generate,
    inputs,
    load_pair,
    size,
)


@pytest.fixture
def pair(tmp_path):
    return functools.partial(load_pair, tmp_path / "checkpoint")


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "t5", "vit", "mixtral", "deberta-v2", "resnet"]
)
def test_forward_is_bit_identical_and_planned_from_the_second_call(pair, family):
    model, offloaded = pair(family)
    stats, unplanned = offloaded.offload_stats, []
    for mode in (torch.no_grad, torch.no_grad, torch.inference_mode, nullcontext):
        before = stats.bytes_read
        with mode():
            assert torch.equal(offloaded(**inputs(family)).logits, model(**inputs(family)).logits)
        unplanned.append(stats.unplanned_steps)
    assert 0 < unplanned[0] == unplanned[-1]
    assert stats.plans == 1
    assert 0.4 * size(model) < stats.bytes_read - before < size(model)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generate_is_bit_identical_at_any_length(pair, family, mode):
    model, offloaded = pair(family)
    with mode():
        for tokens in (5, 1, 8, 2):
            assert torch.equal(generate(offloaded, tokens), generate(model, tokens))
    # T5's are for the encoder, the first token and the other tokens.
    assert offloaded.offload_stats.plans == (3 if family == "t5" else 1)


def test_t5_keeps_its_decoder_once_the_encoder_is_done(pair):
    _, offloaded = pair("t5", share=0.65)
    stats, read = offloaded.offload_stats, []
    for tokens in (4, 4, 4, 12):
        before = stats.bytes_read
        generate(offloaded, tokens)
        read.append(stats.bytes_read - before)
    assert read[3] == read[2]


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("t5", torch.float16)])
def test_another_dtype_is_converted_as_from_pretrained_does(pair, family, dtype):
    model, offloaded = pair(family, dtype=dtype, attn_implementation="eager")
    assert [p.dtype for p in offloaded.parameters()] == [p.dtype for p in model.parameters()]
    assert torch.equal(generate(offloaded, 3), generate(model, 3))


def test_packed_batches_of_changing_shape_share_a_plan(pair):
    model, offloaded = pair("llama")
    rows = [{"input_ids": list(range(1, length))} for length in range(3, 20)]
    loader = lockstep.PackedLoader(rows, 40, model=[model, offloaded])
    stats = offloaded.offload_stats
    after_check = stats.plans, stats.unplanned_steps  # The check also calls layers by themselves.
    with torch.no_grad():
        for batch in loader:
            assert torch.equal(offloaded(**batch).loss, model(**batch).loss)
    assert (stats.plans, stats.unplanned_steps) == after_check


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layer", [nn.MultiheadAttention, nn.TransformerEncoderLayer])
def test_attention_reads_weights_outside_their_module(tmp_path, layer, training):
    def layers():
        options = {"dim_feedforward": 48} if layer is nn.TransformerEncoderLayer else {}
        stack = [layer(32, 2, dropout=0.0, batch_first=True, **options) for _ in range(4)]
        return nn.ModuleList(stack).train(training)

    def run(model):
        x = PIXELS.view(2, -1, 32)
        for module in model:
            x = module(x, x, x)[0] if layer is nn.MultiheadAttention else module(x)
        return x

    save_file(layers().state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model, offloaded = layers(), layers()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    lockstep.offload(offloaded, tmp_path / "model.safetensors", budget=size(model) // 2)
    with torch.no_grad():  # in which eval mode takes the fused kernels
        for _ in range(3):
            assert torch.equal(run(offloaded), run(model))
    assert offloaded.offload_stats.bytes_read > 2 * size(model)

"""Quantized checkpoints, against the same checkpoints in memory."""

import copy
import errno
import os
import shutil

import bitsandbytes
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import lockstep
from lockstep._offload.checkpoint.fp8 import BlockScales
from lockstep._upstream import bitsandbytes as upstream
from offloading import IDS, drop_from_cache, generate, train
from support import make_model

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 4}
BLOCK = 32


def in_four_bits(directory, family, dtype, **options):
    make_model(family, vocab_size=128, **SIZES).to(dtype).save_pretrained(directory / "wide")
    scheme = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    model = AutoModelForCausalLM.from_pretrained(directory / "wide", quantization_config=scheme)
    model.save_pretrained(directory)
    return directory


def in_fp8(directory, family, block=BLOCK, exponents=None, **options):
    """Save a model in block FP8. With a dtype as ``exponents``, its scales are powers of two."""
    model = make_model(family, **SIZES | options).bfloat16()
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [block, block]}
    if exponents:
        model.config.quantization_config["scale_fmt"] = "ue8m0"
    model.save_pretrained(directory)
    tensors = load_file(directory / "model.safetensors")
    for name, weight in list(tensors.items()):
        if ".layers." in name and weight.dim() == 2 and "gate.weight" not in name:
            grid = [-(-side // block) for side in weight.shape]
            tensors[name] = (weight * 1000).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (1 + torch.rand(grid)) / 1000
            if exponents:
                powers = torch.randint(-11, -8, grid).exp2().to(torch.float8_e8m0fnu)
                tensors[f"{name}_scale_inv"] = powers.view(exponents)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return directory


def load_both(directory, budget):
    return [
        AutoModelForCausalLM.from_pretrained(directory),
        lockstep.offload_pretrained(directory, budget=budget),
    ]


def gradients(model, **options):
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    return train(peft.get_peft_model(model.train(), peft.LoraConfig(**options)), "llama", 2)


def read_by_a_call(offloaded):
    before = offloaded.offload_stats.bytes_read
    offloaded(IDS)
    return offloaded.offload_stats.bytes_read - before


FOUR_BITS = [
    ("llama", torch.float32, {}),
    ("qwen2", torch.bfloat16, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
    ("qwen2", torch.float32, {"bnb_4bit_compute_dtype": "bfloat16"}),
]


@pytest.mark.parametrize(("family", "dtype", "options"), FOUR_BITS)
def test_four_bits_give_equal_results_and_stay_packed(tmp_path, family, dtype, options):
    model, offloaded = load_both(in_four_bits(tmp_path, family, dtype, **options), "80KB")
    assert torch.equal(generate(offloaded, 3), generate(model, 3))
    assert torch.equal(generate(copy.deepcopy(offloaded), 2), generate(model, 2))
    assert 0 < read_by_a_call(offloaded) < (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("family", "dtype", "options"), FOUR_BITS)
@pytest.mark.parametrize("use_dora", [False, True])
def test_qlora_gradients_are_equal(tmp_path, family, dtype, options, use_dora):
    models = load_both(in_four_bits(tmp_path, family, dtype, **options), "80KB")
    expected, found = (
        gradients(peft.prepare_model_for_kbit_training(model), use_dora=use_dora)
        for model in models
    )
    assert expected.count_nonzero() > len(expected) / 2
    assert torch.equal(found, expected)
    assert all(
        p.requires_grad or type(p) is not torch.nn.Parameter or p.dim() == 1
        for p in models[1].parameters()
    )


repacks = pytest.mark.skipif(
    not bitsandbytes.functional.has_avx512bf16(), reason="only a CPU with AVX-512 BF16 repacks"
)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_repacking_in_strips_gives_the_bytes_of_bitsandbytes(nested, storage):
    torch.manual_seed(0)
    packed, state = bitsandbytes.functional.quantize_4bit(
        torch.randn(1056, 576), compress_statistics=nested, quant_storage=storage
    )
    found = upstream.repack(packed, state.absmax, state)
    values, state = bitsandbytes.functional._convert_weight_packed_for_cpu(packed, state)
    assert torch.equal(found, torch.cat([values.view(-1), state.absmax.view(-1).view(torch.uint8)]))


@repacks
@pytest.mark.parametrize("budget", ["80KB", "1MB"])
def test_a_weight_is_repacked_once_and_still_trains(tmp_path, monkeypatch, budget):
    files = set(in_four_bits(tmp_path, "llama", torch.float32).iterdir())
    model, offloaded = load_both(tmp_path, budget)
    expected, repack, calls = generate(model, 3), upstream.repack, []
    monkeypatch.setattr(upstream, "repack", lambda *args: calls.append(1) or repack(*args))
    assert torch.equal(generate(offloaded, 3), expected)
    assert torch.equal(generate(offloaded, 3), expected)
    assert len(calls) == 7 * SIZES["num_hidden_layers"]
    assert set(tmp_path.iterdir()) == files
    fresh = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(gradients(offloaded), gradients(fresh))


@repacks
def test_large_repacked_weights_are_equal_cold_and_warm(tmp_path, monkeypatch):
    monkeypatch.setitem(SIZES, "num_hidden_layers", 1)
    monkeypatch.setitem(SIZES, "intermediate_size", 8192)
    model, offloaded = load_both(in_four_bits(tmp_path, "llama", torch.float32), "700KB")
    scratch = offloaded.model.layers[0].mlp.up_proj.weight._state.repacked.stored.extents[0].file
    for cold in (False, False, True, True, False):
        if cold:
            drop_from_cache(f"/proc/self/fd/{scratch._writer.fileno()}")
        with torch.no_grad():
            assert torch.equal(offloaded(IDS).logits, model(IDS).logits)


@repacks
@pytest.mark.parametrize("when", ["at the start", "later"])
def test_without_room_on_a_disk_weights_are_repacked_at_every_read(tmp_path, monkeypatch, when):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    in_four_bits(tmp_path, "llama", torch.float32)
    if when == "later":
        monkeypatch.setattr(os, "pwrite", fail)
    else:
        full = shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    model, offloaded = load_both(tmp_path, "80KB")
    with pytest.warns(UserWarning, match="repacked at every read.*(size free|No space left)"):
        assert torch.equal(generate(offloaded, 2), generate(model, 2))


def test_a_renamed_attribute_of_bitsandbytes_is_an_error(tmp_path, monkeypatch):
    build = bitsandbytes.nn.Linear4bit.__init__

    def build_without_the_attribute(layer, *args, **kwargs):
        build(layer, *args, **kwargs)
        del layer.support_avx512bf16_for_cpu

    in_four_bits(tmp_path, "llama", torch.float32)
    monkeypatch.setattr(bitsandbytes.nn.Linear4bit, "__init__", build_without_the_attribute)
    with pytest.raises(RuntimeError, match="Linear4bit has no support_avx512bf16_for_cpu"):
        lockstep.offload_pretrained(tmp_path, budget="80KB")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_fp8_gives_equal_results_and_stays_narrow(tmp_path, family):
    model, offloaded = load_both(in_fp8(tmp_path, family), "60KB")
    assert torch.equal(generate(offloaded, 3), generate(model, 3))
    assert 0 < read_by_a_call(offloaded) < (tmp_path / "model.safetensors").stat().st_size
    assert torch.equal(gradients(offloaded), gradients(model))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("exponents", [torch.float8_e8m0fnu, torch.uint8], ids=str)
def test_fp8_scales_may_be_powers_of_two(tmp_path, family, exponents):
    model, offloaded = load_both(in_fp8(tmp_path, family, exponents=exponents), "60KB")
    assert torch.equal(generate(offloaded, 3), generate(model, 3))


def test_the_last_block_of_fp8_may_be_short_unless_it_is_fused(tmp_path):
    offloaded = lockstep.offload_pretrained(in_fp8(tmp_path, "llama", 48), budget="60KB")
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    scales = torch.kron(stored[f"{name}_scale_inv"], torch.ones(48, 48))[:128, :64]
    assert torch.equal(offloaded.get_parameter(name), (stored[name].float() * scales).bfloat16())
    with pytest.raises(ValueError, match=r"gate_up_proj .* not FP8 in blocks of \(48, 48\)"):
        lockstep.offload_pretrained(in_fp8(tmp_path / "fused", "mixtral", 48), budget="60KB")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(5, 7), (1024, 512), (1100, 300), (100, 3000), (3, 640, 200)])
def test_fp8_is_dequantized_to_the_bits_of_one_float32_product(shape, dtype):
    torch.manual_seed(0)
    weight = torch.randint(256, shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
    scales = torch.rand(*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 64))
    spread = scales.repeat_interleave(128, -2).repeat_interleave(64, -1)
    expected = (weight.float() * spread[..., : shape[-2], : shape[-1]]).to(dtype)
    found = BlockScales(scales, (128, 64), dtype).dequantize(weight)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_large_fp8_weight_takes_few_operators_and_a_buffer_of_its_own_size():
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            results.append(operator(*args, **kwargs or {}))
            return results[-1]

    results = []
    weight = torch.empty(28672, 8192, dtype=torch.float8_e4m3fn, device="meta")  # as in a 70B model
    scales = BlockScales(torch.empty(224, 64, device="meta"), (128, 128), torch.bfloat16)
    with Record():
        scales.dequantize(weight)
    assert len(results) <= 20  # The count includes the views.
    in_float32 = [r for r in results if torch.is_tensor(r) and r.dtype == torch.float32]
    assert max(r.untyped_storage().nbytes() for r in in_float32) <= weight.nbytes


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8-bit bitsandbytes"),
        ({"quant_method": "fp8", "weight_block_size": None}, "FP8 without blocks"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, scheme, name):
    transformers.LlamaConfig(quantization_config=scheme).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"is quantized with {name}, which cannot"):
        lockstep.offload_pretrained(tmp_path, budget="1MB")

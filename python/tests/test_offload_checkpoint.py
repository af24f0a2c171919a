"""Reading checkpoints, and the errors for bad ones."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load, save, save_file
from torch import nn

import lockstep
from lockstep._offload.checkpoint.listing import open_checkpoint

TENSORS = {"weight": torch.arange(12.0).view(3, 4), "bias": torch.arange(3.0)}
INDEX = "model.safetensors.index.json"


def offload(checkpoint, model=None, **options):
    model = nn.Linear(4, 3, device="meta") if model is None else model
    return lockstep.offload(model, checkpoint, **{"budget": "1KB"} | options)


@pytest.fixture
def shards(tmp_path):
    for name, tensor in TENSORS.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in TENSORS}}
    (tmp_path / INDEX).write_text(json.dumps(index, indent=2))
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_is_read_in_any_encoding(shards, encoding):
    (shards / INDEX).write_text((shards / INDEX).read_text(), encoding, newline="\r\n")
    for checkpoint in (shards, str(shards / INDEX)):
        assert offload(checkpoint)(torch.ones(4)).tolist() == [6, 23, 40]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bias.safetensors", None, "puts bias in bias.safetensors, which is missing"),
        ("bias.safetensors", save({"b": torch.ones(3)}), "which does not hold it"),
        ("bias.safetensors", save(TENSORS)[:-1], "bias.safetensors is cut short"),
        ("bias.safetensors", b"", "bias.safetensors is cut short"),
        ("bias.safetensors", b"version https://git-lfs", "run git lfs pull"),
        ("bias.safetensors", save({"bias": torch.ones(4)}), r"bias has the shape \(4,\), but"),
        ("bias.safetensors", save({"bias": torch.ones(3).char()}), "is torch.int8, but"),
        (INDEX, None, "has bias.safetensors and weight.safetensors, and no model"),
        (INDEX, b'{"weight_map": {"bias": 1}}', "is not JSON with a weight_map"),
        (INDEX, b'{"weight_map": {', "line 1 column 17"),
        (INDEX, b"[" * 100_000, "is not JSON with a weight_map"),
        ("model.safetensors", save({"net.weight": torch.ones(1)}), r"1 more\); it has net.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_checkpoint_is_named_and_leaves_the_model_alone(shards, name, content, message):
    (shards / name).unlink() if content is None else (shards / name).write_bytes(content)
    model = nn.Linear(4, 3, device="meta")
    with pytest.raises(ValueError, match=message) as refusal:
        offload(shards, model)
    assert "\nhint: " in str(refusal.value)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_bad_arguments_are_named(shards):
    with pytest.raises(FileNotFoundError, match="offload_pretrained takes a model's name"):
        offload("openai-community/gpt2")
    (shards / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="has no safetensors file"):
        offload(shards / "empty")
    for model in (nn.Linear(4, 3), offload(shards)):
        with pytest.raises(ValueError, match="no parameter on the meta device"):
            offload(shards, model)
    for device in ("meta", "auto"):
        with pytest.raises(ValueError, match=f"device is '{device}'"):
            offload(shards, device=device)
    with pytest.raises(TypeError, match="must be a path, not dict"):
        offload(TENSORS)
    torch.save(TENSORS, shards / "model.pt")
    with pytest.raises(ValueError, match="hint: convert it once"):
        offload(shards / "model.pt")


def test_a_folder_of_diffusers_gives_its_plain_weights(tmp_path):
    (tmp_path / "unet").mkdir()
    save_file(TENSORS, tmp_path / "unet/diffusion_pytorch_model.safetensors")
    zeros = {name: tensor.half() * 0 for name, tensor in TENSORS.items()}
    save_file(zeros, tmp_path / "unet/diffusion_pytorch_model.fp16.safetensors")
    assert offload(tmp_path / "unet")(torch.ones(4)).tolist() == [6, 23, 40]
    with pytest.raises(FileNotFoundError, match="in subfolders: unet"):
        offload(tmp_path)


def test_buffers_that_the_checkpoint_lacks_are_named(shards):
    model = nn.Linear(4, 3, device="meta")
    model.register_buffer("scale", torch.ones(1, device="meta"))
    with pytest.raises(ValueError, match="the buffer scale is on the meta device"):
        offload(shards, model)
    model.scale = torch.ones(1)
    with pytest.warns(UserWarning, match="lacks the buffer scale, which keeps its initial value"):
        offload(shards, model)


def test_scalars_empty_tensors_and_long_conversions(tmp_path):
    tensors = {"a": torch.tensor(2.0), "b": torch.ones(0, 3), "c": torch.randn(600_000).half()}
    save_file(tensors, tmp_path / "odd.safetensors")
    model = nn.ParameterDict({k: torch.empty(v.shape, device="meta") for k, v in tensors.items()})
    offload(tmp_path, model, budget="3MB")
    assert all(torch.equal(model[name], tensor.float()) for name, tensor in tensors.items())


@given(st.lists(st.tuples(st.integers(0, 150), st.binary(max_size=2)), max_size=2))
def test_a_damaged_file_is_read_as_safetensors_reads_it(tmp_path_factory, edits):
    content = bytearray(save(TENSORS))
    for at, replacement in edits:
        content[at : at + len(replacement)] = replacement
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    path.write_bytes(content)
    try:
        expected = load(bytes(content))
    except SafetensorError:
        with pytest.raises(ValueError, match="is not a safetensors file"):
            open_checkpoint(path)
    else:
        found = {k: v.read(expected[k].dtype) for k, v in open_checkpoint(path).items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@given(st.integers(-3, 2), st.integers(-4, 3), st.integers(-4, 3), st.integers(1, 4))
def test_stored_tensors_fuse_and_split_as_real_ones_do(tmp_path_factory, cat, stack, cut, chunks):
    def rearrange(a, b):
        fused = torch.stack([torch.cat([a, b], dim=cat), torch.cat([b, a], dim=cat)], dim=stack)
        return torch.chunk(fused, chunks, dim=cut)

    real = dict(zip("ab", torch.arange(48.0).view(2, 2, 3, 4).unbind(), strict=True))
    path = tmp_path_factory.getbasetemp() / "parts.safetensors"
    save_file({name: tensor.clone() for name, tensor in real.items()}, path)
    found = [part.read(torch.float32) for part in rearrange(**open_checkpoint(path))]
    torch.testing.assert_close(found, list(rearrange(**real)), rtol=0, atol=0)

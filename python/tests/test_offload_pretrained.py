"""How offload_pretrained finds and builds a model, and what it refuses."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import transformers

import lockstep
from offloading import (
    IDS,
    build,
    generate,
    load_pair,
    size,
)
from support import make_model


@pytest.fixture
def pair(tmp_path):
    return functools.partial(load_pair, tmp_path / "checkpoint")


def test_a_base_model_takes_its_part_of_a_checkpoint(pair):
    model, offloaded = pair("llama")
    base = lockstep.offload_pretrained(
        offloaded.name_or_path, budget="40KB", model_class=transformers.AutoModel
    )
    assert torch.equal(base(IDS).last_hidden_state, model.model(IDS).last_hidden_state)


def test_a_head_that_is_stored_beside_its_tied_embedding_keeps_its_values(tmp_path):
    make_model(tie_word_embeddings=False).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, tie_word_embeddings=True)
    offloaded = lockstep.offload_pretrained(tmp_path, budget="40KB", tie_word_embeddings=True)
    assert torch.equal(offloaded(IDS).logits, model(IDS).logits)


def test_a_subfolder_gives_its_own_weights(tmp_path):
    model = build("llama").eval()
    model.save_pretrained(tmp_path)
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path / "tuned")
    offloaded = lockstep.offload_pretrained(
        tmp_path, budget="1MB", subfolder="tuned", trust_remote_code=False, torch_dtype="auto"
    )
    assert torch.equal(offloaded.model.norm.weight, model.model.norm.weight)


def test_the_hubs_options_reach_the_hub(tmp_path):
    """The model is in no cache but this one."""
    commit, repository = "0" * 40, tmp_path / "models--nobody--llama"
    build("llama").save_pretrained(repository / "snapshots" / commit)
    hub = {"cache_dir": tmp_path, "revision": commit, "local_files_only": True}
    assert lockstep.offload_pretrained("nobody/llama", budget="1MB", **hub)(IDS).logits.any()


def test_what_cannot_be_built_is_named(pair, tmp_path):
    directory = pair("llama")[1].name_or_path
    with pytest.raises(TypeError, match="load_in_4bit is neither an argument"):
        lockstep.offload_pretrained(directory, budget="1MB", load_in_4bit=True)
    for key, value in {"device_map": "auto", "trust_remote_code": True}.items():
        with pytest.raises(TypeError, match=f"does not take {key}\nhint: leave it out"):
            lockstep.offload_pretrained(directory, budget="1MB", **{key: value})
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="is not JSON with a base_model_name_or_path"):
        lockstep.offload_pretrained(tmp_path, budget="1MB")
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(FileNotFoundError, match="neither a model's name nor a directory"):
        lockstep.offload_pretrained(str(tmp_path / "typo"), budget="1MB")
    transformers.LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="hint: pass model_class"):
        lockstep.offload_pretrained(tmp_path, budget="1MB")


HUB_MODEL = "google-t5/t5-small"
DOWNLOAD = """
import sys, huggingface_hub
files = ["*config.json", "model.safetensors"]
try:
    huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=files)
except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
    print(repr(error))
"""


def test_a_real_checkpoint_from_the_hub():
    # huggingface_hub reads this variable once, so the download needs its own process.
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-c", DOWNLOAD, HUB_MODEL]
    if reason := subprocess.check_output(command, env=online, text=True):
        pytest.skip(f"the hub cannot be reached: {reason}")
    model = transformers.T5ForConditionalGeneration.from_pretrained(HUB_MODEL)
    offloaded = lockstep.offload_pretrained(HUB_MODEL, budget="100MB")
    assert size(model) > 240e6
    for tokens in (4, 2):
        assert torch.equal(generate(offloaded, tokens), generate(model, tokens))

"""Offloaded models against the same models in memory."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import lockstep
from forked import fork, join_as_launched
from support import VOCABULARY, make_model

IDS = torch.randint(1, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
PIXELS = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}


def build(family):
    torch.manual_seed(0)
    if family == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 3, "num_heads": 2}
        config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)
    if family == "vit":
        config = transformers.ViTConfig(image_size=16, patch_size=4, intermediate_size=48, **SMALL)
        return transformers.ViTForImageClassification(config)
    if family == "resnet":
        config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 32], depths=[3, 3])
        model = transformers.ResNetForImageClassification(config)
        model(PIXELS)  # moves the running statistics, which are buffers
        return model
    if family == "deberta-v2":  # reads its relative embeddings outside their module
        options = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], **SMALL}
        config = transformers.DebertaV2Config(
            vocab_size=VOCABULARY, intermediate_size=48, max_position_embeddings=16, **options
        )
        return transformers.DebertaV2ForTokenClassification(config)
    experts = {"num_local_experts": 12} if family == "mixtral" else {}
    return make_model(family, num_hidden_layers=4, max_position_embeddings=64, **experts)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Return a function that gives a family's model in memory, and offloaded to a share of it."""
    directories = {}

    def load(family, share=0.4, **options):
        if family not in directories:
            directories[family] = tmp_path_factory.mktemp(family)
            build(family).save_pretrained(directories[family], max_shard_size="60KB")
        config = transformers.AutoConfig.from_pretrained(directories[family])
        kind = getattr(transformers, config.architectures[0])
        model = kind.from_pretrained(directories[family], **options)
        budget = int(share * size(model))
        return model, lockstep.offload_pretrained(directories[family], budget=budget, **options)

    return load


def size(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def inputs(family):
    if family in ("vit", "resnet"):
        return {"pixel_values": PIXELS}
    return {"input_ids": IDS} | ({"decoder_input_ids": IDS[:, :4]} if family == "t5" else {})


def generate(model, tokens):
    done = model.generate(
        IDS,
        attention_mask=torch.ones_like(IDS),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(done.logits)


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
    with torch.no_grad():
        for batch in lockstep.PackedLoader(rows, 40, model=[model, offloaded]):
            assert torch.equal(offloaded(**batch).loss, model(**batch).loss)
    assert offloaded.offload_stats.plans == 1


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


def with_lora(model, checkpointing):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    if checkpointing is not None:
        model.activation_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return peft.get_peft_model(model.train(), config)


def train(model, family, steps, autocast=False):
    """Return the gradients of each step, in one tensor."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.1)
    torch.manual_seed(2)  # for dropout
    gradients = []
    for _ in range(steps):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**inputs(family)).logits.float().square().mean()
        loss.backward()
        gradients += [parameter.grad.flatten() for parameter in trained]
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat(gradients)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "checkpointing"),
    [(family, way) for family in ("llama", "gpt2", "t5", "vit") for way in (None, "plain")]
    + [("llama", "reentrant")],
)
def test_lora_gradients_are_equal(pair, family, checkpointing):
    model, offloaded = (with_lora(model, checkpointing) for model in pair(family))
    expected = train(model, family, 3)
    assert expected.count_nonzero() > len(expected) / 2
    assert torch.equal(train(offloaded, family, 3), expected)
    assert offloaded.offload_stats.plans == 1


def test_autocast_keeps_no_copy_of_a_weight_for_the_backward_pass(pair):
    model, offloaded = (with_lora(model, None) for model in pair("llama"))
    assert torch.equal(train(offloaded, "llama", 2, True), train(model, "llama", 2, True))

    def saved_heads(model):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
        with hooks, torch.autocast("cpu"):
            model(IDS)
        return [type(t) is torch.Tensor for t in saved if t.shape == (32, VOCABULARY)]

    assert (saved_heads(model), saved_heads(offloaded)) == ([True], [False])


def test_adapters_are_saved_and_the_model_is_not(pair, tmp_path):
    model, offloaded = pair("llama")
    with pytest.raises(RuntimeError, match=r"is offloaded.*\nhint: .*save only what you trained"):
        offloaded.save_pretrained(offloaded.name_or_path)
    assert torch.equal(generate(offloaded, 2), generate(model, 2))  # the checkpoint is intact

    with_lora(model, None).save_pretrained(tmp_path / "expected")
    with_lora(offloaded, None).save_pretrained(tmp_path / "found")
    found, expected = (
        tmp_path / name / "adapter_model.safetensors" for name in ("found", "expected")
    )
    assert found.read_bytes() == expected.read_bytes()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word")
@pytest.mark.parametrize("tied", [False, True])
def test_adapters_on_the_head_and_the_embedding_are_saved_and_loaded(tmp_path, tied):
    import peft

    make_model(tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    loaders = {
        "expected": lambda: transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base"),
        "found": lambda: lockstep.offload_pretrained(tmp_path / "base", budget="20KB"),
    }
    logits = []
    for name, load in loaders.items():
        config = peft.LoraConfig(
            target_modules=["lm_head", "embed_tokens"], init_lora_weights=False
        )
        base = load()
        torch.manual_seed(1)
        peft.get_peft_model(base, config).save_pretrained(tmp_path / name)
        logits.append(peft.PeftModel.from_pretrained(load(), tmp_path / "expected")(IDS).logits)
    saved = [(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in loaders]
    assert saved[0] == saved[1]
    assert torch.equal(*logits)


@pytest.mark.parametrize("folder", ["base", "adapter"])
def test_a_saved_adapter_is_applied_as_from_pretrained_does(tmp_path, folder):
    build("llama").save_pretrained(tmp_path / "base")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    plain = base(IDS).logits
    with_lora(base, None).save_pretrained(tmp_path / folder)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)(IDS).logits
    assert not torch.equal(expected, plain)
    offloaded = lockstep.offload_pretrained(tmp_path / folder, budget="40KB")
    assert torch.equal(offloaded(IDS).logits, expected)


def trained_in_trainer(rank, directory):
    import peft

    join_as_launched(rank, 2)
    rows = [{"input_ids": row, "labels": row} for row in torch.cat([IDS, IDS.flip(1)] * 2)]
    settings = {"per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd"}
    adapters = []
    for base in (
        transformers.LlamaForCausalLM.from_pretrained(directory / "base"),
        lockstep.offload_pretrained(directory / "base", budget="40KB"),
    ):
        torch.manual_seed(rank)  # so that only DDP's broadcast makes the ranks agree
        model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
        args = transformers.TrainingArguments(directory, use_cpu=True, max_steps=2, **settings)
        transformers.Trainer(model, args, train_dataset=rows).train()
        adapters.append([p.tolist() for p in model.parameters() if p.requires_grad])
    return adapters


def test_adapters_train_in_trainer_on_two_ranks(tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    (expected, found), (_, other) = fork(2, trained_in_trainer, tmp_path)
    assert expected == found == other
    assert (tmp_path / "checkpoint-2/adapter_model.safetensors").exists()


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

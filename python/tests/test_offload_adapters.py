"""Training, saving and loading PEFT adapters on an offloaded model."""

import functools

import peft
import pytest
import torch
import transformers

import lockstep
from forked import fork, join_as_launched
from offloading import (
    IDS,
    build,
    generate,
    load_pair,
    train,
    with_lora,
)
from support import VOCABULARY, make_model


@pytest.fixture
def pair(tmp_path):
    return functools.partial(load_pair, tmp_path / "checkpoint")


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

"""Recurrent layers and sparse attention in the trainers, in bf16, with LoRA and on two ranks."""

import peft
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kinds
import lockstep
import recipes
import zoo
from calls import counting, forked_rows, labelled, padded
from forked import fork, join_as_launched
from kinds import assert_same_gradient, gradient
from scanning import FAMILIES
from trees import distinct_tokens

KINDS = ["qwen3_5_text", "nemotron_h", "deepseek_v32", "minimax"]
ROWS = [
    {"input_ids": ids, "labels": ids}
    for ids in forked_rows((60, 7, 50, 21, 45, 38, 70, 5), prefix=40)
]


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "bloom"])
def test_a_trainer_takes_the_same_steps(method, family, caplog):
    case = {"family": family, "model": FAMILIES.get(family, {}), "lora": method == "DPO"}
    case["learning_rate"] = 0.005  # Larger steps of this tiny model magnify rounding.
    recipes.assert_same(recipes.both(method, system=30, gradient_checkpointing=True, **case))
    assert "since" not in caplog.text.replace("packed, since", "")


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_is_not_taken_for_a_fault(kind):
    model = zoo.tiny_model(kind).bfloat16()
    (batch,) = lockstep.pack_step(ROWS, 512, model=model, share_prefixes=True)
    assert batch["input_ids"].numel() == distinct_tokens(ROWS)


def make(kind, lora):
    model = zoo.tiny_model(kind).train()
    if lora:
        names = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and "layers" in n]
        names = [name for name in names if not name.endswith("out_proj")]  # PEFT refuses Mamba's.
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=names, init_lora_weights=False)
        )
        model.enable_input_require_grads()
    return model


def sharded(kind, lora):
    """With LoRA, each adapter is a unit of its own, which gathers its weights in each call."""
    model, mesh = make(kind, lora), init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = [m for name, m in model.named_modules() if name.endswith("lora_A.default")]
    layers = [m for m in model.modules() if type(m).__name__.endswith(("DecoderLayer", "Block"))]
    for module in *adapters, *reversed(layers), model:
        fully_shard(module, mesh=mesh)
    return model


def through_the_loader(model, rank):
    loader = lockstep.PackedLoader(
        ROWS, 128, model=model, share_prefixes=True, gradient_accumulation_steps=2
    )
    (step,) = loader.steps()
    for batch in step:
        (model(**batch).loss * 2).backward()


def through_pack_model(model, rank):
    batch = labelled(padded([row["input_ids"] for row in ROWS[rank::2]]))
    total = sum(len(row["labels"]) - 1 for row in ROWS)
    loss = lockstep.pack_model(model)(**batch).loss
    (loss * (batch["labels"] != -100).sum() * 2 / total).backward()


def on_two_ranks(rank, way, lora):
    join_as_launched(rank, 2)
    results = {}
    for kind in KINDS:
        model = sharded(kind, lora)
        with counting(model) as tokens:
            way(model, rank)
        results[kind] = gradient(model).tolist(), tokens[-1]
    return results


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("way", [through_the_loader, through_pack_model])
def test_fsdp2_with_checkpointing(way, lora):
    results = fork(2, on_two_ranks, way, lora)
    for kind in KINDS:
        model = make(kind, lora)
        kinds.backward_alone(kinds.Case(model, "", ROWS))
        want = gradient(model)
        for got, _ in (result[kind] for result in results):
            assert_same_gradient(torch.tensor(got), want)
        computed = sum(result[kind][1] for result in results)
        assert computed < 0.8 * sum(len(row["labels"]) for row in ROWS)

"""The tiled head beside the whole logits, on two real ranks under FSDP and DeepSpeed."""

import tempfile

import pytest
import torch
from accelerate.state import DistributedType, PartialState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import lockstep
from calls import labelled, padded
from forked import fork, join_as_launched
from heads import TILE, VOCABULARY, Watch
from lockstep._model.head import hooks, tiles
from support import make_model, make_rows
from test_sharded_trainers import COMMON, SETUPS, whole_weights
from test_sharded_trainers import Watch as Start


def model_loss(model, batch):
    return model(**batch).loss


def loss_and_logits(model, batch):
    output = model(**batch)
    return output.loss + output.logits[batch["attention_mask"].bool()].square().mean()


def from_log_probs(model, batch):
    return -lockstep.log_probs(model, batch).sum() / (batch["labels"][:, 1:] != -100).sum()


def train(setup, directory, loss, is_plain):
    class Job(Trainer):
        def compute_loss(self, model, inputs, **_):
            with Watch() as self.watch:
                return loss(model, inputs)

    options = COMMON | SETUPS[setup] | {"per_device_train_batch_size": 3, "max_steps": 2}
    args = TrainingArguments(tempfile.mkdtemp(dir=directory), **options)
    model = AutoModelForCausalLM.from_pretrained(directory)
    torch.manual_seed(0)
    if "LoRA" in setup:
        model = get_peft_model(
            model, LoraConfig(lora_alpha=64, target_modules=["lm_head", "v_proj"])
        )
    trainer = Job(
        model if is_plain else lockstep.pack_model(model),
        args,
        lambda rows: labelled(padded([row["input_ids"] for row in rows])),
        [{"input_ids": row["input_ids"] * 3} for row in make_rows(24, 40)],
    )
    trainer.add_callback(start := Start(trainer, model.get_input_embeddings()))
    trainer.train()
    return whole_weights(trainer) - start.before, trainer.watch.most_tokens


def on_a_rank(rank, setup, directory):
    import deepspeed

    join_as_launched(rank, 2)
    hooks._FEWEST_ON_CPU, tiles._CPU_TILE = 1, (1, TILE)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would be compiled
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    results = []
    for plain, losses in (
        (model_loss, [model_loss, from_log_probs]),
        (loss_and_logits, [loss_and_logits]),
    ):
        want, _ = train(setup, directory, plain, is_plain=True)
        for loss in losses:
            got, most_tokens = train(setup, directory, loss, is_plain=False)
            results.append((loss.__name__, float((got - want).norm() / want.norm()), most_tokens))
    return results


@pytest.mark.parametrize("setup", [name for name in SETUPS if name != "Liger"])
def test_the_same_training_from_tiles(setup, tmp_path):
    options = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "final_logit_softcapping": 2.0}
    make_model("gemma2", tie_word_embeddings="LoRA" not in setup, **options).save_pretrained(
        tmp_path
    )
    for results in fork(2, on_a_rank, setup, str(tmp_path)):
        for name, error, most_tokens in results:
            assert error < 1e-3, name
            assert name == "loss_and_logits" or most_tokens <= TILE, name

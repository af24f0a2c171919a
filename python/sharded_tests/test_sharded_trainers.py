"""SFT and DPO beside plain TRL, on two real ranks under FSDP, DeepSpeed and Liger."""

import logging
import random
import tempfile
import types

import pytest
import torch
import torch.distributed as dist
import trl
from accelerate.state import DistributedType, PartialState
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

import kinds
import lockstep
import zoo
from calls import forked_rows, labelled, padded
from forked import fork, join_as_launched
from recipes import tokenizer
from support import VOCABULARY, make_model

ROWS, STEPS = 8, 3  # Each step has all rows, so that every way takes the same steps.
COMMON = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "num_train_epochs": STEPS}
COMMON |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": False}
COMMON |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
COMMON |= {"dataloader_pin_memory": False}


def zero(stage, **more):
    automatic = "train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps"
    sharding = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    sharding.update(stage3_param_persistence_threshold=0)
    config = {"zero_optimization": sharding, "gradient_clipping": 0, **more}
    return {"deepspeed": config | dict.fromkeys(automatic, "auto")}


FSDP1 = {"version": 1, "sync_module_states": False}
SETUPS = {
    "FSDP1": {"fsdp": True, "fsdp_config": FSDP1},
    "FSDP1 with LoRA, keeping gathered weights": {
        "fsdp": True,
        "fsdp_config": FSDP1 | {"reshard_after_forward": "shard_grad_op"},
    },
    "FSDP2": {"fsdp": True, "fsdp_config": {"version": 2}},
    "ZeRO-2": zero(2),
    "ZeRO-3": zero(3),
    "Liger": {
        "use_cpu": True,
        "use_liger_kernel": True,
        # The first two need a GPU, and the last takes minutes in Triton's interpreter.
        "liger_kernel_config": {"rms_norm": False, "swiglu": False, "rope": False},
    },
}
WAYS = "pack_model", "exchange", "trainer", "max_tokens"


class LoaderSFTTrainer(lockstep.PackedTrainer, trl.SFTTrainer):
    pass


def dataset(method):
    draw = random.Random(0)

    def text(most):
        return "".join(f" w{draw.randrange(3, VOCABULARY)}" for _ in range(draw.randint(2, most)))

    system, names = text(2) * 8, ["completion"] if method == "SFT" else ["chosen", "rejected"]
    rows = ({"prompt": system + text(30), **{n: text(30) for n in names}} for _ in range(ROWS))
    return Dataset.from_list(list(rows))


def whole_weights(trainer):
    if trainer.is_deepspeed_enabled:
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
            return torch.cat([p.detach().flatten().clone() for p in trainer.model.parameters()])
    state = trainer.model.state_dict().values()
    return torch.cat([getattr(t, "full_tensor", t.detach)().flatten() for t in state])


class Watch(TrainerCallback):
    """Keeps the weights that training starts from, and counts the tokens of the last step."""

    def __init__(self, trainer, layer):
        self.trainer, self.tokens = trainer, 0
        layer.register_forward_pre_hook(self.count)

    def count(self, _, args):
        self.tokens += args[0].shape[:-1].numel()

    def on_train_begin(self, *_, **__):
        self.before = whole_weights(self.trainer)

    def on_step_begin(self, *_, **__):
        self.tokens = 0


def train(setup, method, way, directory):
    args = getattr(trl, f"{method}Config")(
        tempfile.mkdtemp(dir=directory), **COMMON | SETUPS[setup]
    )
    models = [AutoModelForCausalLM.from_pretrained(directory) for _ in range(2)]
    for model in models if way in ("pack_model", "exchange") else ():
        lockstep.pack_model(model, process_group=dist.group.WORLD if way == "exchange" else None)
    given = {"args": args, "train_dataset": dataset(method), "processing_class": tokenizer()}
    if "LoRA" in setup:
        given["peft_config"] = LoraConfig(lora_alpha=64, target_modules="all-linear")
    elif method == "DPO":
        given["ref_model"] = models[1]
    kind = getattr(trl, f"{method}Trainer")
    if way == "trainer":
        kind = getattr(lockstep, f"Packed{method}Trainer")
    elif way == "max_tokens":
        kind = LoaderSFTTrainer if method == "SFT" else lockstep.PackedDPOTrainer
        given["max_tokens"] = 160
    layer = next(m for name, m in models[0].named_modules() if name.endswith(".0.mlp"))
    torch.manual_seed(0)
    trainer = kind(models[0], **given)
    trainer.add_callback(watch := Watch(trainer, layer))
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return (whole_weights(trainer) - watch.before).tolist(), losses, watch.tokens


def on_a_rank(rank, setup, directory, methods=("SFT", "DPO"), ways=WAYS):
    import deepspeed

    join_as_launched(rank, 2)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would be compiled
    if "use_cpu" not in SETUPS[setup]:  # accelerate shards only if it takes the ranks for GPUs.
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    lines = []
    logging.getLogger("lockstep").addFilter(lambda record: lines.append(record.getMessage()))
    cases = ((method, way) for method in methods for way in ("plain", *ways))
    return {case: train(setup, *case, directory) for case in cases} | {"lines": lines}


@pytest.fixture(scope="module", params=SETUPS)
def results(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    make_model(initializer_range=0.2, tie_word_embeddings=False).save_pretrained(directory)
    return fork(2, on_a_rank, request.param, str(directory))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_the_same_training_from_fewer_tokens(results, method, way):
    assert_same_from_fewer_tokens(results, method, way)


@pytest.mark.parametrize(
    ("kind", "setup"),
    [("qwen3_5_text", "ZeRO-3"), ("bloom", "FSDP1 with LoRA, keeping gathered weights")],
)
def test_mixers_whose_parts_gather_their_own_weights(setup, kind, tmp_path):
    """The first model's mixers follow segments, and the second's run on each sample apart."""
    zoo.tiny_model(kind).save_pretrained(tmp_path)
    results = fork(2, on_a_rank, setup, str(tmp_path), ["SFT"], ways := ["pack_model", "trainer"])
    for way in ways:
        assert_same_from_fewer_tokens(results, "SFT", way)


def assert_same_from_fewer_tokens(results, method, way):
    for result in results:
        (got, our_losses, _), (want, losses, _) = result[method, way], result[method, "plain"]
        got, want = torch.tensor(got), torch.tensor(want)
        assert (got - want).norm() < 1e-3 * want.norm()
        assert len(losses) == STEPS
        assert our_losses == pytest.approx(losses, rel=1e-3)
    ours, plain = (sum(result[method, w][2] for result in results) for w in (way, "plain"))
    assert ours < 0.95 * plain


def test_nothing_falls_back(results):
    usual = "lockstep: batches are packed", "lockstep: training rows are not cut"
    usual += "lockstep: batches of up to", "lockstep: with max_tokens", "lockstep: the first step"
    usual += ("lockstep: the run had",)
    lines = results[0]["lines"]
    assert lines
    assert [line for line in lines if "stay whole" in line or not line.startswith(usual)] == []


@pytest.mark.parametrize("way", ["pack_model", "shared prefixes"])
def test_ligers_fused_loss(way):
    from liger_kernel.transformers.model.llama import lce_forward

    rows = forked_rows((30, 7, 25, 9))
    batch, plain, model = (
        labelled(padded(rows)),
        make_model(vocab_size=150),
        make_model(vocab_size=150),
    )
    plain(**batch).loss.backward()
    model.train().forward = types.MethodType(lce_forward, model)
    if way == "pack_model":
        lockstep.pack_model(model)
    else:
        (batch,) = lockstep.pack_step(rows, 128, model=model, group_size=4, share_prefixes=True)
        assert batch["input_ids"].numel() == sum(map(len, rows)) - 18
    model(**batch).loss.backward()
    kinds.assert_same_gradient(kinds.gradient(model), kinds.gradient(plain))

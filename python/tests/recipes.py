"""Small recipes for each of TRL's trainers and for Trainer, to run with and without Lockstep."""

import random
import tempfile

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import save_model
from tokenizers import Tokenizer, models, pre_tokenizers

import lockstep
from support import VOCABULARY, make_model, weights

COMMON = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "max_steps": 3, "bf16": False}
COMMON |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
COMMON |= {"logging_steps": 1, "gradient_checkpointing": False, "gradient_accumulation_steps": 2}


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", pad_token="w2"
    )


def texts(*columns, system=0):
    """Return rows of random words. Most prompts begin with the same ``system`` words."""
    draw = random.Random(0)

    def text(words):
        return "".join(f" w{draw.randrange(3, VOCABULARY)}" for _ in range(words))

    rows = [{name: text(draw.randint(1, 12)) for name in columns} for _ in range(21)]
    start = text(system)
    return Dataset.from_list(
        [row | {"prompt": start * bool(n % 5) + row["prompt"]} for n, row in enumerate(rows)]
    )


def reward(completion_ids, **_):
    return [sum(tokens) % 5 / 5 for tokens in completion_ids]


def inputs_of(method, system):
    """Return the arguments of a trainer that hold its data, and the settings that go with them."""
    if method in ("DPO", "Reward"):
        return {"train_dataset": texts("prompt", "chosen", "rejected", system=system)}, {}
    if method in ("GRPO", "RLOO"):
        sampling = {"num_generations": 4, "max_completion_length": 9, "temperature": 0.8}
        return {"train_dataset": texts("prompt", system=system), "reward_funcs": reward}, sampling
    rows = texts("prompt", "completion", system=system)
    if method == "KTO":
        rows = rows.add_column("label", [n % 3 > 0 for n in range(len(rows))])
    if method:
        return {"train_dataset": rows}, {}

    def tokenize(row):
        prompt, completion = tokenizer()([row["prompt"], row["completion"]]).input_ids
        return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}

    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    return {"train_dataset": list(map(tokenize, rows)), "data_collator": collator}, {}


def new_trainer(
    method, packed, directory, family="llama", lora=False, system=0, ours=(), extend=None, **config
):
    """Return TRL's trainer for a method, or Trainer if the method is "", or Lockstep's own."""
    model = make_model(family, initializer_range=0.2, num_labels=1, **config.pop("model", {}))
    kind = transformers.AutoModelForCausalLM
    if method == "Reward":
        kind = transformers.AutoModelForSequenceClassification
        model = kind.from_config(model.config)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(directory)  # the model's own method saves only on rank 0
    save_model(model, f"{directory}/model.safetensors")

    given, settings = inputs_of(method, system)
    load = config.pop("load", kind.from_pretrained)
    given.update(model=load(directory), processing_class=tokenizer())
    if lora:
        task = "SEQ_CLS" if method == "Reward" else "CAUSAL_LM"
        given.update(peft_config=LoraConfig(task_type=task, target_modules="all-linear"))
    if "eval_strategy" in config:
        given.update(eval_dataset=given["train_dataset"])
    arguments = getattr(trl, f"{method}Config") if method else transformers.TrainingArguments
    settings = COMMON | {"per_device_train_batch_size": 4} | settings | config
    given.update(args=arguments(directory, **settings))
    trainer = getattr(trl if method else transformers, f"{method}Trainer")
    if packed:
        trainer = getattr(lockstep, f"Packed{method}Trainer")
        given.update(ours)
        if given.get("ref_model") == "offloaded":
            given.update(ref_model=lockstep.offload_pretrained(directory, budget="32KiB"))
    return (extend(trainer) if extend else trainer)(**given)


def logs_of(trainer):
    """Return a trainer's logs, without their times."""
    timed = "_time", "runtime", "_per_second"
    history = trainer.state.log_history
    return [{name: log[name] for name in log if not name.endswith(timed)} for log in history]


def train(method, packed, directory, **case):
    """Return the change in the weights, and the logs."""
    trainer = new_trainer(method, packed, directory, **case)
    before = weights(trainer.model)
    trainer.train()
    return (weights(trainer.model) - before).tolist(), logs_of(trainer)[:-1]


def both(method, **case):
    results = []
    for packed in False, True:
        with tempfile.TemporaryDirectory() as directory:
            results.append(train(method, packed, directory, **case))
    return results


def assert_same(results):
    (want, their_logs), (got, our_logs) = results
    got, want = torch.tensor(got), torch.tensor(want)
    assert (got - want).norm() < 1e-3 * want.norm()
    assert len(our_logs) >= 3
    for ours, theirs in zip(our_logs, their_logs, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4, nan_ok=True)

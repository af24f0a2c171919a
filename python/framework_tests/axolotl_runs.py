"""Trains a tiny model with ``axolotl train``, each time on newly forked ranks."""

import json
import os
import random
import tempfile
from pathlib import Path

import yaml

import forked
from recipes import tokenizer
from support import VOCABULARY, make_model

# axolotl patches libraries for good, so each run needs new processes. They start with it imported.
forked.PRELOAD.append("axolotl_rank")
os.environ.update(TRITON_INTERPRET="1", AXOLOTL_METRIC_NDIGITS="8")

PLUGIN = "lockstep.axolotl.Plugin"
ROWS = 32
TEMPLATE = (
    "{% for m in messages %}{{ ' w4 ' if m.role == 'assistant' else ' w3 ' }}{{ m.content }} w0"
    "{% endfor %}{{ ' w4 ' if add_generation_prompt }}"
)
# With plain SGD, the change in the weights is the sum of the steps' gradients.
COMMON = {
    "base_model": "model",
    "attn_implementation": "sdpa",
    "datasets": [{"path": "conversations.jsonl", "type": "chat_template"}],
    "sequence_len": 128,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "optimizer": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler": "constant",
    "warmup_steps": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "seed": 0,
}
ON_A_CPU = {"bf16": False, "fp16": False, "tf32": False}
ON_A_CPU |= {"dataset_num_proc": 1, "dataloader_num_workers": 0, "dataloader_pin_memory": False}


def write_project(directory):
    """Write a model, and a dataset of each kind. Most rows begin with one system prompt."""
    draw = random.Random(0)

    def text(most):
        return " ".join(f"w{draw.randrange(5, VOCABULARY)}" for _ in range(draw.randint(2, most)))

    def says(role, content):
        return [{"role": role, "content": content}]

    system, rows = " ".join(text(2) for _ in range(12)), []
    for number in range(ROWS):
        question = f"{system * bool(number % 8)} {text(10)}".strip()
        good, bad = says("assistant", text(12)), says("assistant", text(12))
        rows.append((says("user", question), good, bad))
    datasets = {
        "conversations": [{"messages": asks + good} for asks, good, _ in rows],
        "documents": [{"text": asks[0]["content"]} for asks, *_ in rows],
        "prompts": [{"prompt": asks} for asks, *_ in rows],
        "pairs": [
            {"prompt": asks[0]["content"], "chosen": asks + good, "rejected": asks + bad}
            for asks, good, bad in rows
        ],
        "texts": [
            dict.fromkeys(["prompt", "input"], asks[0]["content"])
            | {"system": "", "label": number % 3 > 0}
            | {"chosen": f" {good[0]['content']}", "rejected": f" {bad[0]['content']}"}
            for number, (asks, good, bad) in enumerate(rows)
        ],
    }
    for name, lines in datasets.items():
        (directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    words = tokenizer()
    words.chat_template = TEMPLATE
    for name, family in {"model": "llama", "experts": "mixtral"}.items():
        model = make_model(family, initializer_range=0.2, tie_word_embeddings=False)
        model.save_pretrained(directory / name)
        words.save_pretrained(directory / name)


def train(project, config, ranks=1):
    """Return what each rank did with a config, as ``axolotl_rank.Observer`` describes."""
    directory = Path(tempfile.mkdtemp(dir=project))
    plugins = [*config.get("plugins", ()), "axolotl_rank.Observer"]
    config = ON_A_CPU | config | {"plugins": plugins, "output_dir": str(directory)}
    config = {key: value for key, value in config.items() if value is not None}
    (directory / "config.yml").write_text(yaml.safe_dump(config))
    return forked.fork(ranks, on_a_rank, "train", project, directory)


def on_a_rank(rank, function, *args):
    import axolotl_rank  # Only the ranks import axolotl.

    return getattr(axolotl_rank, function)(rank, *args)


def with_plugin(config):
    return config | {"plugins": [PLUGIN, *config.get("plugins", ())]}


def both(project, changes, ranks=1):
    """Return the ranks of axolotl's own run of a config, and those of the run with the plug-in."""
    config = COMMON | changes
    return train(project, config, ranks), train(project, with_plugin(config), ranks)

"""Measured time of stock trainers and plain loops, with and without pack_model.

The first step, in which the model is checked, is timed apart.
"""

import argparse
import copy
import json
import logging
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import common
import datasets
import huggingface_hub.constants
import numpy as np
import torch
import torch.distributed as dist
import transformers
import trl
from segments import Stopwatch, gain, timed, word_tokenizer
from torch.multiprocessing.spawn import spawn

import lockstep

VOCABULARY, STEPS = 4096, 7
# Qwen3-1.7B at an eighth of its width, with a like share of its work in the head.
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
DIVISORS = {"chat": 8, "agent": 16}  # of each message's length, to suit that width
QUIET: dict[str, Any] = {"save_strategy": "no", "report_to": [], "use_cpu": True, "bf16": False}
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_STEPS = 10


def new_model(scores: bool = False) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3", vocab_size=VOCABULARY, num_labels=1, **SIZES
    )
    if scores:
        return transformers.AutoModelForSequenceClassification.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def preference_rows(path: Path, divisor: int) -> list[dict[str, str]]:
    """Make each conversation a pair. The rejected answer is as long as the next row's chosen one.

    A line lists a conversation's messages as [number, tokens, trained on]. Equal numbers are equal.
    """

    def text(seed: Any, tokens: int) -> str:
        ids = np.random.default_rng(seed).integers(3, VOCABULARY, max(tokens // divisor, 2))
        return "".join(f" w{token}" for token in ids)

    talks = [json.loads(line) for line in path.read_text().splitlines()]
    talks = [talk[: max(i for i, m in enumerate(talk) if m[2]) + 1] for talk in talks]
    return [
        {
            "prompt": "".join(text(number, tokens) for number, tokens, _ in talk[:-1]),
            "chosen": text(*talk[-1][:2]),
            "rejected": text([talk[-1][0], 1], following[-1][1]),
        }
        for talk, following in zip(talks, talks[1:] + talks[:1], strict=True)
    ]


def train(name: str, pairs: list[dict[str, str]], packs: int, group: Any = None) -> Any:
    """Return each step's seconds and the update. ``packs`` is 1 for the policy, or 2 for both."""
    models = [new_model(scores=name == "Reward") for _ in range(1 if name == "Reward" else 2)]
    for model in models[:packs]:
        lockstep.pack_model(model, process_group=group)
    rows: list[dict[str, Any]] = list(pairs)
    if name == "KTO":
        rows = [
            {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number % 2 == 0}
            for number, pair in enumerate(pairs)
        ]
    before = torch.nn.utils.parameters_to_vector(models[0].parameters()).detach()
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"max_steps": STEPS, "per_device_train_batch_size": 8, "max_length": None}
        args = getattr(trl, f"{name}Config")(
            scratch, optim="sgd", learning_rate=0.01, **settings | QUIET
        )
        trainer = getattr(trl, f"{name}Trainer")(
            *models,
            args=args,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=word_tokenizer(VOCABULARY),
            callbacks=[watch := Stopwatch()],
        )
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    return watch.seconds, torch.nn.utils.parameters_to_vector(
        models[0].parameters()
    ).detach() - before


def trainers_on_rank(rank: int, scratch: Path, shapes: Path) -> None:
    quieten()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", (scratch / "store").as_uri(), rank=rank, world_size=2)
    table = []
    for data, divisor in DIVISORS.items():
        pairs = preference_rows(shapes / f"{data}.jsonl", divisor)
        for name in "KTO", "Reward", "DPO":
            plain, want = train(name, pairs, 0)
            ways = [train(name, pairs, 2), train(name, pairs, 2, dist.group.WORLD)]
            ways += [] if name == "Reward" else [train(name, pairs, 1)]
            gains = []
            for seconds, _ in ways:
                each = np.array(plain[1:]) / seconds[1:]
                total = sum(plain[1:]) / sum(seconds[1:])
                gains.append(f"{total:.2f}x ({each.min():.1f} to {each.max():.1f})")
            error = max(float((got - want).norm() / want.norm()) for _, got in ways)
            first = f"{plain[0] / ways[0][0][0]:.2f}x"
            table.append([data, name, *(*gains, "")[:3], first, f"{error:.0e}"])
    if rank == 0:
        ways_ = ["Faster", "With `process_group`", "Reference not packed"]
        common.print_table(["Rows", "Trainer", *ways_, "First step", "Update differs by"], table)
    dist.destroy_process_group()


def trainers(shapes: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        spawn(trainers_on_rank, (Path(scratch), shapes), nprocs=2)


def little_to_gain() -> None:
    """Time a forward and a backward pass on batches that have little or no padding."""
    draw, table = np.random.default_rng(0), []
    for rows, width, padding in [
        *((8, width, 0.0) for width in (32, 512)),
        *((8, 256, padding) for padding in (0.02, 0.06, 0.15)),
        *((128, 16, padding) for padding in (0.0, 0.15, 0.3)),
    ]:
        lengths = np.linspace(width, width * (1 - 2 * padding), rows).round()
        mask = torch.from_numpy(np.arange(width) < lengths[:, None]).long()
        ids = torch.from_numpy(draw.integers(3, VOCABULARY, (rows, width))) * mask
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}

        def step(model: Any, batch: dict[str, Any] = batch) -> None:
            model(**batch).loss.backward()

        models = new_model().train(), lockstep.pack_model(new_model().train())
        seconds = timed(*(partial(step, model) for model in models), turns=15)
        table.append([f"{rows} x {width}", f"{padding:.0%}", gain(*seconds)])
    common.print_table(["Batch", "Padding", "As fast as the plain model"], table)


def real_model(messages: Path, picture: Path | None) -> None:
    """Fine-tune a real model with SFTTrainer, and lay the two loss curves side by side."""
    rows = datasets.load_dataset("json", data_files=str(messages), split="train")
    rows = rows.filter(lambda row: sum(len(m["content"]) for m in row["messages"]) <= 1600)
    torch.set_num_threads(2)
    plain: Any = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    runs = []
    for model in lockstep.pack_model(copy.deepcopy(plain)), plain:
        with tempfile.TemporaryDirectory() as scratch:
            settings: dict[str, Any] = {"max_steps": REAL_STEPS, "logging_steps": 1}
            trainer = trl.SFTTrainer(  # type: ignore[attr-defined]
                model,
                trl.SFTConfig(scratch, learning_rate=1e-4, **settings | QUIET),  # type: ignore[attr-defined]
                train_dataset=rows.select_columns("messages"),
                callbacks=[watch := Stopwatch()],
            )
            trainer.remove_callback(transformers.ProgressCallback)
            trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        runs.append((losses, watch.seconds))
    (ours, our_seconds), (theirs, seconds) = runs
    table = [
        [step, f"{want:.5f}", f"{got:.5f}", f"{slow / fast:.2f}x"]
        for step, (want, got, slow, fast) in enumerate(
            zip(theirs, ours, seconds, our_seconds, strict=True), 1
        )
    ]
    table.append(["all", "", "", f"{sum(seconds) / sum(our_seconds):.2f}x"])
    common.print_table(["Step", "Plain loss", "Loss with pack_model", "Faster"], table)
    if picture:
        draw({"TRL's SFTTrainer": runs[1], "The same, with lockstep.pack_model": runs[0]}, picture)


def draw(runs: dict[str, tuple[list[float], list[float]]], path: Path) -> None:
    """Plot each run's losses against its steps, and against the time that the steps took."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    styles: list[dict[str, Any]] = [{"color": "0.7", "linewidth": 5}, {"color": "#0b62d6"}]
    for (name, (losses, seconds)), style in zip(runs.items(), styles, strict=True):
        by_step.plot(range(1, len(losses) + 1), losses, label=name, **style)
        by_time.plot(np.cumsum(seconds), losses, **style)
    by_step.set(title="The same loss at every step", xlabel="Step", ylabel="Training loss")
    by_time.set(title="In less time", xlabel="Seconds on two CPU cores", xlim=(0, None))
    by_step.legend(frameon=False)
    for axes in by_step, by_time:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def quieten() -> None:
    torch.set_num_threads(1)
    logging.disable()
    datasets.disable_progress_bars()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=Path, help="a directory with chat.jsonl and agent.jsonl")
    parser.add_argument("--messages", type=Path, help="a JSON file with a column of chat messages")
    parser.add_argument("--picture", type=Path, help="where to plot the run on those messages")
    given = parser.parse_args()
    quieten()
    if given.shapes:
        trainers(given.shapes)
    if given.messages:
        real_model(given.messages, given.picture)
    if not (given.shapes or given.messages):
        little_to_gain()


if __name__ == "__main__":
    main()

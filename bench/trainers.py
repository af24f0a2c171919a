"""Measured time of Lockstep's trainers, beside TRL's with default and with tuned settings.

"Tuned" is TRL without checkpointing and with the smallest micro-batch that it accepts, which on a
CPU stands in for padding-free flash attention. All ways take the same number of samples in a step.
The first step, in which Lockstep measures and checks the model, is reported apart.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import common
import datasets
import huggingface_hub.constants
import numpy as np
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.state import DistributedType, PartialState
from torch.multiprocessing.spawn import spawn

import lockstep
import recipes
from lockstep._integrations.steps.packer import Packer
from recipes import Recipe

QUIET: dict[str, Any] = {"save_strategy": "no", "report_to": [], "bf16": False, "logging_steps": 1}
SMALL_CASES = [
    *(f"SFT:{name}" for name in (*recipes.DIVISORS, "agent by turn")),
    *(f"{method}:{name}" for method in ("DPO", "KTO", "Reward") for name in ("chat", "agent")),
    *("GRPO:chat", "GRPO:agent", "RLOO:chat"),
]
REAL_CASES = [f"{method}:real" for method in ("SFT", "DPO", "KTO", "Reward", "GRPO")]
HEADER = [
    "Trainer",
    "Data",
    "TRL's step",
    "Over default",
    "Over tuned",
    "`pack_model` over default",
]
HEADER += ["First step", "Planning", "Update differs by"]
COMPLETIONS, COMPLETION_TOKENS = 8, 48


@dataclass(frozen=True)
class Run:
    """The seconds of each step, with the parts of those that went to sampling and to planning."""

    seconds: Any
    sampling: Any
    planning: Any
    losses: list[float]
    update: torch.Tensor


class Clock(transformers.TrainerCallback):
    """Adds up, for each step, the time of the whole step and of the functions that it watches."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def watching(self, owner: Any, name: str, part: str) -> Any:
        """Return a context in which the calls of one of an object's functions count for a part."""
        function = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.steps[-1][part] += time.perf_counter() - start
            return result

        return mock.patch.object(owner, name, timed)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({"seconds": -time.perf_counter(), "sampling": 0, "planning": 0})

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1]["seconds"] += time.perf_counter()


def train(method: str, recipe: Recipe, way: str, options: argparse.Namespace) -> Run:
    """Train in one of the ways "default", "tuned", "pack_model" and "lockstep"."""
    auto = transformers.AutoModelForCausalLM
    kind = transformers.AutoModelForSequenceClassification if method == "Reward" else auto
    models = [recipe.new_model(kind) for _ in range(2 if method in ("DPO", "KTO") else 1)]
    for model in models if way == "pack_model" else ():
        lockstep.pack_model(model)
    batch = (2 if method == "KTO" else 1) if way == "tuned" else options.batch_size
    settings = {"per_device_train_batch_size": batch, "gradient_checkpointing": way != "tuned"}
    settings["gradient_accumulation_steps"] = options.batch_size * options.accumulation // batch
    given = {"train_dataset": datasets.Dataset.from_list(recipe.rows(method))}
    if method in ("GRPO", "RLOO"):
        settings.update(num_generations=COMPLETIONS, max_completion_length=COMPLETION_TOKENS)
        settings["beta"] = 0  # This is the default of GRPO, and means that there is no reference.
        given["reward_funcs"] = lambda completion_ids, **_: [sum(c) % 7 for c in completion_ids]
    else:
        settings["max_length"] = None
    if options.fsdp:
        settings.update(fsdp=True, fsdp_config={"version": 2}, dataloader_pin_memory=False)

    before, clock = weights_of(models[0]), Clock()
    with tempfile.TemporaryDirectory() as scratch:
        settings.update(QUIET, max_steps=options.steps, use_cpu=not options.fsdp)
        args = getattr(trl, f"{method}Config")(scratch, learning_rate=1e-3, optim="sgd", **settings)
        owner, prefix = (lockstep, "Packed") if way == "lockstep" else (trl, "")
        trainer = getattr(owner, f"{prefix}{method}Trainer")(
            *models, args=args, processing_class=recipe.tokenizer, callbacks=[clock], **given
        )
        trainer.remove_callback(transformers.ProgressCallback)
        with (
            clock.watching(transformers.GenerationMixin, "generate", "sampling"),
            clock.watching(Packer, "pack", "planning"),
        ):
            trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    parts = {part: np.array([step[part] for step in clock.steps]) for part in clock.steps[0]}
    return Run(**parts, losses=losses, update=weights_of(trainer.model) - before)


def weights_of(model: Any) -> torch.Tensor:
    whole = (getattr(p, "full_tensor", p.detach)() for p in model.parameters())
    return torch.cat([weight.detach().flatten() for weight in whole])


def gain(slow: Any, fast: Any) -> str:
    each = slow[1:] / fast[1:]
    return f"{slow[1:].sum() / fast[1:].sum():.2f}x ({each.min():.1f} to {each.max():.1f})"


def table_rows(method: str, recipe: Recipe, runs: dict[str, Run]) -> list[list[str]]:
    ours, default = runs["lockstep"], runs["default"]
    error = float((ours.update - default.update).norm() / default.update.norm())
    rows = []
    for name, counts_sampling in {method: 1, f"{method}, without sampling": 0}.items():
        seconds = {way: r.seconds - r.sampling * (1 - counts_sampling) for way, r in runs.items()}
        own, theirs = seconds["lockstep"], seconds["default"]
        rows.append(
            [
                *(name, recipe.name, f"{theirs[1:].mean():.1f} s"),
                *(gain(theirs, own), gain(seconds["tuned"], own)),
                gain(theirs, seconds["pack_model"]) if "pack_model" in runs else "",
                f"{theirs[0] / own[0]:.2f}x",
                *(f"{ours.planning[1:].sum() / own[1:].sum():.1%}", f"{error:.0e}"),
            ]
        )
    return rows if ours.sampling.any() else rows[:1]


def compare(options: argparse.Namespace) -> None:
    def rows() -> Any:
        for case in options.cases or (SMALL_CASES if options.shapes else REAL_CASES):
            method, name = case.split(":")
            if name == "real":
                recipe = recipes.of_messages(options.messages)
            else:
                recipe = recipes.of_shapes(options.shapes, name, family=options.family)
            ways = ["tuned", "default", "lockstep", *["pack_model"] * options.pack_model]
            runs = {way: train(method, recipe, way, options) for way in ways}
            if options.picture:
                draw(method, runs, options.picture)
            yield from table_rows(method, recipe, runs)

    if dist.is_initialized() and dist.get_rank():
        list(rows())
    else:
        common.print_table(HEADER, rows())


def draw(method: str, runs: dict[str, Run], path: Path) -> None:
    """Plot each run's losses against its steps, and against the time that the steps took."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    styles: dict[str, dict[str, Any]] = {
        "default": {"label": f"trl.{method}Trainer", "color": "0.75", "linewidth": 7},
        "tuned": {"label": "The same, tuned for speed", "color": "0.45", "linewidth": 3.5},
        "lockstep": {"label": f"lockstep.Packed{method}Trainer", "color": "#0b62d6"},
    }
    for way, style in styles.items():
        by_step.plot(range(1, len(runs[way].losses) + 1), runs[way].losses, **style)
        by_time.plot(runs[way].seconds.cumsum(), runs[way].losses, **style)
    by_step.set(title="The same loss at every step", xlabel="Step", ylabel="Training loss")
    by_time.set(title="In less time", xlabel="Seconds on a CPU", xlim=(0, None))
    by_step.legend(frameon=False)
    for axes in by_step, by_time:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def on_a_rank(rank: int, options: argparse.Namespace, scratch: Path | None) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(options.threads)
    logging.disable()
    datasets.disable_progress_bars()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    if scratch:
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2"
        )
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_TORCH_DEVICE="cpu")
        dist.init_process_group("gloo", (scratch / "store").as_uri(), rank=rank, world_size=2)
        # accelerate shards a model only if it takes the ranks for GPUs.
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    compare(options)
    if scratch:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--shapes", type=Path, help="a directory of files that recipes.py describes")
    data.add_argument("--messages", type=Path, help="a JSON file with a column of chat messages")
    parser.add_argument("cases", nargs="*", help="such as SFT:chat or DPO:real; the default is all")
    parser.add_argument("--family", default="qwen3", choices=recipes.FAMILIES, help="for --shapes")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--accumulation", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1, help="for each rank")
    parser.add_argument("--fsdp", action="store_true", help="use two ranks under FSDP2")
    parser.add_argument("--pack-model", action="store_true", help="also time TRL with pack_model")
    parser.add_argument("--picture", type=Path, help="where to plot the last case's losses")
    options = parser.parse_args()
    if options.fsdp:
        with tempfile.TemporaryDirectory() as scratch:
            spawn(on_a_rank, (options, Path(scratch)), nprocs=2)
    else:
        on_a_rank(0, options, None)


if __name__ == "__main__":
    main()

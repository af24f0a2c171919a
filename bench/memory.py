"""Measured peak and speed of PackedSFTTrainer, with memory= set to the peak of TRL's default.

A peak is the weights plus the rise of resident memory, from before the trainer is made until it has
trained. Each run has a process of its own, on one thread. Times leave out the first step, and peaks
include it. This needs Linux. With MALLOC_MMAP_THRESHOLD_=131072, freed tensors leave the resident
set at once.
"""

import argparse
import logging
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import common
import datasets
import torch
import transformers
from trainers import QUIET
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

import lockstep
import recipes

MIB = 2**20
ROWS = 256  # of each dataset, so that the dataset's own memory is small
HEADER = ["Data", "Length", "Limit (MiB)", "Peak (MiB)", "Over default"]


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.process_time())


def status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def train(dataset: Any, options: argparse.Namespace, memory: int | None) -> tuple[int, float]:
    """Return the peak in bytes and the seconds. Without ``memory``, TRL's own trainer runs."""
    torch.set_num_threads(1)
    logging.disable()
    datasets.disable_progress_bars()
    model, clock = recipes.small_model(), Clock()
    kind: Any = lockstep.PackedSFTTrainer if memory else SFTTrainer
    settings = {"max_steps": options.steps, "max_length": None, "optim": options.optimizer}
    settings |= {"gradient_accumulation_steps": options.accumulation, "use_cpu": True}
    given = {"processing_class": recipes.word_tokenizer(), "train_dataset": dataset}
    given |= {"memory": memory} if memory else {}
    with tempfile.TemporaryDirectory() as scratch:
        args = SFTConfig(scratch, **settings | QUIET)
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = status("VmRSS") - sum(p.nbytes for p in model.parameters())
        trainer = kind(model, args=args, callbacks=[clock], **given)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    return status("VmHWM") - before, clock.step_ends[-1] - clock.step_ends[0]


def train_in_new_process(*arguments: Any) -> tuple[int, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, *arguments).result()


def compare(name: str, times: int, options: argparse.Namespace) -> list[str]:
    samples = recipes.of_shapes(options.shapes, name, times).samples
    dataset = datasets.Dataset.from_list(samples[:ROWS])
    limit, default = options.limit * MIB, None
    if not limit:
        limit, default = train_in_new_process(dataset, options, None)
    peak, seconds = train_in_new_process(dataset, options, limit)
    sizes = (f"{size / MIB:,.0f}" for size in (limit, peak))
    return [name, f"{times}x", *sizes, f"{default / seconds:.2f}x" if default else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=Path, required=True, help="a directory of the datasets")
    parser.add_argument("--data", nargs="+", default=[*recipes.DIVISORS], help="their names")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="how much longer")
    parser.add_argument("--steps", type=int, default=4, help="at least 2")
    parser.add_argument("--accumulation", type=int, default=4, help="batches of eight in a step")
    parser.add_argument("--limit", type=int, default=0, help="in MiB; TRL then does not run")
    parser.add_argument("--optimizer", default="adamw_torch_fused")
    options = parser.parse_args()
    rows = (compare(name, times, options) for times in options.times for name in options.data)
    common.print_table(HEADER, rows)


if __name__ == "__main__":
    main()

"""Measured time of axolotl's SFT with and without Lockstep's plug-in.

Each way trains two epochs on the same samples, once with `sample_packing` and once without. axolotl
gets the settings that are fastest on a CPU: one row in a micro-batch, no padding beyond that row,
and no checkpointing. The first epoch includes the step in which Lockstep checks the model.
"""

import argparse
import contextlib
import json
import logging
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
import transformers
from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets
from axolotl.train import setup_model_and_trainer
from axolotl.utils.dict import DictDefault

import recipes

HEADER = ["`sample_packing`", "axolotl's epoch", "With the plug-in", "Over the same config"]
HEADER += ["Over the faster config", "First epoch", "Update differs by"]
COMMON = {"bf16": False, "fp16": False, "tf32": False, "attn_implementation": "sdpa"}
COMMON |= {"micro_batch_size": 1, "gradient_checkpointing": False, "pad_to_sequence_len": False}
COMMON |= {"optimizer": "sgd", "learning_rate": 1e-3, "warmup_steps": 0, "seed": 0}
# Clock ends the run. With sample_packing, axolotl's own estimate would end it within an epoch.
COMMON |= {"max_steps": 10_000, "logging_steps": 1}
COMMON |= {"save_strategy": "no", "dataset_num_proc": 1, "dataloader_num_workers": 0}


@dataclass(frozen=True)
class Run:
    """The seconds of each epoch, and the change in the weights."""

    first_epoch: float
    second_epoch: float
    update: torch.Tensor


class Clock(transformers.TrainerCallback):
    """Adds up the seconds of each epoch's steps, and stops after two epochs.

    Attributes:
        tokens: The tokens that axolotl has counted by the end of each epoch.
    """

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.tokens: list[int] = []

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.seconds.append(0)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.seconds[-1] -= time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds[-1] += time.perf_counter()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.tokens.append(int(state.tokens["total"]))
        control.should_training_stop = len(self.tokens) == 2


def write_project(directory: Path, options: argparse.Namespace) -> dict[bool, dict[str, Any]]:
    """Write the model and the samples, and return a config for each value of sample_packing."""
    recipe = recipes.of_shapes(options.shapes, options.data)
    recipe.new_model(transformers.AutoModelForCausalLM).save_pretrained(directory / "model")
    recipe.tokenizer.save_pretrained(directory / "model")
    samples = recipe.samples[: options.samples]
    rows = [{**sample, "attention_mask": [1] * len(sample["input_ids"])} for sample in samples]
    (directory / "samples.jsonl").write_text("\n".join(map(json.dumps, rows)))

    lengths = [len(sample["input_ids"]) for sample in samples]
    config: dict[str, Any] = {**COMMON, "sequence_len": max(lengths)}
    config.update(base_model=str(directory / "model"), output_dir=str(directory / "out"))
    config.update(datasets=[{"path": str(directory / "samples.jsonl"), "type": None}])
    config.update(dataset_prepared_path=str(directory / "prepared"))
    # A step of packed rows has about as many samples as a step of single samples.
    packed_rows = round(options.batch_size * sum(lengths) / len(lengths) / max(lengths))
    return {
        packs: config | {"sample_packing": packs, "gradient_accumulation_steps": max(rows, 1)}
        for packs, rows in {False: options.batch_size, True: packed_rows}.items()
    }


def train(config: dict[str, Any]) -> Run:
    cfg = load_cfg(DictDefault(config))
    trainer, model, *_ = setup_model_and_trainer(cfg, load_datasets(cfg=cfg))
    trainer.add_callback(clock := Clock())
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    trainer.train()
    after = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    # sample_packing may drop a last row, so each time is scaled to the tokens of all samples.
    total = sum(map(len, trainer.train_dataset["input_ids"]))
    first, second = np.array(clock.seconds) * total / np.diff([0, *clock.tokens])
    return Run(first, second, after - before)


def table_row(packs: bool, theirs: dict[bool, Run], ours: Run) -> list[str]:
    same, fastest = theirs[packs], min(theirs.values(), key=lambda run: run.second_epoch)
    return [
        "on" if packs else "off",
        *(f"{run.second_epoch:.1f} s" for run in (same, ours)),
        *(f"{run.second_epoch / ours.second_epoch:.2f}x" for run in (same, fastest)),
        f"{fastest.first_epoch / ours.first_epoch:.2f}x",
        f"{(ours.update - same.update).norm() / same.update.norm():.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", type=Path, help="a directory of files that recipes.py describes")
    parser.add_argument("--data", default="agent", help='such as "chat" or "agent by turn"')
    parser.add_argument("--samples", type=int, default=64, help="in an epoch")
    parser.add_argument("--batch-size", type=int, default=16, help="the samples in a step")
    options = parser.parse_args()
    if not os.environ.get("AXOLOTL_DO_NOT_TRACK"):
        parser.error("axolotl would report this run; start it with make bench-axolotl")
    torch.set_num_threads(1)
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        configs = write_project(Path(scratch), options)
        # axolotl keeps a plug-in for the life of the process, so its own runs come first.
        theirs = {packs: train(config) for packs, config in configs.items()}
        plugins = {"plugins": ["lockstep.axolotl.Plugin"]}
        ours = {packs: train(config | plugins) for packs, config in configs.items()}
    common.print_table(HEADER, (table_row(packs, theirs, run) for packs, run in ours.items()))


if __name__ == "__main__":
    main()

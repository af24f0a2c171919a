"""Run one fine-tuning recipe with TRL and with Lockstep, and compare the losses and the times.

    python examples/compare.py
    python examples/compare.py --model HuggingFaceTB/SmolLM2-135M --steps 4

The model learns to write the body of a function in Python's standard library, given a short
instruction and the function's first line. By default it is a small Llama that is trained from
scratch, so nothing is downloaded.
"""

import argparse
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl
from standard_library import functions, load_model, load_tokenizer

import lockstep

INSTRUCTION = """\
# Complete the function below, as Python's standard library would write it. Begin with a docstring
# where one helps, check the arguments, and keep each line within 79 characters.
"""
BATCH_SIZE, ACCUMULATION = 8, 2


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.times = self.times or [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def main() -> None:
    options = parse_args()
    datasets.disable_progress_bars()
    tokenizer, rows = load_tokenizer(options.model), []
    for function in list(functions())[::8]:
        first_line, _, body = function.partition("\n")
        prompt, completion = tokenizer([f"{INSTRUCTION}{first_line}\n", body]).input_ids
        rows.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    dataset = datasets.Dataset.from_list(rows)

    def train(trainer_class: Any, **changes: Any) -> tuple[list[float], list[float]]:
        """Return the loss of each step, and the times at which the steps began and ended."""
        settings: dict[str, Any] = {
            "per_device_train_batch_size": BATCH_SIZE,
            "gradient_accumulation_steps": ACCUMULATION,
            "learning_rate": 5e-5 if options.model else 1e-3,
            "max_steps": options.steps,
            "max_length": options.max_length,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": torch.cuda.is_available(),
        }
        quiet: dict[str, Any] = {
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "logging_steps": 1,
        }
        with tempfile.TemporaryDirectory() as directory:
            trainer = trainer_class(
                load_model(options.model),
                trl.SFTConfig(directory, **settings | quiet | changes),  # type: ignore[attr-defined]
                train_dataset=dataset,
                processing_class=tokenizer,
                callbacks=[stopwatch := Stopwatch()],
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return [log["loss"] for log in trainer.state.log_history[:-1]], stopwatch.times

    # Tuned, TRL runs one sample at a time, which needs no padding, and recomputes no layer.
    tuned = {"per_device_train_batch_size": 1, "gradient_checkpointing": False}
    tuned["gradient_accumulation_steps"] = BATCH_SIZE * ACCUMULATION
    runs = {
        "Lockstep": train(lockstep.PackedSFTTrainer),
        "TRL": train(trl.SFTTrainer),  # type: ignore[attr-defined]
        "tuned TRL": train(trl.SFTTrainer, **tuned),  # type: ignore[attr-defined]
    }
    report(runs)


def report(runs: dict[str, tuple[list[float], list[float]]]) -> None:
    def show(label: str, values: Any, form: str) -> None:
        print(f"{label:24}" + "".join(f"{value:>12{form}}" for value in values))

    losses, times = zip(*runs.values(), strict=True)
    print()
    show("", runs, "")
    for step, of_step in enumerate(zip(*losses, strict=True), 1):
        show(f"loss of step {step}", of_step, ".4f")
    later = [each[-1] - each[1] for each in times]
    show("first step, seconds", (each[1] - each[0] for each in times), ".1f")
    show("other steps, seconds", later, ".1f")
    difference = max(abs(ours - theirs) for ours, theirs in zip(*losses[:2], strict=True))
    print(f"\nLockstep's losses differ from TRL's by at most {difference:.6f}.")
    print(
        f"After the first step, Lockstep is {later[1] / later[0]:.1f} times as fast as TRL, "
        f"and {later[2] / later[0]:.1f} times as fast as tuned TRL."
    )


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a hub model or directory to fine-tune")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--max-length", type=int, default=1024, help="tokens kept of each sample")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("a run needs at least 2 steps, since the first is timed apart")
    return options


if __name__ == "__main__":
    main()

"""Prints the speed of Lockstep's ways in, beside padded batches. It asserts nothing.

Each way makes forward and backward passes over the same samples. Its first pass is not timed, since
kernels are chosen and the model is checked in that pass.
"""

import statistics
import tempfile
import time
from functools import partial

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig

import lockstep
from device import DEVICE, ON_GPU

SCALE = 1 if ON_GPU else 16
BUDGET, LONGEST, SAMPLES = 16384 // SCALE, 4096 // SCALE, 256 if ON_GPU else 32
PROMPTS, PROMPT, COMPLETIONS = 12 if ON_GPU else 2, 1024 // SCALE, 8
MULTIPLE = 64 // SCALE  # Padded widths are rounded up to this, as a tuned recipe does.
TIMED_PASSES = 3


def new_model():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 32000}
    sizes.update(num_hidden_layers=16, num_attention_heads=16, max_position_embeddings=4096)
    config = LlamaConfig(**{name: size // SCALE for name, size in sizes.items()})
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if ON_GPU else None)
    return model.train()


def padded(rows, size_of):
    """Return batches that are padded on the right, given a function that sizes the next batch."""
    collate, batches = lockstep.PackedCollator(MULTIPLE, layout="padded"), []
    while rows:
        size = size_of(rows)
        batches.append(collate(rows[:size]))
        rows = rows[size:]
    return [{k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in b.items()} for b in batches]


def without_masks(batches):
    """Padding on the right needs no mask, and causal attention is faster without one."""
    return [{k: v for k, v in batch.items() if k != "attention_mask"} for batch in batches]


def one_pass(model, make_batches):
    device = getattr(torch, DEVICE.type)
    device.synchronize()
    start = time.perf_counter()
    for batch in make_batches():
        model(**batch).loss.backward()
    device.synchronize()
    return time.perf_counter() - start


def compare(title, rows, ways):
    """Print each way's speed, and its speed-up over the first way."""
    tokens, baseline = sum(len(row["input_ids"]) for row in rows), None
    print(f"{title}: {tokens:,} tokens on {torch.cuda.get_device_name() if ON_GPU else 'a CPU'}")
    for name, (model, make_batches) in ways.items():
        first, *seconds = (one_pass(model, make_batches) for _ in range(1 + TIMED_PASSES))
        median = statistics.median(seconds)
        baseline = baseline or median
        print(
            f"  {name:20} {tokens / median:9,.0f} tokens/s  {baseline / median:.2f}x "
            f"({baseline / max(seconds):.2f} to {baseline / min(seconds):.2f})  "
            f"first pass {first:.1f} s, then {median:.2f} s",
            flush=True,
        )


def mixed_lengths(plain, packed, draw):
    lengths = np.clip(draw.lognormal(np.log(LONGEST / 10), 1, SAMPLES), 2, LONGEST).astype(int)
    rows = [{"input_ids": draw.integers(plain.config.vocab_size, size=n)} for n in lengths]
    by_length = sorted(rows, key=lambda row: -len(row["input_ids"]))
    batches = padded(rows, lambda _: BUDGET // LONGEST)
    sorted_batches = padded(by_length, lambda left: BUDGET // len(left[0]["input_ids"]))
    loader = lockstep.PackedLoader(rows, BUDGET, model=plain, device=DEVICE)
    ways = {
        "padded, without mask": (plain, partial(without_masks, batches)),
        "padded, with mask": (plain, lambda: batches),
        "sorted and padded": (plain, partial(without_masks, sorted_batches)),
        "pack_model": (packed, lambda: batches),
        "PackedLoader": (plain, lambda: loader),
    }
    compare("Samples of mixed lengths", rows, ways)


def shared_prompts(plain, packed, draw):
    rows = []
    for prompt in draw.integers(plain.config.vocab_size, size=(PROMPTS, PROMPT)):
        for length in np.clip(draw.lognormal(np.log(PROMPT / 8), 0.6, COMPLETIONS), 2, PROMPT):
            tokens = np.append(prompt, draw.integers(plain.config.vocab_size, size=int(length)))
            rows.append({"input_ids": tokens, "completion_mask": np.arange(len(tokens)) >= PROMPT})
    batches = padded(rows, lambda _: COMPLETIONS)
    options = {"group_size": COMPLETIONS, "share_prefixes": True, "device": DEVICE}
    step = partial(lockstep.pack_step, rows, BUDGET // 2, model=plain, **options)
    ways = {
        "padded, without mask": (plain, partial(without_masks, batches)),
        "pack_model": (packed, lambda: batches),
        "pack_step": (plain, step),
    }
    compare("Completions that share a prompt", rows, ways)


class Stopwatch(transformers.TrainerCallback):
    def __init__(self):
        self.times = [time.perf_counter()]

    def on_step_end(self, *_, **__):
        getattr(torch, DEVICE.type).synchronize()
        self.times.append(time.perf_counter())


def train(trainer_class, rows, checkpointing):
    """Return the losses of a recipe's steps, and the seconds of each."""
    torch.manual_seed(0)
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8 if ON_GPU else 2}
    options.update(max_steps=1 + TIMED_PASSES, learning_rate=1e-5, logging_steps=1, report_to=[])
    options.update(gradient_checkpointing=checkpointing, use_cpu=not ON_GPU, save_strategy="no")
    collate = lockstep.PackedCollator(MULTIPLE, layout="padded")
    with tempfile.TemporaryDirectory() as directory:
        args = transformers.TrainingArguments(directory, dataloader_pin_memory=False, **options)
        trainer = trainer_class(new_model(), args, collate, rows, callbacks=[watch := Stopwatch()])
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    return [log["loss"] for log in trainer.state.log_history[:-1]], np.diff(watch.times)


def recipe(draw):
    """Run one recipe with Trainer and with PackedTrainer. Its samples share a system prompt."""
    tokens = partial(draw.integers, 32000 // SCALE)
    system, rows = tokens(size=PROMPT // 4).tolist(), []
    for length in np.clip(draw.lognormal(np.log(LONGEST / 16), 0.8, SAMPLES), 4, LONGEST // 2):
        prompt, completion = (tokens(size=int(length) // 2).tolist() for _ in range(2))
        labels = [-100] * len(system + prompt) + completion
        rows.append({"input_ids": system + prompt + completion, "labels": labels})
    runs = {
        "Trainer": train(transformers.Trainer, rows, checkpointing=True),
        "without checkpointing": train(transformers.Trainer, rows, checkpointing=False),
        "PackedTrainer": train(lockstep.PackedTrainer, rows, checkpointing=True),
    }
    print("The steps of one recipe")
    for name, (losses, (first, *seconds)) in runs.items():
        gain = sum(runs["Trainer"][1][1:]) / sum(seconds)
        print(
            f"  {name:22} {gain:.2f}x  first step {first:.1f} s, "
            f"then {statistics.median(seconds):.2f} s  losses {np.round(losses, 4)}",
            flush=True,
        )


def main():
    recipe(np.random.default_rng(0))
    models = new_model(), lockstep.pack_model(new_model())
    mixed_lengths(*models, np.random.default_rng(0))
    shared_prompts(*models, np.random.default_rng(0))


if __name__ == "__main__":
    main()

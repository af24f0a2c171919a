"""Measured time of TRL's trainers and Lockstep's on a dataset with images, for a small Qwen3-VL.

The rows have mixed lengths, and up to two images of mixed sizes. No two rows have the same image.
"Tuned" is TRL without checkpointing and with one row in a micro-batch. A step's time includes the
processor, which turns the images into pixels. The first step is reported apart.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import common
import datasets
import numpy as np
import torch
import transformers
import trl
from PIL import Image
from trainers import QUIET, gain, weights_of

import lockstep
import recipes

SPECIAL = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
TEMPLATE = (
    "{% for m in messages %}{{ ' w3' if m.role == 'user' else ' w4' }}{% for part in m.content %}"
    "{{ '" + "".join(SPECIAL[:3]) + "' if part.type == 'image' else part.text }}"
    "{% endfor %} w2{% endfor %}{{ ' w4' if add_generation_prompt else '' }}"
)
# The tower of Qwen3-VL-2B at an eighth of its width, with a like share of the work.
TOWER = {"hidden_size": 128, "intermediate_size": 512, "depth": 5, "num_heads": 2, "patch_size": 16}
TOWER |= {"out_hidden_size": recipes.SIZES["hidden_size"]}
# An image has one token for each square of this many pixels, and from 3 to 8 squares on each side.
TOKEN_PIXELS, SIDES = 32, (3, 9)
# The medians of the lengths of prompts and of answers, and the spread of their logarithms.
PROMPT_TOKENS, ANSWER_TOKENS, SIGMA, LONGEST = 16, 48, 1.0, 512
IMAGES_IN_A_ROW = {0: 0.15, 1: 0.7, 2: 0.15}
HEADER = ["Trainer", "TRL's step", "Over default", "Over tuned", "`pack_model` over default"]
HEADER += ["First step", "Update differs by"]


class Run(NamedTuple):
    seconds: Any
    update: torch.Tensor


def new_processor() -> Any:
    tokenizer = recipes.word_tokenizer()
    tokenizer.add_tokens(list(SPECIAL), special_tokens=True)
    size = {"shortest_edge": TOKEN_PIXELS**2, "longest_edge": (TOKEN_PIXELS * SIDES[1]) ** 2}
    images = transformers.Qwen2VLImageProcessor(patch_size=TOWER["patch_size"], size=size)
    videos = transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, TEMPLATE)


def new_model() -> Any:
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]}
    text = {**recipes.SIZES, "vocab_size": recipes.VOCABULARY + len(SPECIAL), "eos_token_id": 2}
    names = "vision_start", "image", "vision_end", "video"
    settings: dict[str, Any] = {
        f"{n}_token_id": recipes.VOCABULARY + i for i, n in enumerate(names)
    }
    settings["text_config"] = text | {"rope_parameters": rope}
    settings["vision_config"] = TOWER | {"deepstack_visual_indexes": [1, 3]}
    config = transformers.Qwen3VLConfig(tie_word_embeddings=True, **settings)
    return transformers.AutoModelForImageTextToText.from_config(config)


def new_dataset(method: str, rows: int) -> Any:
    draw = np.random.default_rng(0)

    def turn(role: str, median: int) -> list[dict[str, str]]:
        length = int(np.clip(draw.lognormal(np.log(median), SIGMA), 2, LONGEST))
        words = draw.integers(5, recipes.VOCABULARY, length)
        return [{"role": role, "content": "".join(f" w{word}" for word in words)}]

    def image() -> Any:
        shape = *(TOKEN_PIXELS * draw.integers(*SIDES, size=2)), 3
        return Image.fromarray(draw.integers(256, size=shape, dtype=np.uint8))

    def row() -> dict[str, Any]:
        count = draw.choice(list(IMAGES_IN_A_ROW), p=list(IMAGES_IN_A_ROW.values()))
        own = {"images": [image() for _ in range(count)], "prompt": turn("user", PROMPT_TOKENS)}
        answers = ("completion",) if method == "SFT" else ("chosen", "rejected")
        return own | {name: turn("assistant", ANSWER_TOKENS) for name in answers}

    return datasets.Dataset.from_list([row() for _ in range(rows)])


class StepEnds(transformers.TrainerCallback):
    """Notes when training begins, and when each step ends."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self.times = clock, list[float]()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(self._clock())

    on_train_begin = on_step_end


def train(method: str, way: str, options: argparse.Namespace) -> Run:
    """Train in one of the ways "default", "tuned", "pack_model" and "lockstep"."""
    models = [new_model() for _ in range(2 if method == "DPO" else 1)]
    for model in models if way == "pack_model" else ():
        lockstep.pack_model(model)
    rows, batch = options.batch_size * options.accumulation, options.batch_size
    batch = 1 if way == "tuned" else batch
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": rows // batch}
    settings |= {"gradient_checkpointing": way != "tuned", "max_steps": options.steps, **QUIET}
    before = weights_of(models[0])
    ends = StepEnds(time.process_time if options.process_time else time.perf_counter)
    with tempfile.TemporaryDirectory() as scratch:
        args = getattr(trl, f"{method}Config")(
            scratch, learning_rate=1e-3, optim="sgd", max_length=None, use_cpu=True, **settings
        )
        owner, prefix = (lockstep, "Packed") if way == "lockstep" else (trl, "")
        trainer = getattr(owner, f"{prefix}{method}Trainer")(
            *models,
            args=args,
            train_dataset=new_dataset(method, rows * options.steps),
            processing_class=new_processor(),
            callbacks=[ends],
        )
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    return Run(np.diff(ends.times), weights_of(trainer.model) - before)


def table_row(method: str, options: argparse.Namespace) -> list[str]:
    ways = "tuned", "default", "pack_model", "lockstep"
    tuned, default, beneath, ours = (train(method, way, options) for way in ways)
    error = float((ours.update - default.update).norm() / default.update.norm())
    return [
        *(method, f"{default.seconds[1:].mean():.1f} s"),
        *(gain(default.seconds, ours.seconds), gain(tuned.seconds, ours.seconds)),
        gain(default.seconds, beneath.seconds),
        *(f"{default.seconds[0] / ours.seconds[0]:.2f}x", f"{error:.0e}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["SFT", "DPO"], help="SFT, DPO or both")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--accumulation", type=int, default=2)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--process-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(options.threads)
    logging.disable()
    datasets.disable_progress_bars()
    common.print_table(HEADER, (table_row(method, options) for method in options.methods))


if __name__ == "__main__":
    main()

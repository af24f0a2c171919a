"""Measured time with shared prefixes and with cut samples, beside whole samples.

Every process has one CPU thread. The ways take turns, and the first turn is not timed.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

import lockstep

VOCABULARY, TURNS = 2048, 4
SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
TREES = [(1024, 128, 8), (512, 512, 8), (512, 256, 2)]  # prompt, answer, answers
STEPS = [(4096, 8, 256), (4096, 16, 256), (2048, 8, 128)]  # a long sample, others, their length

draw = np.random.default_rng(0)


def new_model() -> Any:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, **SIZES}
    return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes)).train()


def tokens(count: int) -> list[int]:
    return [int(token) for token in draw.integers(3, VOCABULARY, count)]


def timed(*ways: Callable[[], object], turns: int = TURNS) -> list[list[float]]:
    seconds: list[list[float]] = [[] for _ in ways]
    for _ in range(turns + 1):
        for way, times in zip(ways, seconds, strict=True):
            started = time.perf_counter()
            way()
            times.append(time.perf_counter() - started)
    return [times[1:] for times in seconds]


def gain(slow: Sequence[float], fast: Sequence[float]) -> str:
    ratios = np.array(slow) / fast
    return f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"


def take_step(model: Any, rows: list[Any], max_tokens: int, **options: Any) -> int:
    """Plan and run a step, and return the tokens that this rank computed."""
    batches = lockstep.pack_step(rows, max_tokens, model=model, **options)
    for batch in batches:
        model(**batch).loss.backward()
    return sum(batch["input_ids"].numel() for batch in batches)


def prefixes() -> None:
    table = []
    for prompt, answer, answers in TREES:
        start = tokens(prompt)
        samples = [start + tokens(answer) for _ in range(answers)]
        for labels, skipped in ("answers", prompt), ("all tokens", 0):
            rows = [{"input_ids": s, "labels": [-100] * skipped + s[skipped:]} for s in samples]
            budget = prompt + answer * answers
            whole = partial(take_step, new_model(), rows, budget)
            shared = partial(
                take_step, new_model(), rows, budget, group_size=answers, share_prefixes=True
            )
            fewer = f"{whole() / shared():.2f}x"
            table.append(
                [prompt, f"{answers} x {answer}", labels, fewer, gain(*timed(whole, shared))]
            )
    common.print_table(["Prompt", "Answers", "Labels on", "Fewer tokens", "Faster"], table)


def cut_on_rank(rank: int, scratch: Path) -> None:
    torch.set_num_threads(1)
    logging.disable()
    dist.init_process_group("gloo", (scratch / "store").as_uri(), rank=rank, world_size=2)
    table = []
    for long, others, short in STEPS:
        rows = [tokens(long), *(tokens(short) for _ in range(others))]
        whole, cut = (
            partial(take_step, DistributedDataParallel(new_model()), rows, 2 * long, **options)
            for options in ({}, {"context_parallel": True})
        )
        table.append([long, f"{others} x {short}", gain(*timed(whole, cut, turns=3 * TURNS))])
    if rank == 0:
        common.print_table(["Long sample", "Others", "Faster than whole samples"], table)
    dist.destroy_process_group()


def cuts() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        spawn(cut_on_rank, (Path(scratch),), nprocs=2)


def main() -> None:
    parts = {part.__name__: part for part in (prefixes, cuts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    torch.set_num_threads(1)
    logging.disable()
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()

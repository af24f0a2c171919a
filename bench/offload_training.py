"""Times full fine-tuning with the state on a disk, beside training in memory and ZeRO-Infinity.

Every way computes in float32, recomputes every layer, clips the gradients and uses AdamW. Each runs
in a process of its own, on the same random tokens. The first two steps are not timed. Bytes are the
process's traffic with the disk as Linux counts it, and memory is the rise of its resident set.
"""

import argparse
import importlib
import mmap
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from common import BINARY, print_table

import lockstep

UNTIMED_STEPS = 2
ADAMW: dict[str, Any] = {"lr": 1e-5, "eps": 1e-6, "weight_decay": 0.01}
MAX_GRAD_NORM = 1.0
STATE_BYTES = 16  # for each parameter

Batches = list[dict[str, Any]]
Trainer = tuple[Any, Callable[[Batches], float]]
"""A model, and a function that takes one optimizer step and returns the step's loss."""


class Result(NamedTuple):
    """What one step took."""

    seconds: float
    traffic: int
    memory: int
    loss: float


def stepping(model: Any, optimizer: Any, passes: Callable[[Batches], list[Any]]) -> Trainer:
    def step(batches: Batches) -> float:
        loss = sum(passes(batches))
        if not isinstance(optimizer, lockstep.OffloadedOptimizer):
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss)

    return model, step


def in_memory(options: argparse.Namespace, directory: str) -> Trainer:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    return stepping(model, optimizer, lambda batches: lockstep.accumulate(model, batches))


def offloaded(options: argparse.Namespace, directory: str, shares_loads: bool = True) -> Trainer:
    model = lockstep.offload_pretrained(
        options.model, budget=options.budget, dtype=torch.float32, train=True, directory=directory
    )
    optimizer = lockstep.offload_optimizer(
        torch.optim.AdamW, model, max_grad_norm=MAX_GRAD_NORM, **ADAMW
    )

    def passes(batches: Batches) -> list[Any]:
        groups = [batches] if shares_loads else [[batch] for batch in batches]
        scaled = lambda model, batch: model(**batch).loss / len(batches)  # noqa: E731
        return [loss for group in groups for loss in lockstep.accumulate(model, group, scaled)]

    return stepping(model, optimizer, passes)


def zero_infinity(
    options: argparse.Namespace, directory: str, weights_on_disk: bool = True
) -> Trainer:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    import deepspeed
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=0, world_size=1)
    on_disk = {"device": "nvme", "nvme_path": directory}
    buffers = {"buffer_size": options.largest, "buffer_count": 12, "max_in_cpu": 0}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": options.batches,
        "gradient_clipping": MAX_GRAD_NORM,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "aio": {"block_size": 2**20, "queue_depth": 16},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": on_disk,
            "offload_param": on_disk | buffers if weights_on_disk else {"device": "cpu"},
            "sub_group_size": options.largest,
            "reduce_bucket_size": options.largest,
            "stage3_prefetch_bucket_size": 0,
            "stage3_max_live_parameters": options.largest,
            "stage3_max_reuse_distance": 0,
        },
    }
    hook = HfDeepSpeedConfig(config)  # While this object exists, from_pretrained partitions.
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    engine, *_ = deepspeed.initialize(model=model, config=hook.config)

    def step(batches: Batches) -> float:
        total = 0.0
        for batch in batches:
            engine.backward(loss := engine(**batch).loss)
            engine.step()
            total += loss.item() / len(batches)
        return total

    return model, step


def with_three_quarters_of_the_state(options: argparse.Namespace, directory: str) -> Trainer:
    options.budget = STATE_BYTES * options.parameters * 3 // 4
    return offloaded(options, directory)


WAYS: dict[str, Callable[[argparse.Namespace, str], Trainer]] = {
    "memory": in_memory,
    "lockstep": offloaded,
    "lockstep-large": with_three_quarters_of_the_state,
    "loop": partial(offloaded, shares_loads=False),
    "zero-infinity": zero_infinity,
    "zero-optimizer": partial(zero_infinity, weights_on_disk=False),
}


def counter(file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+)", Path("/proc/self", file).read_text(), re.M)
    assert found
    return int(found[1])


def disk_traffic() -> int:
    return counter("io", "read_bytes") + counter("io", "write_bytes")


def parameter_sizes(name: str) -> list[int]:
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        return [
            p.numel() for p in transformers.AutoModelForCausalLM.from_config(config).parameters()
        ]


def serve(way: str, options: argparse.Namespace, pipe: Connection) -> None:
    """Take one step whenever the pipe asks for one, and answer with what that step took."""
    os.environ["LOCKSTEP_BINARY"] = BINARY
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    # What the libraries import on first use is not counted.
    torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])
    parameter_sizes(options.model)
    if way.startswith("zero"):
        importlib.import_module("deepspeed")
    baseline, draw = counter("status", "VmRSS"), torch.Generator().manual_seed(0)
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        model, step = WAYS[way](options, directory)
        model.train().activation_checkpointing_enable()
        pipe.send(None)
        while pipe.recv():
            shape = options.batches, 1, options.tokens // options.batches
            tokens = torch.randint(1000, shape, generator=draw)
            traffic, began = disk_traffic(), time.perf_counter()
            loss = step([{"input_ids": ids, "labels": ids, "use_cache": False} for ids in tokens])
            seconds, memory = time.perf_counter() - began, counter("status", "VmHWM") - baseline
            pipe.send(Result(seconds, disk_traffic() - traffic, 1024 * memory, loss))


def take_turns(options: argparse.Namespace) -> dict[str, list[Result]]:
    """Let the ways step in turn, so that a slow minute of the machine affects all of them."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for way in options.ways:
        pipes[way], theirs = context.Pipe()
        context.Process(target=serve, args=(way, options, theirs)).start()
        theirs.close()
        pipes[way].recv()
    results: dict[str, list[Result]] = {way: [] for way in pipes}
    for _ in range(UNTIMED_STEPS + options.steps):
        for way, pipe in pipes.items():
            pipe.send(True)
            results[way].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    return results


def table_row(way: str, results: list[Result], parameters: int) -> list[str]:
    timed = results[UNTIMED_STEPS:]
    seconds = [result.seconds for result in timed]
    return [
        way,
        f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})",
        f"{results[0].seconds:.1f} s",
        f"{statistics.mean(result.traffic for result in timed) / parameters:.1f}",
        f"{timed[-1].memory / 2**20:,.0f} MiB",
        f"{timed[-1].loss:.5f}",
    ]


def disk_speed(directory: Path | None) -> str:
    """Write and read 2 GiB without the page cache."""
    buffer, count, speeds = mmap.mmap(-1, 2**24), 128, []
    buffer.write(os.urandom(len(buffer)))
    file = os.open(directory or tempfile.gettempdir(), os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
    for move in (os.pwritev, os.preadv):
        began = time.perf_counter()
        moved = sum(move(file, [buffer], number * len(buffer)) for number in range(count))
        speeds.append(moved / (time.perf_counter() - began) / 1e9)
    os.close(file)
    return "The disk writes {:.1f} GB/s and reads {:.1f} GB/s.".format(*speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=["memory", "lockstep"], help=", ".join(WAYS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--share", type=float, default=0.1, help="the budget, of the state")
    parser.add_argument("--tokens", type=int, default=2048, help="in a step")
    parser.add_argument("--batches", type=int, default=1, help="in a step")
    parser.add_argument("--steps", type=int, default=3, help="that are timed")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--directory", type=Path, help="on the disk to use")
    options = parser.parse_args()
    sizes = parameter_sizes(options.model)
    options.parameters, options.largest = sum(sizes), max(sizes)
    options.budget = int(options.share * STATE_BYTES * options.parameters)
    print(f"{options.parameters:,} parameters, with a budget of {options.budget:,} bytes.")
    print(disk_speed(options.directory), end="\n\n")

    header = ["Way", "Step", "First step", "Bytes a parameter", "Peak memory", "Last loss"]
    results = take_turns(options)
    print_table(header, (table_row(way, results[way], options.parameters) for way in results))


if __name__ == "__main__":
    main()

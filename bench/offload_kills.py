"""Kills offloaded training at random moments, resumes it each time, and compares the final weights.

The job saves a checkpoint after every step. Each attempt is killed with SIGKILL at a random time
after its ranks are ready. Linux only.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from common import BINARY, print_table

import lockstep

SIZES = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6}


def train(
    rank: int, ranks: int, store: str, model_path: Path, run: Path, steps: int, ready: Any
) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    model = lockstep.offload_pretrained(
        model_path, budget="12MB", train=True, directory=run / "work"
    )
    optimizer = lockstep.offload_optimizer(torch.optim.AdamW, model, max_grad_norm=1.0)
    ready.set()
    checkpoint = run / "checkpoint.safetensors"
    for step in range(optimizer.load_checkpoint(checkpoint) if checkpoint.exists() else 0, steps):
        draw = torch.Generator().manual_seed(step * ranks + rank)
        batches = torch.randint(SIZES["vocab_size"], (2, 1, 16), generator=draw)
        lockstep.accumulate(model, [{"input_ids": ids, "labels": ids} for ids in batches])
        optimizer.step()
        optimizer.zero_grad()
        optimizer.save_checkpoint(checkpoint, extra=step + 1)
    model.save_pretrained(run / "trained")


def attempt(ranks: int, model: Path, run: Path, steps: int, kill_after: float | None) -> float:
    """Run the job, and return the seconds from its being ready to its end."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers.models.llama.modeling_llama"])
    store, ready = (model.parent / uuid.uuid4().hex).as_uri(), context.Event()
    processes = [
        context.Process(target=train, args=(rank, ranks, store, model, run, steps, ready))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    assert ready.wait(300)
    began = time.perf_counter()
    for process in random.sample(processes, ranks):
        process.join(kill_after)
        if kill_after is not None:
            process.kill()
            kill_after = 0
    for process in processes:
        process.join()
    assert kill_after is not None or not any(process.exitcode for process in processes)
    return time.perf_counter() - began


def compare(ranks: int, scratch: Path, kills: int) -> list[object]:
    steps, broken, whole = 2 * kills, scratch / f"broken {ranks}", scratch / f"whole {ranks}"
    step_seconds = attempt(ranks, scratch / "model", whole, steps, None) / steps
    unfinished, drafts = 0, set()
    for _ in range(kills):
        attempt(ranks, scratch / "model", broken, steps, random.uniform(0, 3 * step_seconds))
        unfinished += not (broken / "trained").exists()
        drafts |= {draft.stat().st_mtime_ns for draft in broken.glob(".*.partial")}
    attempt(ranks, scratch / "model", broken, steps, None)
    got, want = ((run / "trained/model.safetensors").read_bytes() for run in (broken, whole))
    return [ranks, steps, unfinished, len(drafts), "identical" if got == want else "DIFFERENT"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills = parser.parse_args().kills
    os.environ["LOCKSTEP_BINARY"] = BINARY
    with tempfile.TemporaryDirectory() as scratch:
        config = transformers.LlamaConfig.from_dict(SIZES | {"num_attention_heads": 4})
        transformers.LlamaForCausalLM(config).save_pretrained(Path(scratch, "model"))
        header = ["Ranks", "Steps", "Kills", "Kills while saving", "Final weights"]
        print_table(header, (compare(ranks, Path(scratch), kills) for ranks in (1, 2)))


if __name__ == "__main__":
    main()

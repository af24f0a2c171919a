"""Prints the speed of training with the state in the host's memory. It asserts nothing.

Lockstep's budget is a tenth of the state. FSDP2's CPUOffloadPolicy keeps all of the state on the
host, and updates it there. Every way computes in bfloat16 with float32 master weights, recomputes
every layer and clips the gradients. The first two steps are not timed.
"""

import gc
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from transformers import AutoModelForCausalLM

import lockstep
from device import DEVICE, ON_GPU
from speed import SCALE, new_model

BATCHES, TOKENS, UNTIMED_STEPS, TIMED_STEPS = 8, 2048 // SCALE**2, 2, 3
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


def with_fsdp(directory, policy):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    options = {"mesh": init_device_mesh(DEVICE.type, (1,)), "offload_policy": policy}
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(DTYPE, torch.float32), **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(batches):
        losses = []
        for batch in batches:
            losses.append(model(**batch).loss / len(batches))
            losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return losses

    return model, optimizer, step


def with_lockstep(directory, budget):
    options = {"budget": budget, "device": DEVICE, "dtype": DTYPE}
    model = lockstep.offload_pretrained(directory, train=True, **options)
    optimizer = lockstep.offload_optimizer(torch.optim.AdamW, model, lr=1e-5, max_grad_norm=1.0)
    return model, optimizer, lambda batches: lockstep.accumulate(model, batches)


def measure(name, model, optimizer, passes):
    model.train().gradient_checkpointing_enable()
    draw, device, seconds = torch.Generator().manual_seed(0), getattr(torch, DEVICE.type), []
    for _ in range(UNTIMED_STEPS + TIMED_STEPS):
        ids = torch.randint(model.config.vocab_size, (BATCHES, 1, TOKENS), generator=draw)
        start = time.perf_counter()
        loss = sum(
            passes([{"input_ids": x, "labels": x, "use_cache": False} for x in ids.to(DEVICE)])
        )
        optimizer.step()
        optimizer.zero_grad()
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    timed = seconds[UNTIMED_STEPS:]
    peak = f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB  " if ON_GPU else ""
    print(
        f"  {name:24} {statistics.median(timed):.2f} s a step "
        f"({min(timed):.2f} to {max(timed):.2f})  {peak}last loss {loss.item():.4f}",
        flush=True,
    )


def main():
    backend = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as directory:
        (model := new_model()).save_pretrained(directory)
        count = model.num_parameters()
        del model
        ways = {
            "Lockstep": lambda: with_lockstep(directory, 16 * count // (10 if ON_GPU else 4)),
            "FSDP2, CPUOffloadPolicy": lambda: with_fsdp(directory, CPUOffloadPolicy(ON_GPU)),
            "FSDP2, on the device": lambda: with_fsdp(directory, OffloadPolicy()),
        }
        print(f"Training {count:,} parameters, with {BATCHES} batches of {TOKENS:,} tokens a step")
        for name, build in ways.items():
            gc.collect()
            if ON_GPU:
                torch.cuda.reset_peak_memory_stats()
            measure(name, *build())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

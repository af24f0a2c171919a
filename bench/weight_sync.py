"""Times a sync between ranks beside gather and broadcast.

    python bench/weight_sync.py

It moves 256 MiB of Llama layers in bf16 from 2 FSDP ranks to TP2, in a gloo group on one machine.
WeightSync then uses shared memory, so it is also timed without that, as it runs between machines.
The methods take turns, and every result is checked. The exit status is 1 if the target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from common import print_table
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.multiprocessing.spawn import spawn

from lockstep import WeightSync
from lockstep._weightsync.transport import shared_memory

TARGET_SPEEDUP, BASELINE = 2.5, "broadcast of each shard"

GROWTH = -1.02
"""Multiplies the weights before each method, so that no method sees the same values twice."""

HIDDEN, INNER = 2048, 8192
LAYER: dict[str, tuple[tuple[int, ...], Placement]] = {
    **{name: ((HIDDEN, HIDDEN), Shard(0)) for name in ("q", "k", "v")},
    **{name: ((INNER, HIDDEN), Shard(0)) for name in ("gate", "up")},
    **{name: ((HIDDEN,), Replicate()) for name in ("attention_norm", "mlp_norm")},
    "o": ((HIDDEN, HIDDEN), Shard(1)),
    "down": ((HIDDEN, INNER), Shard(1)),
}
"""The shape of each weight, and its placement under tensor parallelism."""


def make_weights(mesh: DeviceMesh, training: bool) -> dict[str, DTensor]:
    torch.manual_seed(0)
    return {
        f"{layer}.{name}": distribute_tensor(
            torch.randn(shape).bfloat16(), mesh, [Shard(0) if training else tp], src_data_rank=None
        )
        for layer in range(2)
        for name, (shape, tp) in LAYER.items()
    }


def gather_and_broadcast(weights: dict[str, DTensor], rank: int) -> Callable[[], None]:
    """The usual way, with one buffer that is used again."""
    listeners: Any = dist.new_group([0, 2, 3])
    staging = torch.empty(INNER * HIDDEN, dtype=torch.bfloat16)

    def run() -> None:
        for weight in weights.values():
            whole = staging[: weight.numel()].view(weight.shape)
            if rank < 2:
                dist.all_gather_into_tensor(
                    whole, weight.to_local(), weight.device_mesh.get_group()
                )
            if rank != 1:
                dist.broadcast(whole, 0, listeners)
            if rank >= 2:
                keep_shard(weight, whole, rank - 2)

    return run


def broadcast_shards(weights: dict[str, DTensor], rank: int) -> Callable[[], None]:
    """A better way: each trainer broadcasts its own shards, and nothing is gathered."""
    groups: list[Any] = [dist.new_group([trainer, 2, 3]) for trainer in range(2)]
    staging = torch.empty(INNER * HIDDEN, dtype=torch.bfloat16)

    def run() -> None:
        for weight in weights.values():
            if rank < 2:
                dist.broadcast(weight.to_local(), rank, groups[rank])
                continue
            whole = staging[: weight.numel()].view(weight.shape)
            for trainer, half in enumerate(whole.chunk(2)):
                dist.broadcast(half, trainer, groups[trainer])
            keep_shard(weight, whole, rank - 2)

    return run


def keep_shard(weight: DTensor, whole: torch.Tensor, tp_rank: int) -> None:
    (tp,) = weight.placements
    weight.to_local().copy_(whole.chunk(2, tp.dim)[tp_rank] if isinstance(tp, Shard) else whole)


def time_rank(rank: int, directory: Path, repeats: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=4)
    trainers, engine = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])
    weights = make_weights(trainers if rank < 2 else engine, training=rank < 2)
    received = [] if rank < 2 else [weight.to_local() for weight in weights.values()]
    expected = [local.clone() for local in received]
    ends: dict[str, Any] = {"send": lambda: weights} if rank < 2 else {"receive": weights}
    sync = WeightSync(**ends)
    with mock.patch.object(shared_memory, "machine_id", return_value=f"machine {rank}"):
        over_gloo = WeightSync(**ends)
    methods: dict[str, Callable[[], None]] = {
        "gather and broadcast": gather_and_broadcast(weights, rank),
        BASELINE: broadcast_shards(weights, rank),
        "WeightSync": sync.run,
        "WeightSync with verify": lambda: sync.run(verify=True),
        "WeightSync without shared memory": over_gloo.run,
    }
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(1 + repeats):
        for name, method in methods.items():
            for weight in weights.values():  # all change, so that no delta can help
                weight.to_local().mul_(GROWTH) if rank < 2 else weight.to_local().zero_()
            expected = [local.mul_(GROWTH) for local in expected]
            dist.barrier()
            start = time.perf_counter()
            method()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
            assert all(map(torch.equal, received, expected)), name
    if rank == 0:
        medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
        (directory / "times.json").write_text(json.dumps(medians))
    dist.destroy_process_group()


def time_syncs(directory: Path, repeats: int) -> bool:
    spawn(time_rank, (directory, repeats), nprocs=4)
    times = json.loads((directory / "times.json").read_text())
    speedups = {name: times[BASELINE] / seconds for name, seconds in times.items()}
    rows = [[name, f"{1000 * times[name]:.0f}", f"{speedups[name]:.2f}"] for name in times]
    print_table(["256 MiB from 2 trainers to TP2", "Median ms", "Speed-up"], rows)
    return bool(speedups["WeightSync"] >= TARGET_SPEEDUP)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as scratch:
        return int(not time_syncs(Path(scratch), repeats))


if __name__ == "__main__":
    sys.exit(main())

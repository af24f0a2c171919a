"""What it costs a DDP job that `lockstep run` watches who is waiting.

Runs with and without the watch take turns. Since the machine's noise is larger than the cost, the
processor time of the observer's thread is measured too: it is the most that a rank can have lost.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import print_table

BINARY = os.environ.get("LOCKSTEP_BINARY", Path(__file__).parents[1] / "bin" / "lockstep")
SECONDS = 16


def observer_seconds() -> float:
    others = sys._current_frames().keys() - {threading.get_ident()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in others)


def train(width: int) -> None:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, width))
    batch, over = torch.ones(width, width), torch.zeros(1)
    for _ in range(2000):  # A full recorder takes longest to read.
        dist.all_reduce(over)
    time.sleep(3)
    start, observed, steps = time.perf_counter(), observer_seconds(), 0
    while not over:
        model(batch).sum().backward()
        over[0], steps = time.perf_counter() - start > SECONDS, steps + 1
        dist.all_reduce(over)
    elapsed = time.perf_counter() - start
    if dist.get_rank() == 0:
        print(json.dumps([steps / elapsed, (observer_seconds() - observed) / elapsed]))
    dist.barrier()
    time.sleep(0.5)  # or gloo may abort as Python exits
    dist.destroy_process_group()


def run(width: int, *flags: str) -> list[float]:
    command = [str(BINARY), "run", "--nproc-per-node=2", *flags, __file__, f"--width={width}"]
    environment = os.environ | {"PYTHON_EXEC": sys.executable}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return list(json.loads(output.partition(b" ")[2]))


def compare(width: int, repeats: int) -> list[object]:
    pairs = [(run(width), run(width, "--no-watch")) for _ in range(repeats)]
    ratios = [watched[0] / alone[0] for watched, alone in pairs]
    return [
        f"{2 * statistics.median(alone[0] for _, alone in pairs):,.0f}",
        f"{100 * max(watched[1] for watched, _ in pairs):.2f}%",
        f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--width", type=int, help="be a rank")
    args = parser.parse_args()
    if args.width:
        train(args.width)
    else:
        header = ["Collectives a second", "Observer's share", "Speed over that with --no-watch"]
        print_table(header, (compare(width, args.repeats) for width in (1024, 256)))


if __name__ == "__main__":
    main()

"""Planning time beside other packers, and how time and memory grow with the dataset.

Lockstep is timed as a process that reads, shuffles, plans every rank, checks and writes.
The others are timed in this process, on lengths that are already in memory.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import common
import lightbinpack
import numpy as np
import seqpacker
from common import Case

SAMPLES = 10_000_000
REPEATS = 3

# A child's peak memory counts its parent's at the fork, so a small process starts it.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status != 0)
"""


def lockstep(case: Case, scratch: Path) -> tuple[float, int]:
    """The median seconds and the peak bytes of a few runs."""
    np.save(scratch / "lengths.npy", case.lengths.astype(np.int32))
    os.sync()
    pack = common.pack_command(scratch / "lengths.npy", case.max_tokens, case.ranks, scratch / "p")
    command = [sys.executable, "-c", MEASURE, *pack]
    runs = [subprocess.check_output(command).split() for _ in range(REPEATS)]
    return statistics.median(float(run[0]) for run in runs), max(int(run[1]) for run in runs)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_seqpacker(case: Case) -> float:
    packers = (seqpacker.Packer(capacity=case.max_tokens, strategy=s) for s in ("obfd", "obfdp"))
    lengths = case.lengths.astype(np.int64)
    return min(seconds(partial(packer.pack_flat, lengths)) for packer in packers)


def time_lightbinpack(case: Case) -> float:
    lengths, packers = case.lengths.tolist(), (lightbinpack.obfd, lightbinpack.obfdp)
    return min(seconds(partial(pack, lengths, case.max_tokens)) for pack in packers)


def time_reference(sampler: Callable[..., Any], case: Case) -> float:
    def plan_one_rank(lengths: common.Ints) -> None:
        shuffled = np.random.default_rng(0).permutation(lengths)
        for _ in sampler(case.max_tokens, shuffled, case.ranks, 0).iter():
            pass

    lengths = case.lengths.astype(np.int32)
    plan_one_rank(lengths[:1000])  # compiles
    return seconds(partial(plan_one_rank, lengths))


def resampled(case: Case, count: int) -> Case:
    return replace(case, lengths=np.random.default_rng(0).choice(case.lengths, count))


def main() -> None:
    args = common.parser(__doc__).parse_args()
    given = common.read_cases(args.cases)
    first, longest = given[0], max(given, key=lambda case: (case.max_tokens, case.ranks))
    shapes = [(32768, 8), (4096, 8), (32768, 512)]
    cases = [*(replace(first, max_tokens=c, ranks=r) for c, r in shapes), longest]
    peers = {"seqpacker": time_seqpacker, "lightbinpack": time_lightbinpack}
    if args.reference:
        peers["Multipack V2"] = partial(time_reference, common.load_reference(args.reference))

    def rows(scratch: Path) -> Iterator[list[str]]:
        for source in cases:
            case = resampled(source, SAMPLES)
            ours, _ = lockstep(case, scratch)
            large, peak = lockstep(resampled(source, 10 * SAMPLES), scratch)
            yield [
                case.name,
                f"{case.max_tokens} x {case.ranks}",
                f"{ours:.2f} s",
                *(f"{peer(case) / ours:.1f}x" for peer in peers.values()),
                f"{large / ours:.1f}x",
                f"{peak / (10 * SAMPLES):.1f}",
            ]

    header = ["Lengths", "Budget x ranks", "Lockstep", *peers, "100 million", "Bytes a sample"]
    with tempfile.TemporaryDirectory() as scratch:
        common.print_table(header, rows(Path(scratch)))


if __name__ == "__main__":
    main()

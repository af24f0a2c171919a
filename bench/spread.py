"""Rounds, modelled busy share and planning time with and without context parallelism, beside
Megatron-Core's dynamic context-parallel scheduler. Every planner keeps the samples' order."""

import argparse
import csv
import importlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import Mock

import common
import numpy as np
from common import Case, Ints
from numpy.typing import NDArray
from safetensors.numpy import load_file

HIDDEN_SIZE = 4096
FETCH = 4096  # for each earlier token of a rank's samples that another rank holds
LONGEST = 131_072

Scheduler = Callable[..., Any]


@dataclass(frozen=True)
class Outcome:
    steps: list[Ints]  # the rows of each
    rounds: int  # forward passes on each rank
    time: NDArray[np.float64]  # modelled: with fetching, and as if that were free
    seconds: float  # spent planning


def read_cases(path: Path | None, samples: int) -> Iterator[Case]:
    """The cases in a CSV file, shuffled, or else a made-up one."""
    if path is None:
        yield Case("long-tailed", common.log_normal(4000, 7000, 1.1, LONGEST), 32768, 8)
        return
    for row in csv.DictReader(path.read_text().splitlines()):
        lengths = np.loadtxt(path.parent / row["data"], np.int64)
        lengths = np.random.default_rng(0).permutation(np.minimum(lengths[lengths > 0], LONGEST))
        name = Path(row["data"]).stem
        yield Case(name, lengths[:samples], int(row["max_tokens"]), int(row["ranks"]))


def step_time(work: NDArray[Any], fetched: NDArray[Any]) -> NDArray[np.float64]:
    """Takes both by round and rank. Ranks wait only at the end of a step, for every planner."""
    return np.array([(work + price * fetched).sum(axis=0).max() for price in (FETCH, 0)])


def lockstep(case: Case, accum: int, *flags: str) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        data, path = Path(scratch, "lengths.npy"), Path(scratch, "plan")
        np.save(data, case.lengths)
        command = common.pack_command(data, case.max_tokens, case.ranks, path)
        command += ["--order", "given", "--accum", str(accum), *flags]
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - began
        plan = {name: values.astype(np.int64) for name, values in load_file(path).items()}

    rows, offsets = plan["samples"], plan["offsets"]
    starts, stops = plan.get("starts", 0 * rows), plan.get("stops", case.lengths[rows])
    batches = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    work = common.cost(stops, HIDDEN_SIZE) - common.cost(starts, HIDDEN_SIZE)
    # A batch's pieces of one sample are adjacent and ascending, so it fetches the gaps.
    follows = np.r_[False, (np.diff(rows) == 0) & (np.diff(batches) == 0)]
    fetched = starts - np.where(follows, np.roll(stops, 1), 0)
    loads = [np.bincount(batches, each).reshape(-1, accum, case.ranks) for each in (work, fetched)]
    times = np.array(list(map(step_time, *loads)))

    real = ~np.isin(batches, plan["filler"])
    ends = np.searchsorted(batches[real], np.arange(1, len(times)) * accum * case.ranks)
    steps: list[Ints] = [np.unique(step) for step in np.split(rows[real], ends)]
    return Outcome(steps, len(times) * accum, times.sum(axis=0), seconds)


def mirrored_loads(lengths: Ints, rows_by_rank: list[list[int]]) -> NDArray[np.float64]:
    """Each rank's work and fetched tokens in one of Megatron's rounds. Of n ranks that share a
    sample, the i-th holds the i-th of 2n chunks and the i-th from the end, for equal work."""
    holders: dict[int, list[int]] = {}
    for rank, rows in enumerate(rows_by_rank):
        for row in rows:
            holders.setdefault(row, []).append(rank)
    loads = np.zeros((2, len(rows_by_rank)))
    for row, ranks in holders.items():
        length, n = lengths[row], len(ranks)
        reach = length * (1 - np.arange(n) / (2 * n))
        loads[0, ranks] += common.cost(length, HIDDEN_SIZE) / n
        loads[1, ranks] += reach - length / n
    return loads


def megatron(schedule: Scheduler, case: Case, steps: list[Ints]) -> Outcome:
    """Schedules each step's samples in as many rounds as it takes, as Megatron's own loop does."""
    rounds, modelled, seconds = 0, np.zeros(2), 0.0
    for rows in steps:
        left, loads = [(int(row), int(case.lengths[row])) for row in rows], []
        while left:
            began = time.perf_counter()
            _, left, _, rows_by_rank = schedule(left, case.ranks, case.max_tokens)
            seconds += time.perf_counter() - began
            loads.append(mirrored_loads(case.lengths, rows_by_rank))
        rounds, modelled = rounds + len(loads), modelled + step_time(*np.stack(loads, axis=1))
    return Outcome(steps, rounds, modelled, seconds)


def load_megatron(directory: Path) -> Scheduler:
    """Imports the scheduler alone. The packages around it would import all of Megatron."""
    sys.dont_write_bytecode = True
    for name in ("megatron.core", "megatron.core.context_parallel", "megatron.core.datasets"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(directory.joinpath(*name.split(".")))]
    sys.modules["megatron.core.rerun_state_machine"] = Mock()
    module = importlib.import_module("megatron.core.datasets.data_schedule_utils")
    schedule: Scheduler = module.next_dynamic_cp_group_packing_aware
    return schedule


def describe(case: Case, outcome: Outcome) -> list[str]:
    busy = common.cost(case.lengths, HIDDEN_SIZE).sum() / case.ranks / outcome.time
    counts = [f"{len(outcome.steps):,}", f"{outcome.rounds:,}"]
    return [*counts, *(f"{share:.1%}" for share in busy), f"{outcome.seconds:.2f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, help="a CSV file of data, max_tokens and ranks")
    parser.add_argument("--megatron", type=Path, help="the directory that holds megatron/core")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="the most in a case")
    parser.add_argument("--accum", type=int, default=1, help="Lockstep's rounds in a step")
    args = parser.parse_args()
    schedule = load_megatron(args.megatron) if args.megatron else None

    def rows() -> Iterator[list[str]]:
        for case in read_cases(args.cases, args.samples):
            label = [case.name, f"{case.max_tokens} x {case.ranks}"]
            if case.lengths.max() <= case.max_tokens:
                yield [*label, "Lockstep, whole", *describe(case, lockstep(case, args.accum))]
            else:
                yield [*label, "Lockstep, whole", "does not fit", *[""] * 4]
            cut = lockstep(case, args.accum, "--context-parallel")
            yield [*label, "Lockstep, cut", *describe(case, cut)]
            if schedule:
                yield [*label, "Megatron", *describe(case, megatron(schedule, case, cut.steps))]

    figures = ["Steps", "Rounds", "Busy", "Busy if fetching were free", "Planning"]
    common.print_table(["Lengths", "Budget x ranks", "Planner", *figures], rows())


if __name__ == "__main__":
    main()

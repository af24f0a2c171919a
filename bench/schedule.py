"""Planning time and makespan of `lockstep schedule`, beside ChatLearn's greedy waves."""

import argparse
import csv
import gzip
import json
import logging
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from common import BINARY, load_reference, print_table

from lockstep import collective

Task = dict[str, Any]
Scheduler = Callable[[list[SimpleNamespace]], Iterable[list[SimpleNamespace]]]


def transfers(count: int, senders: int, receivers: int, fan_out: int) -> list[Task]:
    """Random transfers, each to at most ``fan_out`` receivers, in the sizes of Llama's tensors."""
    rng, sizes = random.Random(0), [8, 4096, 16384, 57344]
    tasks = []
    for i in range(count):
        targets = [f"r{r}" for r in rng.sample(range(receivers), rng.randint(1, fan_out))]
        actors = [f"s{rng.randrange(senders)}", *targets]
        tasks.append({"id": f"t{i}", "actors": actors, "cost": rng.choice(sizes)})
    return tasks


def load_scheduler(path: Path) -> Scheduler:
    logger: Any = SimpleNamespace(logger=logging.getLogger("chatlearn"))
    sys.modules["chatlearn.utils.logger"] = logger  # all that it needs of ChatLearn
    return load_reference(path, "collective_task_scheduler")


def command(text: bytes, *flags: str) -> tuple[dict[str, Any], float]:
    """The summary of a plan, and the seconds from the command's start to its end."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tasks.json").write_bytes(text)
        args = [BINARY, "schedule", "tasks.json", "-o", "plan.json", "--json", *flags]
        start = time.perf_counter()
        done = subprocess.run(args, cwd=scratch, check=True, stdout=subprocess.PIPE)
        return json.loads(done.stdout), time.perf_counter() - start


def speed_row(name: str, tasks: list[Task], reference: Scheduler | None) -> list[str]:
    text = json.dumps({"tasks": tasks}).encode()
    summary, seconds = min((command(text) for _ in range(3)), key=lambda run: run[1])
    start = time.perf_counter()
    collective.plan(tasks)
    in_python = time.perf_counter() - start
    bound = summary["lower_bound"]
    row = [name, f"{summary['makespan'] / bound:.3f}", f"{summary['baseline'] / bound:.3f}"]
    row += [f"{seconds:.2f} s", f"{in_python:.2f} s"]
    if reference is None or len(tasks) > 10_000:
        return [*row, "", ""]
    objects = [SimpleNamespace(**task) for task in tasks]
    start = time.perf_counter()
    waves = list(reference(objects))
    theirs = time.perf_counter() - start
    assert sum(max(task.cost for task in wave) for wave in waves) == summary["baseline"]
    return [*row, f"{theirs:.1f} s", f"{theirs / seconds:.0f}x"]


def quality_rows(cases: Path) -> Iterable[list[str]]:
    groups = defaultdict(list)
    for case in csv.DictReader(cases.read_text().splitlines()):
        groups[case["group"]].append(case)
    for name, group in groups.items():
        ours, waves, greedy, times = [], [], [], []
        for case in group:
            text = gzip.decompress((cases.parent / case["tasks"]).read_bytes())
            (summary, seconds), best = command(text), int(case["best"])
            ours.append(summary["makespan"] / best)
            greedy.append(summary["baseline"] / best)
            waves.append(command(text, "--waves")[0]["makespan"] / best)
            times.append(seconds)
        ratios = [statistics.mean(ours), max(ours), statistics.mean(waves), statistics.mean(greedy)]
        counts = [name, f"{ours.count(1)} of {len(ours)}"]
        yield [*counts, *(f"{ratio:.4f}" for ratio in ratios), f"{max(times):.2f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, help="ChatLearn's collective_task_scheduler.py")
    parser.add_argument("--cases", type=Path, help="a CSV file of tasks (.json.gz), group and best")
    args = parser.parse_args()
    if args.cases:
        header = ["Group", "At the best", "Mean", "Worst", "`--waves`", "Greedy waves", "Slowest"]
        print_table(header, quality_rows(args.cases))
        return
    reference = args.reference and load_scheduler(args.reference)
    sets = {
        "10,000 pairs, 8 to 16 ranks": (10_000, 8, 16, 1),
        "10,000 pairs, 64 to 64 ranks": (10_000, 64, 64, 1),
        "10,000 pairs, 64 to 128 ranks": (10_000, 64, 128, 1),
        "10,000 broadcasts, 64 to 128 ranks": (10_000, 64, 128, 8),
        "100,000 pairs, 64 to 128 ranks": (100_000, 64, 128, 1),
        "100,000 broadcasts, 64 to 128 ranks": (100_000, 64, 128, 8),
    }
    header = ["Tasks", "Over the bound", "Greedy waves", "Command", "Python", "ChatLearn", "Ratio"]
    print_table(header, (speed_row(n, transfers(*shape), reference) for n, shape in sets.items()))


if __name__ == "__main__":
    main()

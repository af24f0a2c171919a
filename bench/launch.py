"""Times `lockstep run` beside torchrun, both as pip installed them in this Python's environment."""

import argparse
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import print_table

SCRIPTS = Path(sysconfig.get_path("scripts"))
LAUNCHERS = [[str(SCRIPTS / "lockstep"), "run"], [str(SCRIPTS / "torchrun")]]

Launcher = list[str]


def start(launcher: Launcher, ranks: int, *command: str) -> subprocess.Popen[str]:
    flags = ["--standalone", f"--nproc-per-node={ranks}", "--no-python"]
    return subprocess.Popen(
        [*launcher, *flags, *command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


def start_to_exit(launcher: Launcher, ranks: int = 4) -> float:
    started = time.perf_counter()
    with start(launcher, ranks, "true") as job:
        assert job.wait() == 0
    return 1000 * (time.perf_counter() - started)


def crash_to_exit(launcher: Launcher) -> float:
    with tempfile.TemporaryDirectory() as directory:
        stamp = Path(directory, "crashed")
        script = '[ $RANK = 2 ] || exec sleep 60; sleep 0.5; date +%s.%N >"$0"; exit 7'
        with start(launcher, 4, "sh", "-c", script, str(stamp)) as job:
            assert job.wait() != 0
        return 1000 * (time.time() - float(stamp.read_text()))


def memory(launcher: Launcher, field: str) -> float:
    """Sum a field of smaps_rollup, in MiB, over all of the launcher's processes but the ranks."""
    with start(launcher, 4, "sh", "-c", "cut -d' ' -f4 /proc/self/stat; exec sleep 1") as job:
        assert job.stdout
        ranks = {int(job.stdout.readline().split()[-1]) for _ in range(4)}
        total, pending = 0, [job.pid]
        while pending:
            process = Path("/proc", str(pending.pop()))
            rollup = (process / "smaps_rollup").read_text()
            total += int(rollup.split(f"\n{field}:")[1].split()[0])
            for children in process.glob("task/*/children"):
                pending += set(map(int, children.read_text().split())) - ranks
    return total / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = range(parser.parse_args().repeats)

    def compare(measure: Callable[[Launcher], float]) -> list[str]:
        rounds = [[measure(launcher) for launcher in LAUNCHERS] for _ in repeats]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        return [f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.1f}"]

    measures: dict[str, Callable[[Launcher], float]] = {
        "Start to exit, ms": start_to_exit,
        "A rank's crash to exit, ms": crash_to_exit,
        "Supervisor's memory (PSS), MiB": lambda launcher: memory(launcher, "Pss"),
        "The same with shared pages counted in each process (RSS)": lambda it: memory(it, "Rss"),
    }
    rows = ([name, *compare(measure)] for name, measure in measures.items())
    print_table(["Four ranks", "Lockstep", "torchrun", "Ratio"], rows)

    sizes = [4, 64, 128, 256, 512]
    times = [statistics.median(start_to_exit(LAUNCHERS[0], n) for _ in repeats) for n in sizes]
    print_table(["Ranks", *map(str, sizes)], [["Start to exit, ms", *(f"{t:.0f}" for t in times)]])


if __name__ == "__main__":
    main()

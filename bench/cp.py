"""Times `lockstep cp` beside upload_file_to_all_nodes, inside the Ray test cluster.

    testbed/run --token ray -- python bench/cp.py --reference ray_cluster_util.py

Both send one file of random bytes from the head to the other two nodes, in turns, and every
copy is checked. The exit status is 1 if cp misses a target.
"""

import argparse
import json
import os
import runpy
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

BINARY = os.environ.get("LOCKSTEP_BINARY", str(Path(__file__).parent.parent / "bin/lockstep"))
MYSELF = [sys.executable, "-B", str(Path(__file__).resolve())]
HEAD, *OTHERS = "node0", "node1", "node2"
MIB = 1 << 20
TARGET_SPEEDUP, TARGET_MIB = 3, 100


@dataclass(frozen=True)
class Trial:
    copy: float
    """Seconds from the first byte read to the last one written."""
    whole: float
    """Seconds for the whole program, which also starts, connects and ends."""
    peaks: dict[str, int]
    """The largest resident size of a "lockstep" process and of a "python" one, in bytes."""


def on(node: str, *command: str) -> list[str]:
    return [os.environ["LOCKSTEP_TESTBED"], "on", node, *command]


def processes() -> set[Path]:
    return set(Path("/proc").glob("[0-9]*"))


def watch() -> None:
    """When input ends, prints the peak memory of new processes and spare Ray workers here."""
    others = {p for p in processes() if read(p / "cmdline").rstrip("\0 ") != "ray::IDLE"}
    peaks = {"lockstep": 0, "python": 0}
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.2)[0]:
        for process in processes() - others:
            with suppress(OSError, IndexError):  # It has ended.
                program = (process / "exe").readlink().name
                kib = int(read(process / "status").split("VmHWM:")[1].split()[0])
                for kind in peaks:
                    if program.startswith(kind):
                        peaks[kind] = max(peaks[kind], kib << 10)
    print(json.dumps(peaks))


def read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


@contextmanager
def peak_memory() -> Iterator[dict[str, int]]:
    watchers = [
        subprocess.Popen(
            on(node, *MYSELF, "--watch"), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for node in [HEAD, *OTHERS]
    ]
    for watcher in watchers:
        assert watcher.stdout is not None
        watcher.stdout.readline()
    peaks: dict[str, int] = {}
    yield peaks
    for watcher in watchers:
        for kind, peak in json.loads(watcher.communicate()[0]).items():
            peaks[kind] = max(peaks.get(kind, 0), peak)


def upload(reference: Path, file: Path) -> None:
    """Prints the time of one upload, after an empty one has started Ray's workers."""
    import ray

    del os.environ["RAY_ADDRESS"]  # It is the dashboard's.
    ray.init(address="auto", logging_level="error")
    send: Callable[[str], object] = runpy.run_path(str(reference))["upload_file_to_all_nodes"]
    empty = file.with_name("empty")
    empty.touch()
    send(str(empty))
    start = time.perf_counter()
    send(str(file))
    print(json.dumps({"seconds": time.perf_counter() - start}))


def checksum(node: str, file: Path) -> bytes:
    return subprocess.check_output(on(node, "cksum", str(file)))


def measure(command: list[str], file: Path, *, fresh: bool) -> Trial:
    for node in OTHERS if fresh else []:
        subprocess.run(on(node, "rm", "-f", str(file)), check=True)
    os.sync()
    with peak_memory() as peaks:
        start = time.perf_counter()
        output = subprocess.check_output(command)
        whole = time.perf_counter() - start
    if {checksum(node, file) for node in OTHERS} != {checksum(HEAD, file)}:
        sys.exit(f"{command} left a wrong copy")
    return Trial(json.loads(output)["seconds"], whole, peaks)


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"


def peak_mib(trials: list[Trial], kind: str) -> int:
    return max(trial.peaks[kind] for trial in trials) // MIB


def report(results: dict[str, list[Trial]]) -> bool:
    """Prints the table, and returns whether cp met its targets."""
    print("| | Copy, s | Start-up and exit, s | Largest lockstep, MiB | Largest Python, MiB |")
    print("| --- | --- | --- | --- | --- |")
    for name, trials in results.items():
        times = spread([t.copy for t in trials]), spread([t.whole - t.copy for t in trials])
        peaks = peak_mib(trials, "lockstep") or "", peak_mib(trials, "python")
        print("|", " | ".join(map(str, (name, *times, *peaks))), "|")
    print(f"\nload average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")

    ours = results["lockstep cp"]
    met = peak_mib(ours, "lockstep") <= TARGET_MIB
    if theirs := results.get("reference"):
        copy, whole = (
            statistics.median(getattr(t, part) for t in theirs)
            / statistics.median(getattr(t, part) for t in ours)
            for part in ("copy", "whole")
        )
        print(f"cp is {copy:.1f} times as fast, and {whole:.1f} times with start-up")
        met = met and copy >= TARGET_SPEEDUP
    return met


def benchmark(reference: Path | None, mib: int, repeats: int) -> bool:
    file = Path(os.environ["LOCKSTEP_TESTBED_SCRATCH"], "weights")
    with file.open("wb") as f:
        f.writelines(os.urandom(MIB) for _ in range(mib))
    cp = [BINARY, "cp", "--engine", "ray", "--json", str(file)]
    commands = {"lockstep cp": cp, "lockstep cp, unchanged": cp}
    if reference:
        commands["reference"] = [*MYSELF, "--reference", str(reference), "--upload", str(file)]
    results: dict[str, list[Trial]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            results[name].append(measure(command, file, fresh="unchanged" not in name))
            load = os.getloadavg()[0]
            print(f"{name}: {results[name][-1].copy:.1f} s at load {load:.1f}", file=sys.stderr)
    return report(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, help="ray_cluster_util.py")
    parser.add_argument("--mib", type=int, default=1024, help="the size of the file")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--watch", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--upload", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.watch:
        watch()
    elif args.upload:
        upload(args.reference, args.upload)
    elif not benchmark(args.reference, args.mib, args.repeats):
        sys.exit(f"the targets are {TARGET_SPEEDUP} times as fast, in {TARGET_MIB} MiB a process")


if __name__ == "__main__":
    main()

"""Bytes that `lockstep offload` loads beside the other policies, and its time on long traces."""

import argparse
import csv
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common import BINARY, print_table


@dataclass
class Trace:
    tensors: dict[str, int] = field(default_factory=dict)
    steps: list[list[str]] = field(default_factory=list)

    def add(self, name: str, sizes: list[int]) -> list[list[str]]:
        """Adds tensors, and returns steps that read them one by one."""
        named = {f"{name}.{i}": size for i, size in enumerate(sizes)}
        self.tensors |= named
        return [[tensor] for tensor in named]

    def layers(self, name: str, count: int, hidden: int) -> list[list[list[str]]]:
        """Adds transformer layers in 16 bits, with grouped attention and a gated MLP."""
        norm, square = 2 * hidden, 2 * hidden**2
        sizes = [norm, square, square // 4, square // 4, square, norm, *[square * 7 // 2] * 3]
        return [self.add(f"{name}.{i}", sizes) for i in range(count)]


def decoding(layers: int = 32) -> Trace:
    trace = Trace()
    embedding, head = trace.add("vocabulary", [2 * 4096 * 32000] * 2)
    body = [step for layer in trace.layers("layer", layers, 4096) for step in layer]
    trace.steps = [embedding, *body, head]
    return trace


def training(layers: int = 32) -> Trace:
    """Forward, then each layer from the last: again for its checkpoint, and backward."""
    trace = decoding(layers)
    for layer in reversed(trace.layers("layer", layers, 4096)):
        trace.steps += layer + layer[::-1]
    return trace


def translation(tokens: int = 16) -> Trace:
    trace = Trace()
    encoder, decoder = (
        [step for layer in trace.layers(name, 24, 1024) for step in layer]
        for name in ("encoder", "decoder")
    )
    trace.steps = encoder + decoder * tokens
    return trace


def irregular(steps: int = 2000) -> Trace:
    """Random reads of tensors of random sizes, some far more popular than others."""
    rng, trace = random.Random(0), Trace()
    tensors = trace.add("tensor", [rng.randrange(1 << 20, 1 << 24) for _ in range(steps // 10)])
    trace.steps = rng.choices(tensors, [1 / (10 + i) for i in range(len(tensors))], k=steps)
    return trace


def plan(trace: Path, budget: int, prefetch: str) -> tuple[dict[str, Any], float]:
    """The summary, and the seconds from start to a checked plan on disk."""
    command = [BINARY, "offload", str(trace), "--budget", str(budget), "--prefetch", prefetch]
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        output = subprocess.check_output([*command, "--json", "-o", f"{scratch}/plan.json"])
        return json.loads(output), time.perf_counter() - start


def save(trace: Trace, path: Path) -> int:
    """Writes a trace, and returns the bytes of the tensors that it reads."""
    path.write_text(json.dumps(vars(trace)))
    return sum(trace.tensors[name] for name in {name for step in trace.steps for name in step})


def cases(listing: Path | None, scratch: Path) -> Iterator[tuple[Path, int]]:
    if listing:
        for row in csv.DictReader(listing.read_text().splitlines()):
            yield listing.parent / row["trace"], int(row["budget"])
        return
    for make in (decoding, training, translation, irregular):
        path = scratch / f"{make.__name__}.json"
        total = save(make(), path)
        for quarters in (1, 2, 3):
            yield path, total * quarters // 4


def quality(trace: Path, budget: int) -> list[str]:
    (on_demand, seconds), (ahead, _) = plan(trace, budget, "0"), plan(trace, budget, "auto")
    bound = max(on_demand["min_loaded_bytes"], 1)
    return [
        trace.stem,
        f"{budget / on_demand['tensor_bytes']:.0%}",
        *(f"{on_demand[f'{p}_bytes'] / bound:.3f}" for p in ("best", "belady", "static", "fifo")),
        f"{ahead['loaded_bytes'] / bound:.3f}",
        f"{on_demand['seconds'] / ahead['seconds']:.2f}",
        f"{seconds:.2f}",
    ]


def scaling(name: str, make: Callable[[int], Trace], scratch: Path) -> list[str]:
    row, path = [name], scratch / "long.json"
    for steps in (1_000, 10_000, 100_000):
        budget = save(make(steps), path) // 2
        row.append(" / ".join(f"{plan(path, budget, p)[1]:.2f}" for p in ("0", "auto")))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, help="a CSV file of trace and budget")
    parser.add_argument("--only", choices=["quality", "scaling"])
    args = parser.parse_args()
    families: dict[str, Callable[[int], Trace]] = {
        "decoding": lambda steps: decoding(steps // 9),
        "training": lambda steps: training(steps // 27),
        "translation": lambda steps: translation(steps // 216),
        "irregular": irregular,
    }
    with tempfile.TemporaryDirectory() as scratch:
        if args.only != "scaling":
            print("Bytes over the lower bound, on demand and then with --prefetch auto\n")
            policies = ["Best", "Belady", "Static", "FIFO"]
            print_table(
                ["Trace", "Budget", *policies, "Prefetched", "Modelled speed-up", "Seconds"],
                (quality(*case) for case in cases(args.cases, Path(scratch))),
            )
        if args.only != "quality":
            print("Seconds at half the weights, with --prefetch 0 / auto\n")
            print_table(
                ["Trace", "1,000 steps", "10,000", "100,000"],
                (scaling(name, make, Path(scratch)) for name, make in families.items()),
            )


if __name__ == "__main__":
    main()

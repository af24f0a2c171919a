"""Bytes that `lockstep offload` moves beside other policies and its bound, and its time to plan."""

import argparse
import csv
import itertools
import json
import math
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common import BINARY, print_table

Names = Sequence[str]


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


@dataclass
class FineTuning:
    """One step of AdamW on all weights, in float32. The next forward pass applies each update."""

    name: str
    layers: int
    layer_bytes: int
    embedding_bytes: int
    tied: bool
    seconds: int
    passes: int = 1
    activation_bytes: int = 0

    @property
    def weights(self) -> list[int]:
        head = [] if self.tied else [self.embedding_bytes]
        return [self.embedding_bytes, *[self.layer_bytes] * self.layers, *head]

    def trace(self, budget: int) -> dict[str, Any]:
        """Cuts each gradient and each moment into equal pieces that are small beside the budget."""
        weights = self.weights
        tensors = {f"w{layer}": size for layer, size in enumerate(weights)}
        lists: dict[str, list[Any]] = {"steps": [], "work": [], "writes": [], "overwrites": []}

        def step(
            names: list[str], work: int = 0, writes: Names = (), overwrites: Names = ()
        ) -> None:
            for key, entry in zip(lists, (names, work, writes, overwrites), strict=True):
                lists[key].append(entry)

        def pieces(kind: str, layer: int) -> list[str]:
            count = math.ceil(weights[layer] / min(budget // 32, 64 << 20))
            named = {f"{kind}{layer}.{i}": weights[layer] // count for i in range(count)}
            tensors.update(named)
            return list(named)

        def pages(position: int) -> list[str]:
            named = {f"page{position}": self.activation_bytes} if self.activation_bytes else {}
            tensors.update(named)
            return list(named)

        order = [(i, i % len(weights)) for i in range(self.layers + 2)]
        updated, filled = set(), set()
        for _ in range(self.passes):
            for position, layer in order:
                w, saved = f"w{layer}", pages(position)
                if layer not in updated:
                    for g, m, v in zip(*(pieces(kind, layer) for kind in "gmv"), strict=True):
                        step([w, g, m, v], writes=[w, m, v])
                updated.add(layer)
                # The lookup in the embedding takes no time.
                step([w, *saved], weights[layer] if position else 0, overwrites=saved)
            for position, layer in reversed(order):
                step([f"w{layer}", *pages(position)], 3 * weights[layer] if position else 0)
                for g in pieces("g", layer):
                    step([g], writes=[g], overwrites=[] if layer in filled else [g])
                filled.add(layer)
        return {"tensors": tensors, **lists}


SMOLLM2 = FineTuning("SmolLM2-135M", 30, 14_160_384, 113_246_208, tied=True, seconds=12)
QWEN3 = FineTuning("Qwen3-8B", 36, 771_785_728, 2_489_319_424, tied=False, seconds=720)
FINE_TUNINGS = [
    SMOLLM2,
    replace(SMOLLM2, name="with offloaded activations", activation_bytes=2048 * 576 * 4),
    replace(SMOLLM2, name="in 4 plain passes", passes=4),
    QWEN3,
]


def plan(trace: Path, budget: int, prefetch: str, *flags: str) -> tuple[dict[str, Any], float]:
    """The summary, and the seconds from start to a checked plan on disk."""
    command = [BINARY, "offload", str(trace), "--budget", str(budget), "--prefetch", prefetch]
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        output = subprocess.check_output([*command, *flags, "--json", "-o", f"{scratch}/plan"])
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


def writes(model: FineTuning, percent: int, scratch: Path) -> list[str]:
    parameters, path = sum(model.weights) // 4, scratch / "fine-tuning.json"
    budget = 16 * parameters * percent // 100
    trace = model.trace(budget)
    path.write_text(json.dumps(trace))
    flags = "--align", "4096", "--compute", f"{model.seconds}s"
    (on_demand, _), (ahead, seconds) = (plan(path, budget, p, *flags) for p in ("0", "auto"))
    waiting = ahead["seconds"] - ahead["compute_seconds"]
    return [
        model.name,
        f"{percent}%",
        f"{len(trace['steps']):,}",
        f"{ahead['moved_bytes'] / parameters:.1f}",
        *(f"{p['moved_bytes'] / p['min_moved_bytes']:.3f}" for p in (on_demand, ahead)),
        f"{1 - waiting / (ahead['load_seconds'] + ahead['store_seconds']):.0%}",
        f"{ahead['compute_seconds'] / ahead['seconds']:.1%}",
        f"{seconds:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, help="a CSV file of trace and budget")
    parser.add_argument("--only", choices=["quality", "writes", "scaling"])
    args = parser.parse_args()
    families: dict[str, Callable[[int], Trace]] = {
        "decoding": lambda steps: decoding(steps // 9),
        "training": lambda steps: training(steps // 27),
        "translation": lambda steps: translation(steps // 216),
        "irregular": irregular,
    }
    with tempfile.TemporaryDirectory() as scratch:
        if args.only in (None, "quality"):
            print("Bytes over the lower bound, on demand and then with --prefetch auto\n")
            policies = ["Best", "Belady", "Static", "FIFO"]
            print_table(
                ["Trace", "Budget", *policies, "Prefetched", "Modelled speed-up", "Seconds"],
                (quality(*case) for case in cases(args.cases, Path(scratch))),
            )
        if args.only in (None, "writes"):
            print("Fine-tuning within a share of the state, at 2 GB/s\n")
            long = replace(QWEN3, name="in 32 plain passes", passes=32)
            runs = [*itertools.product(FINE_TUNINGS, (6, 10, 25, 50, 75)), (long, 10)]
            moved = ["Bytes a parameter", "Over the bound, on demand", "Prefetched"]
            print_table(
                ["Model", "Budget", "Steps", *moved, "Hidden", "Modelled speed", "Seconds"],
                (writes(model, percent, Path(scratch)) for model, percent in runs),
            )
        if args.only in (None, "scaling"):
            print("Seconds at half the weights, with --prefetch 0 / auto\n")
            print_table(
                ["Trace", "1,000 steps", "10,000", "100,000"],
                (scaling(name, make, Path(scratch)) for name, make in families.items()),
            )


if __name__ == "__main__":
    main()

"""What the packing benchmarks share: data, the planners under test, and tables."""

import argparse
import csv
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

BINARY = os.environ.get("LOCKSTEP_BINARY", str(Path(__file__).parent.parent / "bin/lockstep"))

Ints = NDArray[np.integer[Any]]
Batches = list[Ints]
"""The rows of each batch, by step and then rank."""


@dataclass(frozen=True)
class Case:
    name: str
    lengths: Ints
    max_tokens: int
    ranks: int


def parser(description: str | None, *, cases: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--reference", type=Path, help="Multipack V2's multipack_sampler.py")
    if cases:
        parser.add_argument("--cases", type=Path, help="a CSV file of data, max_tokens and ranks")
    return parser


def log_normal(count: int, median: float, sigma: float, longest: int) -> Ints:
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, count)
    return np.clip(lengths, 2, longest).astype(np.int64)


def read_cases(path: Path | None) -> list[Case]:
    """The cases in a CSV file, with long samples truncated, or else made-up ones."""
    if path is None:
        chat = log_normal(6000, 2000, 1, 2048)
        return [
            Case("chat-like", chat, 32768, 8),
            Case("chat-like", chat, 4096, 8),
            Case("long-tailed", log_normal(12000, 7000, 1.1, 131072), 131072, 8),
        ]
    cases = []
    for row in csv.DictReader(path.read_text().splitlines()):
        data, budget = path.parent / row["data"], int(row["max_tokens"])
        if data.suffix == ".csv":  # a histogram
            lengths = np.repeat(*np.loadtxt(data, np.int64, delimiter=",", skiprows=1).T)
        else:
            lengths = np.loadtxt(data, np.int64)
        lengths = np.minimum(lengths[lengths > 0], budget)
        cases.append(Case(data.name.split(".")[0], lengths, budget, int(row["ranks"])))
    return cases


def load_reference(
    path: Path, name: str = "MultipackDistributedBatchSampler"
) -> Callable[..., Any]:
    """Return a class or function of a peer's, from its file."""
    spec = importlib.util.spec_from_file_location("reference", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode = True
    spec.loader.exec_module(module)
    found: Callable[..., Any] = getattr(module, name)
    return found


def reference_batches(sampler: Callable[..., Any], case: Case) -> Batches:
    """Multipack's batches. It keeps the given order, and may lose the last few samples."""
    ranks = [
        sampler(case.max_tokens, case.lengths, case.ranks, rank).iter()
        for rank in range(case.ranks)
    ]
    return [batch for step in zip(*ranks, strict=True) for batch in step]


def pack_command(data: Path, max_tokens: int, ranks: int, plan: Path) -> list[str]:
    shape = ["--max-tokens", str(max_tokens), "--ranks", str(ranks)]
    return [BINARY, "pack", str(data), *shape, "-o", str(plan)]


def lockstep_batches(case: Case, *flags: str) -> Batches:
    with tempfile.TemporaryDirectory() as scratch:
        data, plan = Path(scratch, "lengths.npy"), Path(scratch, "plan")
        np.save(data, case.lengths)
        command = pack_command(data, case.max_tokens, case.ranks, plan)
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
        tensors = load_file(plan)
    return np.split(tensors["samples"], tensors["offsets"][1:-1])


def cost(lengths: Ints, hidden_size: int) -> Ints:
    return lengths * (6 * hidden_size + lengths)


def by_step(values: NDArray[Any], ranks: int) -> NDArray[Any]:
    """One value a batch as a row a step. Ranks without a batch in the last step get zero."""
    return np.pad(values, (0, -len(values) % ranks)).reshape(-1, ranks)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()

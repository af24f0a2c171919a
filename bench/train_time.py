"""Measured training time of padded batches, Multipack V2 and Lockstep, beside the cost model's.

Two ranks run live under DDP. For eight, each batch is timed alone and a step takes as long as
its slowest. Every rank has one CPU thread.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import common
import numpy as np
import torch
import torch.distributed as dist
from common import Batches, Case
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

HIDDEN_SIZE, HEADS, LAYERS, VOCABULARY = 64, 2, 2, 256
PROCESSES = 2
CASE = Case("long-tailed", common.log_normal(2400, 150, 1.3, 4096), max_tokens=8192, ranks=2)

Shapes = list[list[int]]
"""The lengths that the model runs in each batch, padding included."""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        h = HIDDEN_SIZE
        self.qkv = nn.Sequential(nn.LayerNorm(h), nn.Linear(h, 3 * h))
        self.out = nn.Linear(h, h)
        self.mlp = nn.Sequential(
            nn.LayerNorm(h), nn.Linear(h, 4 * h), nn.GELU(), nn.Linear(4 * h, h)
        )

    def forward(self, x: Tensor, lengths: list[int]) -> Tensor:
        attended = []
        for sample in self.qkv(x).split(lengths):
            q, k, v = sample.view(1, len(sample), 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            attended.append(heads[0].transpose(0, 1).flatten(1))
        x = x + self.out(torch.cat(attended))
        result: Tensor = x + self.mlp(x)
        return result


class Transformer(nn.Module):
    """Attention runs on each sample alone, as in a variable-length kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, HIDDEN_SIZE)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN_SIZE, VOCABULARY)

    def forward(self, lengths: list[int]) -> Tensor:
        tokens = torch.randint(VOCABULARY, (sum(lengths),))
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, lengths)
        return functional.cross_entropy(self.head(x), tokens.roll(-1))


def run_process(process: int, live: bool, plans: list[Shapes], scratch: Path) -> None:
    """Time this process's batches. The plans take turns, so that a slow spell hits all alike."""
    torch.set_num_threads(1)
    store = (scratch / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=process, world_size=PROCESSES)
    model = DistributedDataParallel(Transformer()) if live else Transformer()
    own = [shapes[process::PROCESSES] for shapes in plans]
    for shapes in own:  # to warm up
        model(shapes[0]).backward()

    seconds: list[list[float]] = [[] for _ in plans]
    turns = ((i / len(shapes), p, i) for p, shapes in enumerate(own) for i in range(len(shapes)))
    for _, p, i in sorted(turns):
        start = time.perf_counter()
        model(own[p][i]).backward()
        model.zero_grad()
        seconds[p].append(time.perf_counter() - start)
    (scratch / f"{process}.json").write_text(json.dumps(seconds))
    dist.barrier()
    dist.destroy_process_group()


def time_epochs(plans: list[Shapes], ranks: int) -> Iterator[float]:
    live = ranks == PROCESSES
    with tempfile.TemporaryDirectory() as scratch:
        spawn(run_process, (live, plans, Path(scratch)), nprocs=PROCESSES)
        results = [json.loads(Path(scratch, f"{n}.json").read_text()) for n in range(PROCESSES)]
    for by_process in zip(*results, strict=True):
        steps = np.transpose(by_process).reshape(-1, ranks)
        yield float(steps.sum(axis=0).max() if live else steps.max(axis=1).sum())


def padded_batches(case: Case) -> Batches:
    """As many samples a batch as always fit the budget."""
    size = case.max_tokens // case.lengths.max()
    rows = np.arange(len(case.lengths))
    return list(rows[: len(rows) - len(rows) % (size * case.ranks)].reshape(-1, size))


def compare(case: Case, reference: Path | None) -> Iterator[list[object]]:
    plans = {"padded": padded_batches(case)}
    if reference:
        plans["Multipack V2"] = common.reference_batches(common.load_reference(reference), case)
    plans["Lockstep"] = common.lockstep_batches(case, "--hidden-size", str(HIDDEN_SIZE))

    shapes = {name: [case.lengths[b].tolist() for b in batches] for name, batches in plans.items()}
    tokens = np.array([sum(map(sum, batches)) for batches in shapes.values()])
    shapes["padded"] = [[max(batch)] * len(batch) for batch in shapes["padded"]]

    def modelled_time(batches: Shapes) -> float:
        costs = np.array([common.cost(np.array(batch), HIDDEN_SIZE).sum() for batch in batches])
        return float(common.by_step(costs, case.ranks).max(axis=1).sum())

    measured = tokens / np.array(list(time_epochs(list(shapes.values()), case.ranks)))
    modelled = tokens / np.array([modelled_time(batches) for batches in shapes.values()])
    for i, (name, batches) in enumerate(shapes.items()):
        gains = f"{measured[i] / measured[0]:.2f}x", f"{modelled[i] / modelled[0]:.2f}x"
        yield [case.ranks, name, len(batches) // case.ranks, f"{measured[i]:,.0f}", *gains]


def main() -> None:
    reference = common.parser(__doc__, cases=False).parse_args().reference
    header = ["Ranks", "Batches", "Steps", "Useful tokens/s", "Measured gain", "Modelled gain"]
    cases = [CASE, replace(CASE, ranks=8)]
    common.print_table(header, (row for case in cases for row in compare(case, reference)))


if __name__ == "__main__":
    main()

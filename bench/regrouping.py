"""What regrouping samples by length does to learning: held-out loss beside a plain shuffle.

The demo's model trains on the demo's data. One process runs the batches of all ranks, which gives
the gradient that they would have together. All orders see each token once an epoch.
"""

import argparse
import logging
import multiprocessing
import sys
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
import torch.distributed as dist

import lockstep

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import train as demo
from standard_library import LONGEST, load_model

RANKS, MAX_TOKENS, SEEDS = 8, LONGEST, 3
RATE, WARM_UP = 2e-3, 0.1
HELD_OUT = 10  # one function in so many
ORDERS = _, PLAIN, CONTROL = "Regrouped", "Plainly shuffled", "Plainly shuffled, in as many steps"

Rows = list[list[int]]


def plan(rows: Rows, order: str, seed: int, cost: lockstep.Cost) -> tuple[list[list[Rows]], float]:
    """Return an epoch's batches by step, and the share of the time that ranks would be busy."""
    rows = [rows[n] for n in np.random.default_rng(seed).permutation(len(rows))]
    lengths, shuffle = [len(row) for row in rows], order != PLAIN
    ranks = [
        lockstep.PackedSampler(lengths, MAX_TOKENS, RANKS, rank, seed, shuffle=shuffle, cost=cost)
        for rank in range(RANKS)
    ]
    if order == CONTROL:  # whose batches may be over the budget
        count, ends = len(ranks[0]) * RANKS, np.cumsum(lengths)
        steps: list[list[Rows]] = [[[] for _ in ranks] for _ in range(len(ranks[0]))]
        for row, batch in zip(rows, (ends - 1) * count // ends[-1], strict=True):
            steps[batch // RANKS][batch % RANKS].append(row)
        return [[batch for batch in step if batch] for step in steps], np.nan
    steps = [[[rows[n] for n in batch] for batch in step] for step in zip(*ranks, strict=True)]
    return steps, ranks[0].summary()["busy"]


def run(rows: Rows, order: str, seed: int, epochs: int) -> tuple[float, int, float, float]:
    """Return the held-out loss, the steps, their busy share and the spread of their samples."""
    torch.set_num_threads(1)
    logging.disable()
    model = load_model(None)
    torch.manual_seed(seed)
    model = type(model)(model.config).train()
    held_out = lockstep.PackedLoader(rows[::HELD_OUT], MAX_TOKENS, model=model)
    rows = [row for n, row in enumerate(rows) if n % HELD_OUT]
    cost = lockstep.Cost.from_config(model.config)  # a GPU's, so the steps are those it would take
    plans = [plan(rows, order, seed * epochs + n, cost) for n in range(epochs)]
    steps = [step for epoch, _ in plans for step in epoch]

    optimizer, collate = torch.optim.AdamW(model.parameters()), lockstep.PackedCollator()
    for number, step in enumerate(steps):
        done = (number + 0.5) / len(steps)
        optimizer.param_groups[0]["lr"] = RATE * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        labels = torch.tensor(sum(len(row) - 1 for batch in step for row in batch))
        for batch in step:
            model(**collate(batch), num_items_in_batch=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        sums = [(model(**b).loss.item(), int(b["num_items_in_batch"])) for b in held_out]
    losses, counts = np.array(sums).T
    samples = np.array([sum(map(len, step)) for step in steps])
    loss = float(np.average(losses, weights=counts))
    return loss, len(steps), plans[0][1], samples.std() / samples.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    epochs = parser.parse_args().epochs
    dist.init_process_group("gloo", "tcp://127.0.0.1:0", rank=0, world_size=1)
    rows = demo.load_dataset(None, MAX_TOKENS)
    lengths = [len(row) for row in rows]
    print(f"{len(rows):,} functions, {sum(lengths):,} tokens, median {np.median(lengths):.0f}\n")

    table: list[list[Any]] = []
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        jobs = [(rows, order, seed, epochs) for order in ORDERS for seed in range(SEEDS)]
        results = np.array(pool.starmap(run, jobs, 1)).reshape(len(ORDERS), SEEDS, -1)
    for name, runs in zip(ORDERS, results, strict=True):
        loss, steps, busy, spread = runs.mean(axis=0)
        each = ", ".join(f"{value:.3f}" for value in runs[:, 0])
        table.append(
            [
                name,
                f"{steps:.0f}",
                "" if np.isnan(busy) else f"{busy:.1%}",
                f"{spread:.0%}",
                each,
                f"{loss:.3f}",
            ]
        )
    header = ["Order", "Steps", "Busy", "Spread of samples a step", "Held-out loss", "Mean"]
    common.print_table(header, table)


if __name__ == "__main__":
    main()

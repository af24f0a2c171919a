"""Measured training time of Lockstep's batches and its peers', beside the cost model's.

For eight ranks, each batch is timed alone in processor seconds, the best of three times, and a
step takes as long as its slowest. Two ranks run live under DDP, by the clock. Every rank has one
CPU thread. All packers get Lockstep's attention, as on a GPU all would get flash attention.
"""

import json
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import common
import datasets
import numpy as np
import torch
import torch.distributed as dist
from common import Batches, Case
from numpy.typing import NDArray
from pack_quality import trl_batches
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig

import lockstep

# Lengths, budget and width are all a sixteenth of a 7B model's at a context of 131,072, so that
# attention has the same share of the arithmetic.
SCALE, MAX_TOKENS, VOCABULARY = 16, 8192, 512
SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
PROCESSES = 2
TIMED_STEPS = {8: 10, PROCESSES: 16}  # of each plan, by the number of ranks
REPEATS = 3


@dataclass(frozen=True)
class Plan:
    """The lengths in each batch of some steps, by step and then rank."""

    steps: list[list[list[int]]]
    padded: bool = False

    def run_lengths(self, batch: list[int]) -> list[int]:
        return [max(batch)] * len(batch) if self.padded else batch

    def modelled(self, cost: lockstep.Cost) -> list[float]:
        return [max(cost(self.run_lengths(b)).sum() for b in step) for step in self.steps]

    def some_steps(self, count: int, cost: lockstep.Cost) -> "Plan":
        """Return steps that are evenly spaced in cost, and so stand for the whole epoch."""
        order = np.argsort(self.modelled(cost))
        places = (np.arange(count) + 0.5) * len(order) / count
        return replace(self, steps=[self.steps[i] for i in order[places.astype(int)]])


def new_model() -> Any:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, **SIZES}
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes)).train()


def inputs(lengths: list[int], padded: bool) -> dict[str, Any]:
    samples = [torch.randint(VOCABULARY, (length,)) for length in lengths]
    batch = lockstep.PackedCollator(layout="padded" if padded else "packed")(samples)
    batch.pop("attention_mask", None)  # causal attention is faster without, and never sees padding
    return batch


def run_process(process: int, live: bool, plans: list[Plan], scratch: Path) -> None:
    """Time this process's batches. The plans take turns, so that a slow spell hits all alike."""
    torch.set_num_threads(1)
    logging.disable()
    model = new_model()
    lockstep.PackedLoader([[1, 2, 3]], MAX_TOKENS, model=model)  # which gives it the attention
    store = (scratch / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=process, world_size=PROCESSES)
    model = DistributedDataParallel(model) if live else model
    clock = time.perf_counter if live else time.process_time

    def seconds(lengths: list[int], padded: bool) -> float:
        batch, start = inputs(lengths, padded), clock()
        model(**batch).loss.backward()
        return clock() - start

    seconds([MAX_TOKENS // 4] * 4, False)  # to warm up
    turns = [(plan.steps[i], plan.padded) for i in range(len(plans[0].steps)) for plan in plans]
    if live:
        times = [seconds(step[process], padded) for step, padded in turns]
    else:
        half = len(turns) // PROCESSES
        times = slowest_batches(turns[process * half :][:half], seconds)
    (scratch / f"{process}.json").write_text(json.dumps(times))
    dist.barrier()
    dist.destroy_process_group()


def slowest_batches(
    steps: list[tuple[list[list[int]], bool]], seconds: Callable[[list[int], bool], float]
) -> list[float]:
    """Return the time of each step's slowest batch, where a batch's is its best of a few.

    A single time would charge a plan for the machine's noise, and the more so the better it is
    balanced. Only a batch that is the slowest so far needs another.
    """
    times = [[[seconds(batch, padded)] for batch in step] for step, padded in steps]
    unsettled = True
    while unsettled:
        unsettled = False
        for (step, padded), own in zip(steps, times, strict=True):
            slowest = int(np.argmax([min(each) for each in own]))
            if len(own[slowest]) < REPEATS:
                own[slowest].append(seconds(step[slowest], padded))
                unsettled = True
    return [max(map(min, own)) for own in times]


def time_plans(plans: list[Plan], ranks: int) -> NDArray[np.float64]:
    """Return each plan's mean seconds a step."""
    live = ranks == PROCESSES
    with tempfile.TemporaryDirectory() as scratch:
        spawn(run_process, (live, plans, Path(scratch)), nprocs=PROCESSES)
        times = [json.loads(Path(scratch, f"{n}.json").read_text()) for n in range(PROCESSES)]
    steps = np.max(times, axis=0) if live else np.concatenate(times)
    return np.asarray(steps.reshape(-1, len(plans)).mean(axis=0))


def lockstep_batches(case: Case, cost: lockstep.Cost) -> Batches:
    samplers = [
        lockstep.PackedSampler(case.lengths, case.max_tokens, case.ranks, rank, cost=cost)
        for rank in range(case.ranks)
    ]
    return [np.array(batch) for step in zip(*samplers, strict=True) for batch in step]


def sorted_batches(case: Case) -> Batches:
    """Rectangles from the longest sample down. Neighbours share a step, which balances it too."""
    batches: Batches = []
    rest = np.argsort(-case.lengths)
    while len(rest):
        batch, rest = np.split(rest, [case.max_tokens // case.lengths[rest[0]]])
        batches.append(batch)
    return batches


def compare(
    case: Case, costs: dict[str, lockstep.Cost], reference: Path | None
) -> Iterator[list[object]]:
    named = {"Lockstep": lockstep_batches(case, costs["default"])}
    if reference:
        named["Multipack V2"] = common.reference_batches(common.load_reference(reference), case)
    named.update({"TRL": trl_batches(case), "sorted and padded": sorted_batches(case)})

    plans, tokens = [], []
    for name, batches in named.items():
        lengths = [case.lengths[batch].tolist() for batch in batches]
        steps = [lengths[i : i + case.ranks] for i in range(0, len(lengths), case.ranks)]
        plans.append(Plan([step for step in steps if len(step) == case.ranks], "padded" in name))
        tokens.append(np.mean([sum(map(sum, step)) for step in plans[-1].steps]))
    timed = [plan.some_steps(TIMED_STEPS[case.ranks], costs["fitted"]) for plan in plans]

    speeds = [np.divide(tokens, time_plans(timed, case.ranks))]
    speeds += [np.divide(tokens, [np.mean(p.modelled(c)) for p in timed]) for c in costs.values()]
    for i, (name, batches) in enumerate(named.items()):
        gains = (f"{speed[0] / speed[i]:.2f}x" for speed in speeds)
        yield [case.ranks, name, -(-len(batches) // case.ranks), f"{speeds[0][i]:,.0f}", *gains]


def main() -> None:
    parser = common.parser(__doc__, cases=False)
    parser.add_argument("--lengths", type=Path, help="a file with a length a line, to divide by 16")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    lengths = common.log_normal(12000, 7000, 1.1, SCALE * MAX_TOKENS)
    if args.lengths:
        lengths = np.loadtxt(args.lengths, np.int64)
    lengths = np.random.default_rng(0).permutation(np.clip(lengths // SCALE, 2, MAX_TOKENS))

    model, tokens = new_model(), np.arange(MAX_TOKENS) % VOCABULARY
    rows = [tokens[:length] for length in lengths]
    costs = {
        "default": lockstep.PackedLoader(rows, MAX_TOKENS, model=model).cost,
        "fitted": lockstep.PackedLoader(rows, MAX_TOKENS, model=model, cost="measured").cost,
    }
    print(*costs.values(), "", sep="\n")
    header = ["Ranks", "Batches", "Steps", "Useful tokens/s", "Lockstep's gain, measured"]
    header += [f"Modelled, {name} cost" for name in costs]
    cases = [Case("", lengths, MAX_TOKENS, ranks) for ranks in TIMED_STEPS]
    common.print_table(header, (row for c in cases for row in compare(c, costs, args.reference)))


if __name__ == "__main__":
    main()

"""Times lockstep.balance on one step's rollouts, beside building a PackedSampler for them."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from common import log_normal, print_table

import lockstep


def milliseconds(call: Callable[[], object]) -> list[float]:
    times = []
    for _ in range(101):
        started = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - started))
    return times[1:]


def main() -> None:
    rows = []
    for samples, ranks, group_size in (1000, 8, None), (1000, 8, 4), (1000, 64, 4), (8000, 64, 4):
        arguments = log_normal(samples, 400, 1, 4096), 16384, ranks
        ours = milliseconds(partial(lockstep.balance, *arguments, group_size=group_size))
        sampler = milliseconds(
            partial(lockstep.PackedSampler, *arguments, 0, group_size=group_size)
        )
        median, slow = statistics.median(ours), statistics.quantiles(ours, n=20)[-1]
        figures = median, slow, statistics.median(sampler) / median
        rows.append([samples, ranks, group_size or 1, *(f"{figure:.1f}" for figure in figures)])
    header = ["Samples", "Ranks", "Group", "Median, ms", "95th percentile", "Sampler over balance"]
    print_table(header, rows)


if __name__ == "__main__":
    main()

"""Steps and modelled busy share of a stream's windows, beside one plan of it all, and TRL's."""

from collections.abc import Iterator
from dataclasses import replace

import common
import datasets
import numpy as np
from common import Batches, Case
from pack_quality import score, trl_batches

from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import Spans
from lockstep._data.settings import Settings
from lockstep._data.streams.next_window import NextWindow


def stream_batches(case: Case) -> Batches:
    """The loader's windows, made from lengths alone, since some sets have billions of tokens."""
    settings = Settings.of(max_tokens=case.max_tokens, num_replicas=case.ranks)
    lengths, ends = case.lengths.astype(np.int32), np.cumsum(case.lengths)
    batches: Batches = []
    start = stop = number = 0
    while start < len(lengths):
        problem = Problem(Spans(lengths[start:stop]), None, settings)
        found = NextWindow.of(problem, np.zeros(len(problem), int), number, stop == len(lengths))
        if found.lacking:
            read = ends[stop - 1] if stop else 0
            stop = min(int(np.searchsorted(ends, read + found.lacking)) + 1, len(lengths))
            continue
        window = found.window
        assert not window.plan.filler
        ranks = range(case.ranks)
        planned = (window.batches(step, rank)[0] for step in range(window.steps) for rank in ranks)
        batches += [np.array(batch) + start for batch in planned]
        start, number = start + len(window.problem), number + 1
    return batches


def main() -> None:
    args = common.parser(__doc__).parse_args()
    datasets.disable_progress_bars()

    def rows() -> Iterator[list[str]]:
        for case in common.read_cases(args.cases):
            case = replace(case, lengths=np.random.default_rng(0).permutation(case.lengths))
            plans = stream_batches(case), common.lockstep_batches(case), trl_batches(case, False)
            yield [case.name, f"{case.max_tokens} x {case.ranks}", *(score(case, p) for p in plans)]

    common.print_table(["Lengths", "Budget x ranks", "Stream", "Offline", "TRL's stream"], rows())


if __name__ == "__main__":
    main()

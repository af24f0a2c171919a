"""Steps and modelled busy share of a stream's windows, beside one plan of it all, and TRL's."""

from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import common
import datasets
import numpy as np
from common import Batches, Case
from pack_quality import score, trl_batches

from lockstep._data.arguments import DEFAULT_COST
from lockstep._data.plans.plan import Settings
from lockstep._data.streams.mixer import Run
from lockstep._data.streams.reader import ShardId
from lockstep._data.streams.samples import NOTE
from lockstep._data.streams.window import Lineup, Sizing, plan_window


def stream_batches(case: Case) -> Batches:
    """The loader's windows, made from lengths alone, since some sets have billions of tokens."""
    shape: dict[str, Any] = {"max_tokens": case.max_tokens, "num_replicas": case.ranks}
    settings = Settings(**shape, align=1, max_samples=None, layout="packed", cost=DEFAULT_COST)
    sizing, ends = Sizing(settings, None), np.cumsum(case.lengths)
    batches: Batches = []
    start = number = 0
    while start < len(ends):
        stop = np.searchsorted(ends, ends[start] + sizing.to_read) + 1
        notes = np.zeros(len(case.lengths[start:stop]), NOTE)
        notes["row"], notes["length"] = np.arange(len(notes)), case.lengths[start:stop]
        mixer: Any = SimpleNamespace(runs={ShardId(0, 0, 0, 0): Run(notes=notes)}, in_order=bool)
        epoch = plan_window(Lineup(mixer, None), sizing, number, bool(stop >= len(ends)))
        assert not epoch.plan.filler
        batches += np.split(epoch.plan.samples + start, epoch.plan.offsets[1:-1])
        start, number = start + len(epoch.job.rows.lengths), number + 1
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

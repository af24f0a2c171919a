"""Steps and modelled busy share of Lockstep's plans, beside Multipack V2's and TRL's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import common
import datasets
import numpy as np
import pyarrow as pa
from common import Batches, Case
from trl.data_utils import pack_dataset

HIDDEN_SIZE = 4096
TRL_MAX_TOKENS = 2**31  # TRL packs the tokens themselves, so it is spared larger datasets


def trl_batches(case: Case, shuffle: bool = True) -> Batches:
    """TRL's best-fit packs. A trainer shuffles them, unless they come from a stream.

    Each token here is its row's number.
    """
    if case.lengths.sum() >= TRL_MAX_TOKENS:
        return []
    packs: Batches = []
    for first in range(0, len(case.lengths), 1000):  # the span within which TRL packs
        lengths = case.lengths[first : first + 1000]
        rows = np.arange(first, first + len(lengths), dtype=np.int32).repeat(lengths)
        column = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()].astype(np.int32), rows)
        data = datasets.Dataset(pa.table({"input_ids": column}), fingerprint="lengths")
        packed = pack_dataset(data, case.max_tokens, "bfd").with_format("numpy")
        packs += [np.unique(pack["input_ids"]) for pack in packed]
    return (
        [packs[i] for i in np.random.default_rng(0).permutation(len(packs))] if shuffle else packs
    )


def score(case: Case, batches: Batches) -> str:
    if not batches:
        return "not run"
    starts = np.cumsum([0, *map(len, batches[:-1])])
    costs = common.cost(case.lengths[np.concatenate(batches)], HIDDEN_SIZE)
    steps = common.by_step(np.add.reduceat(costs, starts), case.ranks)
    return f"{len(steps):,} at {steps.mean() / steps.max(axis=1).mean():.1%}"


def main() -> None:
    args = common.parser(__doc__).parse_args()
    datasets.disable_progress_bars()
    planners: dict[str, Callable[[Case], Batches]] = {
        "Lockstep": common.lockstep_batches,
        "Lockstep, given order": lambda case: common.lockstep_batches(case, "--order", "given"),
        "TRL": trl_batches,
    }
    if args.reference:
        sampler = common.load_reference(args.reference)
        planners["Multipack V2"] = partial(common.reference_batches, sampler)

    def rows() -> Iterator[list[str]]:
        for case in common.read_cases(args.cases):
            case = replace(case, lengths=np.random.default_rng(0).permutation(case.lengths))
            scores = [score(case, plan(case)) for plan in planners.values()]
            yield [case.name, f"{case.max_tokens} x {case.ranks}", *scores]

    common.print_table(["Lengths", "Budget x ranks", *planners], rows())


if __name__ == "__main__":
    main()

"""Finds a prefix that most samples have, such as a system prompt, so that batches count it once.

An epoch is planned from lengths, long before its batches are read. Each batch shares whatever its
samples turn out to have in common, but the plan can rely only on what is known of every row.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lockstep._data.arrays import Ints
from lockstep._data.plans.prefixes import Prefixes, common_tokens
from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import Spans
from lockstep._data.rows.format import Format
from lockstep._data.rows.row import Row, has
from lockstep._data.settings import Settings


def find_common_prefix(some: list[Row], format: Format, settings: Settings) -> Ints | None:
    """Return the longest prefix of more than half of some samples, if counting it once pays."""
    cuts_rows = settings.context_parallel or settings.too_long == "split"
    if not settings.shares_by_batch or cuts_rows or len(some) < 2:
        return None
    tokens = [row["input_ids"] for row in some]
    tree, neighbours = Prefixes.of(tokens), len(some) // 2
    depths = sliding_window_view(tree.shared[1:], neighbours).min(axis=1)
    prefix = np.array(tokens[tree.order[depths.argmax()]][: depths.max()])
    problem = Problem(
        Spans(np.array([len(sample) for sample in tokens], np.int32)),
        None,
        replace(settings, too_long="drop" if settings.too_long == "drop" else "truncate"),
        common=tokens_of_prefix(prefix, some, format),
    )
    return prefix if len(prefix) and problem.ask("common").result else None


def tokens_of_prefix(prefix: Ints, samples: Iterable[Row], format: Format) -> Ints:
    """Count the leading tokens of each sample that are those of a prefix.

    A sample with other inputs counts none, since its inputs may differ where its tokens do not.
    """

    def count(sample: Row) -> int:
        inputs = (name for name in sample if name == "position_ids" or format.takes(name))
        has_inputs = any(has(sample, name) for name in inputs)
        return 0 if has_inputs else common_tokens(prefix, sample["input_ids"])

    return np.fromiter(map(count, samples), np.int32)

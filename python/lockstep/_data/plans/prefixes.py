"""Finds the tokens that samples have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._data.arrays import MAX_LENGTH, Ints, to_numpy
from lockstep._data.rows.format import Format
from lockstep._data.rows.images import marked_tokens
from lockstep._data.rows.row import Row, has, is_per_token
from lockstep._model.cost import Cost
from lockstep._model.images.table import ImageTable
from lockstep._planner import ask


@dataclass(frozen=True, eq=False)
class Prefixes:
    """The prefix trees of all groups, or in a single step the one tree of all samples.

    Once a group is sorted by its tokens, no earlier row has more in common with a row than the one
    right before it. So one number for each row describes the whole tree, and also the tree of any
    consecutive rows.

    Attributes:
        order: The rows, by group and then by their tokens.
        shared: For each row in that order, how many leading tokens equal those of the row before.
    """

    order: Ints
    shared: Ints

    @classmethod
    def of(cls, samples: Sequence[NDArray[Any]]) -> "Prefixes":
        """Return the one tree of some samples, which are given as their inputs by token."""
        order, shared = prefix_tree(samples)
        return cls(np.array(order, np.int32), np.array(shared, np.int32))

    @classmethod
    def find(
        cls, groups: Ints, read: Callable[[list[Any]], Sequence[Row]], format: Format
    ) -> "Prefixes":
        """Read each group's rows by their numbers, and compare their tokens."""
        _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
        order = np.argsort(firsts[numbers], kind="stable").astype(np.int32)
        shared = np.zeros_like(order)
        for start, stop in pairwise(np.cumsum([0, *np.bincount(numbers)[firsts.argsort()]])):
            rows = order[start:stop]
            inputs = inputs_by_token(read(rows.tolist()), format)
            ranking, shared[start:stop] = prefix_tree(inputs)
            order[start:stop] = rows[ranking]
        return cls(order, shared)

    def among(self, rows: Ints) -> "Prefixes":
        """Return the trees of only some rows, which are numbered by their index in that list."""
        numbers = np.full(len(self.order), -1, np.int32)
        numbers[rows] = np.arange(len(rows))
        (kept,) = np.nonzero(numbers[self.order] >= 0)
        shared = np.minimum.reduceat(self.shared[: kept[-1] + 1], np.r_[0, kept[:-1] + 1])
        return Prefixes(numbers[self.order[kept]], shared)


def prefix_tree(samples: Sequence[NDArray[Any]]) -> tuple[list[int], list[int]]:
    """Sort samples, given as their inputs by token, and count the tokens that neighbours share."""
    ranking = sorted(range(len(samples)), key=lambda i: samples[i].tobytes())
    return ranking, [0, *(common_tokens(samples[a], samples[b]) for a, b in pairwise(ranking))]


def inputs_by_token(rows: Sequence[Row], format: Format) -> list[NDArray[Any]]:
    """Return all the model's inputs for each token. Tokens can be shared only if all are equal."""
    names = {
        name
        for name in set().union(*rows)
        if name == "position_ids" or format.takes(name)
        for row in rows
        if has(row, name) and (name == "position_ids" or is_per_token(row, name, format))
    }
    tokens = marked_tokens(rows, format, ImageTable()) if format.images else None
    if not names:
        return tokens or [row["input_ids"] for row in rows]
    if tokens:
        rows = [{**row, "input_ids": own} for row, own in zip(rows, tokens, strict=True)]

    def column(row: Row, name: str) -> NDArray[np.float64]:
        count = np.arange(len(row["input_ids"]))
        lacking = count if name == "position_ids" else 0 * count
        return np.asarray(to_numpy(row[name]) if has(row, name) else lacking, np.float64)

    return [np.stack([column(r, name) for name in ["input_ids", *sorted(names)]], 1) for r in rows]


def common_tokens(first: NDArray[Any], second: NDArray[Any]) -> int:
    """Count the leading tokens at which two samples have the same inputs."""
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index * length // differs.size if differs.flat[index] else length


def worth_sharing(lengths: Ints, common: Ints, cost: Cost, max_tokens: int = MAX_LENGTH) -> Ints:
    """Return how many tokens each sample of one batch should take from the sample before it.

    Args:
        lengths: The lengths of the samples, in the order of their tokens.
        common: How many leading tokens each sample has in common with the sample before it.
    """
    if not common.any():
        return common
    options = {"MaxTokens": max_tokens, "Ranks": 1, "Cost": cost._options(), "HasPrefixes": True}
    data = [array.astype(np.int32).data for array in (lengths, common)]
    return np.frombuffer(ask("sharing", options, data, kept=True).output, np.int32)

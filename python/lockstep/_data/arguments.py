"""Checks the arguments of the loader and the planner."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lockstep._data.arrays import Ints, as_groups
from lockstep._data.rows.format import Layout
from lockstep._model.cost import Cost

DEFAULT_COST = Cost(token=6 * 4096, square=1)  # that of a transformer of width 4096


def as_integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer") from None
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most:,}"
        raise ValueError(f"{name} is {number}, but must be {bound}")
    return number


def as_limit(name: str, value: Any) -> int | None:
    return None if value is None else as_integer(name, value, 1)


def as_names(name: str, value: Sequence[str]) -> tuple[str, ...]:
    if isinstance(value, str):
        raise TypeError(f"{name} must be a list of names, such as [{value!r}]")
    return tuple(value)


def as_layout(value: Layout | None) -> Layout | None:
    if value not in (None, "packed", "padded"):
        raise ValueError(f"layout must be 'packed' or 'padded', not {value!r}")
    return value


def as_cost(cost: Cost | None, hidden_size: int | None, attention: str | None) -> Cost | None:
    """Return the cost that the arguments describe, or None if they leave it open."""
    if cost is not None:
        if not isinstance(cost, Cost):
            raise TypeError(f"cost is {cost!r}, but must be a lockstep.Cost")
        if hidden_size is not None or attention is not None:
            raise ValueError("pass either cost, or hidden_size and attention")
        return cost
    if attention not in (None, "quadratic", "linear"):
        raise ValueError(f"attention must be 'quadratic' or 'linear', not {attention!r}")
    if hidden_size is not None and not 1 <= as_integer("hidden_size", hidden_size) <= 2**20:
        raise ValueError(f"hidden_size must be from 1 to {2**20}, not {hidden_size}")
    if attention == "linear":
        return Cost()
    if hidden_size is None:
        return None if attention is None else DEFAULT_COST
    return Cost(token=6 * hidden_size, square=1)


def cost_option(cost: Cost) -> dict[str, int]:
    return {name.title(): value for name, value in vars(cost).items()}


def group_numbers(groups: ArrayLike | None, group_size: int | None, rows: int) -> Ints | None:
    """Give each row a group number, which still holds when only some rows are replanned."""
    if group_size is None:
        return None if groups is None else as_groups(groups, rows)
    if groups is not None:
        raise ValueError("pass only one of groups and group_size")
    if as_integer("group_size", group_size) < 1 or rows % group_size:
        raise ValueError(
            f"{rows:,} rows do not divide into groups of {group_size}\n"
            "hint: correct group_size, or name each row's group with groups"
        )
    return np.arange(rows, dtype=np.int32) // int(group_size)


def check_usage(kwargs: Mapping[str, Any]) -> None:
    """Refuse arguments of DataLoader that would undo the plan."""
    for name in kwargs.keys() & {"batch_size", "sampler", "batch_sampler"}:
        raise TypeError(
            f"PackedLoader forms its own batches, so it takes no {name}\n"
            "hint: size them with max_tokens and max_samples"
        )
    if not kwargs.get("in_order", True):
        raise ValueError("in_order=False would mix up the steps that were balanced across ranks")


def check_kind(is_stream: bool, for_datasets: Mapping[str, Any], **for_streams: Any) -> None:
    """Refuse arguments that are for the other kind of dataset."""
    hints = {
        "lengths": "leave it out; lengths are counted as rows are read",
        "groups": "have the stream yield each group's rows together, and pass group_size",
    }
    for name, value in (for_datasets if is_stream else for_streams).items():
        if value is not None:
            kind = "a map-style dataset" if is_stream else "an IterableDataset"
            raise ValueError(f"{name} is only for {kind}\nhint: {hints.get(name, 'leave it out')}")

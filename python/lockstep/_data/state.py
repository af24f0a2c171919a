"""Saves a position in a window, and finds it again under any settings and any planner."""

from collections.abc import Mapping
from dataclasses import astuple, fields, replace
from typing import Any

from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import WHOLE, Consumed
from lockstep._data.position import Position
from lockstep._data.settings import Settings
from lockstep._data.window import Window
from lockstep._model.cost import Cost

FORMAT, VERSION = "lockstep.state", 1

_FIELDS = {"rows": int, "lengths_checksum": str, "epoch": int, "finished": bool}
# The lists have one entry for each plan that has served part of the epoch.
_RECORD = {"step": int, "piece_sizes": list, "consumed": list}
_KINDS = {FORMAT: "a dataset", "lockstep.stream": "a stream"}


def save(position: Position) -> dict[str, Any]:
    """Return the state of a source that has one window an epoch."""
    assert position.window
    problem = position.window.problem
    return {
        "format": FORMAT,
        "version": VERSION,
        "rows": len(problem),
        "lengths_checksum": problem.spans.checksum,
        "epoch": position.epoch,
        "finished": position.is_finished,
        **record(position.window, position.step),
    }


def restore(window: Window, state: Mapping[str, Any]) -> Position:
    """Return the position that ``save`` stored, given the window of any epoch."""
    check_form(state)
    check_rows(window.problem, state)
    window = replace(window, number=state["epoch"])
    if state["finished"]:
        return Position(state["epoch"], window, window.steps)
    return Position(state["epoch"], *resume(window, state))


def record(window: Window, step: int) -> dict[str, Any]:
    """Return the keys of a state that say what has been consumed of a window."""
    history = [*window.history, window.consumed(step)]
    return {
        "step": step,
        "piece_sizes": [consumed.piece_size for consumed in history],
        "consumed": [consumed.bits for consumed in history],
    }


def resume(window: Window, record: Mapping[str, Any]) -> tuple[Window, int]:
    """Return the window and the step from which to serve what a record has not consumed.

    The saved step is only a guess at where today's plan has consumed the same samples. If the guess
    is right, the run continues identically. Otherwise what is left gets a plan of its own.
    """
    *earlier, last = map(Consumed, record["piece_sizes"], record["consumed"])
    window, step = replace(window, history=tuple(earlier)), record["step"]
    if step == 0 or (step <= window.steps and window.consumed(step) == last):
        return window, step
    return replace(window, history=(*earlier, last)), 0


def check_form(
    state: Mapping[str, Any],
    format: str = FORMAT,
    version: int = VERSION,
    kinds: Mapping[str, type] = _FIELDS,
) -> None:
    found = str(state.get("format")) if isinstance(state, Mapping) else ""
    if found not in _KINDS:
        raise ValueError(
            "this is not the state of a PackedSampler or PackedLoader\n"
            "hint: pass what its state_dict() returned"
        )
    if found != format:
        raise another_data_set(f"it was {_KINDS[found]}, and this is {_KINDS[format]}")
    if state.get("version") != version:
        raise ValueError(
            f"the state has version {state.get('version')}, but this release reads {version}\n"
            "hint: upgrade lockstep-torch"
        )
    for name, kind in {**kinds, **_RECORD}.items():
        if type(state.get(name)) is not kind or (kind is int and state[name] < 0):
            raise ValueError(f"the state is damaged: {name!r} is missing or invalid")
    sizes, bitmaps = state["piece_sizes"], state["consumed"]
    if not (
        0 < len(sizes) == len(bitmaps)
        and all(type(size) is int and 0 < size <= WHOLE for size in sizes)
        and all(type(bits) is bytes for bits in bitmaps)
        and (state["step"] > 0) == any(bitmaps[-1])
    ):
        raise ValueError("the state is damaged: its record of consumed samples is invalid")


def check_rows(problem: Problem, state: Mapping[str, Any]) -> None:
    rows = len(problem)
    if state["rows"] != rows:
        raise another_data_set(f"it had {state['rows']:,} rows, and this one has {rows:,}")
    if state["lengths_checksum"] != problem.spans.checksum:
        raise another_data_set("the rows differ in length or in order")


def record_of_cost(settings: Settings) -> dict[str, Any]:
    """Return the key that keeps a measured cost, since a new measurement would plan otherwise."""
    return {"cost": list(astuple(settings.cost))} if settings.measures_cost else {}


def with_saved_cost(settings: Settings, state: Mapping[str, Any]) -> Settings:
    if not (settings.measures_cost and isinstance(state, Mapping) and "cost" in state):
        return settings
    values, names = state["cost"], [field.name for field in fields(Cost)]
    if isinstance(values, list) and len(values) == names.index("image"):
        values = [*values, 0]  # The state was saved before the cost had that term.
    if not (isinstance(values, list) and list(map(type, values)) == [int] * len(names)):
        raise ValueError("the state is damaged: 'cost' is invalid")
    return replace(settings, cost=Cost(**dict(zip(names, values, strict=True))))


def another_data_set(difference: str) -> ValueError:
    return ValueError(
        f"the state is from another dataset: {difference}\n"
        "hint: tokenize, filter and shuffle as the saved run did, or start without its state"
    )

"""Saves a position in an epoch, and finds it again under any settings and any planner."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from lockstep._data.plans.plan import Job
from lockstep._data.plans.spans import WHOLE, Consumed
from lockstep._data.plans.window import Epoch
from lockstep._model.cost import Cost

FORMAT, VERSION = "lockstep.state", 1

_FIELDS = {"rows": int, "lengths_checksum": str, "epoch": int, "finished": bool}
# The lists have one entry for each plan that has served part of the epoch.
_RECORD = {"step": int, "piece_sizes": list, "consumed": list}
_KINDS = {FORMAT: "a dataset", "lockstep.stream": "a stream"}


@dataclass(frozen=True)
class Position:
    """The point after ``step`` steps of an epoch's plan."""

    epoch: Epoch
    step: int = 0

    @property
    def steps_left(self) -> int:
        return self.epoch.steps - self.step


def save(position: Position) -> dict[str, Any]:
    rows = position.epoch.job.rows
    return {
        "format": FORMAT,
        "version": VERSION,
        "rows": len(rows.lengths),
        "lengths_checksum": rows.checksum,
        "epoch": position.epoch.number,
        "finished": position.steps_left == 0,
        **record(position),
    }


def record(position: Position) -> dict[str, Any]:
    """Return the keys that say what has been consumed."""
    history = [*position.epoch.history, position.epoch.consumed(position.step)]
    return {
        "step": position.step,
        "piece_sizes": [consumed.piece_size for consumed in history],
        "consumed": [consumed.bits for consumed in history],
    }


def restore(job: Job, state: Mapping[str, Any]) -> Position:
    check_form(state)
    check_rows(job, state)
    if state["finished"]:
        epoch = Epoch(job, state["epoch"])
        return Position(epoch, epoch.steps)
    return resume(job, state["epoch"], state)


def resume(job: Job, number: int, record: Mapping[str, Any]) -> Position:
    """Return the position in an epoch at which a record was made.

    The saved step is only a guess at where today's plan has consumed the same. Where it is right
    the run continues identically; anywhere else, what is left gets a plan of its own.
    """
    *earlier, last = map(Consumed, record["piece_sizes"], record["consumed"])
    epoch, step = Epoch(job, number, tuple(earlier)), record["step"]
    if step == 0 or (step <= epoch.steps and epoch.consumed(step) == last):
        return Position(epoch, step)
    return Position(Epoch(job, number, (*earlier, last)))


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


def check_rows(job: Job, state: Mapping[str, Any]) -> None:
    rows = len(job.rows.lengths)
    if state["rows"] != rows:
        raise another_data_set(f"it had {state['rows']:,} rows, and this one has {rows:,}")
    if state["lengths_checksum"] != job.rows.checksum:
        raise another_data_set("the rows differ in length or in order")


def cost_of(state: Mapping[str, Any]) -> Cost:
    values, names = state["cost"], [field.name for field in fields(Cost)]
    if not (isinstance(values, list) and list(map(type, values)) == [int] * len(names)):
        raise ValueError("the state is damaged: 'cost' is invalid")
    return Cost(**dict(zip(names, values, strict=True)))


def another_data_set(difference: str) -> ValueError:
    return ValueError(
        f"the state is from another dataset: {difference}\n"
        "hint: tokenize, filter and shuffle as the saved run did, or start without its state"
    )

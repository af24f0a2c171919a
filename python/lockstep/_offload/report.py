"""Saves the trace of an offloaded model, and an HTML report of its plan."""

import os
import tempfile
from pathlib import Path

import torch

from lockstep._offload.placement.plan import trace_as_json
from lockstep._offload.tensor.offloaded import find_streamer
from lockstep._planner import ask

# The report states the bandwidth behind its modelled time. This is the default of the command.
_BYTES_PER_SECOND = 2 * 10**9


def save_offload_plan(
    model: torch.nn.Module,
    *,
    trace: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> None:
    """Save the trace that an offloaded model's current plan is for, a report of the plan, or both.

    A model has a plan from its second call on, unless all its weights fit in the budget. The
    experts of a mixture-of-experts model are not planned, so neither file shows them.

    Args:
        model: A model that ``offload`` or ``offload_pretrained`` returned.
        trace: Where to write, as JSON, the order in which the model reads its weights. The
            command ``lockstep offload`` takes this file.
        report: Where to write an HTML page that pictures the plan.

    Raises:
        TypeError: If neither ``trace`` nor ``report`` is given.
        ValueError: If the model has no plan.
    """
    if trace is None and report is None:
        raise TypeError("there is nowhere to save the plan\nhint: give trace, report or both")
    streamer = find_streamer(model)
    if streamer is None or (plan := streamer.plan) is None:
        raise ValueError(
            "the model has no plan\n"
            "hint: offload it with a budget below its size, and call it twice"
        )
    content = trace_as_json(plan.trace).encode()
    if report is not None:
        options = {
            "Budget": plan.budget,
            "Align": plan.align,
            "Bandwidth": _BYTES_PER_SECOND,
            "Report": type(model).__name__,
        }
        _write_atomically(report, ask("offload", options, [content]).output)
    if trace is not None:
        _write_atomically(trace, content)


def _write_atomically(name: str | os.PathLike[str], content: bytes) -> None:
    path = Path(name).expanduser()
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = Path(directory, path.name)
        draft.write_bytes(content)
        draft.replace(path)

"""Saves what the planner saw of a model, and what it made of it."""

import os
import tempfile
from pathlib import Path

import torch

from lockstep._offload.plan import describe
from lockstep._offload.tensor import OffloadedTensor
from lockstep._planner import ask

_BANDWIDTH = 2 * 10**9  # the planner's default, which the page states


def save_offload_plan(
    model: torch.nn.Module,
    *,
    trace: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> None:
    """Save the plan that an offloaded model follows now.

    Args:
        trace: Where to write the order of its reads, which ``lockstep offload`` takes.
        report: Where to write an HTML page that pictures the plan.
    """
    if trace is None and report is None:
        raise TypeError("there is nowhere to save the plan\nhint: give trace, report or both")
    weight = next((p for p in model.parameters() if isinstance(p, OffloadedTensor)), None)
    if weight is None or (plan := weight._streamer.plan) is None:
        raise ValueError(
            "the model has no plan\n"
            "hint: offload it with a budget below its size, and call it twice"
        )
    problem = describe(plan.trace).encode()
    if report is not None:
        options = {"Budget": plan.budget, "Align": plan.align, "Report": type(model).__name__}
        options["Bandwidth"] = _BANDWIDTH
        _save(report, ask("offload", options, [problem]).output)
    if trace is not None:
        _save(trace, problem)


def _save(name: str | os.PathLike[str], content: bytes) -> None:
    """Write a file whole or not at all."""
    path = Path(name).expanduser()
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = Path(directory, path.name)
        draft.write_bytes(content)
        draft.replace(path)

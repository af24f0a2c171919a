"""Has the planner plan some stretches, and maps the plan."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load

from lockstep._data.arguments import cost_option
from lockstep._data.arrays import MAX_LENGTH, Ints, checksum
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.plans.spans import Stretches
from lockstep._data.rows.format import Layout
from lockstep._model.cost import Cost
from lockstep._planner import Answer, ask, find_binary
from lockstep._planner.node import SharedDirectory


@dataclass(frozen=True, kw_only=True)
class Settings:
    """PackedLoader's arguments, as far as they shape the plan."""

    max_tokens: int
    num_replicas: int
    seed: int = 0
    gradient_accumulation_steps: int = 1
    shuffle: bool = True
    drop_last: bool = False
    too_long: str = "error"
    align: int
    max_samples: int | None
    max_length: int | None = None
    layout: Layout
    cost: Cost
    share_prefixes: bool = False
    divide_groups: bool = False
    context_parallel: bool = False

    @property
    def segmented(self) -> bool:
        """Whether a sample's tokens may lie apart."""
        return self.share_prefixes or self.context_parallel

    @property
    def capacity(self) -> int:
        """The most tokens in a sample or a group."""
        ranks = self.num_replicas if self.context_parallel else 1
        return min(ranks * (self.max_tokens - self.max_tokens % self.align), MAX_LENGTH)

    @property
    def limit(self) -> int:
        """The most tokens in a sample or piece."""
        return min(self.capacity, self.max_length or self.capacity)

    def options(self) -> dict[str, Any]:
        """Return the fields of the planner's options."""
        return {
            "MaxTokens": self.max_tokens,
            "Ranks": self.num_replicas,
            "Seed": self.seed,
            "Accum": self.gradient_accumulation_steps,
            "Order": "shuffled" if self.shuffle else "given",
            "DropLast": self.drop_last,
            "TooLong": self.too_long,
            "Align": self.align,
            "MaxSamples": self.max_samples,
            "MaxLength": self.max_length,
            "Layout": self.layout,
            "Cost": cost_option(self.cost),
            "ContextParallel": self.context_parallel,
            "DivideGroups": self.divide_groups,
        }


@dataclass(frozen=True, eq=False)
class Job:
    """What a plan is made from."""

    rows: Stretches
    groups: Ints | None
    settings: Settings
    prefixes: Prefixes | None = None

    @property
    def order(self) -> Ints | None:
        """The rows as the planner is given them, if that is not as they are."""
        return self.prefixes.order if self.prefixes and self.settings.share_prefixes else None

    @cached_property
    def arrays(self) -> list[Ints]:
        """The planner's input."""
        arrays = [array for array in (self.rows.lengths, self.groups) if array is not None]
        if self.prefixes is None or self.order is None:
            return arrays
        return [*(array[self.order] for array in arrays), self.prefixes.shared]

    def ask(self, call: str, options: Mapping[str, Any], **how: Any) -> Answer:
        def row(number: int) -> int:
            stretch = number if self.order is None else self.order[number]
            return int(self.rows.locate(np.array(stretch))[0])

        inputs = {"Grouped": self.groups is not None, "Sharing": self.order is not None}
        return ask(call, {**options, **inputs}, [a.data for a in self.arrays], row=row, **how)


class Plan:
    """The batches of all ranks.

    Batch ``b`` holds the planner's rows ``samples[offsets[b]:offsets[b + 1]]``. Batches run by
    step, then micro-batch, then rank. docs/formats.md says when there are ``starts`` and ``stops``.
    """

    def __init__(self, tensors: Mapping[str, Any], summary: Any, warnings: dict[str, str]) -> None:
        self.samples: Ints = tensors["samples"]
        self.offsets: Ints = tensors["offsets"]
        self.starts: Ints | None = tensors.get("starts")
        self.stops: Ints | None = tensors.get("stops")
        self.filler = frozenset(tensors["filler"].tolist())
        self.summary, self.warnings = summary, warnings
        self._directory: SharedDirectory | None = None

    @classmethod
    def of(cls, answer: Answer) -> "Plan":
        return cls(load(answer.output), answer.summary, answer.warnings)

    @classmethod
    def of_epoch(cls, job: Job, epoch: int) -> "Plan":
        """Map an epoch's plan from a file that the node's ranks share."""
        options = {**job.settings.options(), "Epoch": epoch}
        binary = find_binary().stat()
        inputs = job.rows.checksum, checksum(*job.arrays[1:]), options
        order = job.order is not None and checksum(job.order)
        key = repr((binary.st_dev, binary.st_ino, binary.st_mtime_ns, inputs, order))
        answer = cache(partial(job.ask, "pack", options))
        try:
            directory = SharedDirectory(
                hashlib.sha256(key.encode()).hexdigest()[:32], lambda to: _write(answer(), to)
            )
            plan = cls(*_read(directory.path))
        except OSError:  # so this process holds a copy of its own
            return cls.of(answer())
        plan._directory = directory
        return plan

    @cached_property
    def checksum(self) -> str:
        return checksum(*(a for a in (self.samples, self.offsets, self.stops) if a is not None))


def _write(answer: Answer, directory: Path) -> None:
    (directory / "plan").write_bytes(answer.output)
    (directory / "notes").write_text(json.dumps([answer.summary, answer.warnings]))


def _read(directory: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    # The numpy backend would copy the tensors; the torch backend maps them.
    with safe_open(directory / "plan", "pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name).numpy() for name in names}
    summary, warnings = json.loads((directory / "notes").read_text())
    return tensors, summary, warnings

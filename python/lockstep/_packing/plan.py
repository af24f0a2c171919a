"""Has the planner plan some segments, and maps the plan."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load

from lockstep._model.cost import Cost
from lockstep._packing.arguments import cost_option
from lockstep._packing.arrays import Ints, checksum
from lockstep._packing.format import Layout
from lockstep._packing.segments import Segments
from lockstep._planner import Answer, ask, find_binary
from lockstep._planner.node import SharedDirectory


@dataclass(frozen=True)
class Settings:
    """PackedSampler's arguments, as far as they shape the plan."""

    max_tokens: int
    num_replicas: int
    seed: int
    gradient_accumulation_steps: int
    shuffle: bool
    drop_last: bool
    too_long: str
    align: int
    max_samples: int | None
    max_length: int | None
    layout: Layout
    cost: Cost

    @property
    def limit(self) -> int:
        """The most tokens in a sample or piece."""
        budget = self.max_tokens - self.max_tokens % self.align
        return min(budget, self.max_length or budget)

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
        }


class Plan:
    """An epoch's batches for all ranks, mapped from a file that the node's ranks share.

    Batch ``b`` holds the segments ``samples[offsets[b]:offsets[b + 1]]``. Batches run by step,
    then micro-batch, then rank. ``starts`` is there only if something was split.
    """

    def __init__(
        self, segments: Segments, groups: Ints | None, settings: Settings, epoch: int
    ) -> None:
        options = {**settings.options(), "Epoch": epoch, "Grouped": groups is not None}
        binary = find_binary().stat()
        inputs = (segments.checksum, groups is not None and checksum(groups), options)
        key = repr((binary.st_dev, binary.st_ino, binary.st_mtime_ns, inputs))
        plan = cache(partial(_pack, segments, groups, options))
        try:
            self._directory = SharedDirectory(
                hashlib.sha256(key.encode()).hexdigest()[:32], lambda to: _write(plan(), to)
            )
            tensors, self.summary, self.warnings = _read(self._directory.path)
        except OSError:  # so this process holds a copy of its own
            tensors, self.summary, self.warnings = (
                load(plan().output),
                plan().summary,
                plan().warnings,
            )
        self.samples: Ints = tensors["samples"]
        self.offsets: Ints = tensors["offsets"]
        self.starts: Ints | None = tensors.get("starts")
        self.filler = frozenset(tensors["filler"].tolist())
        self.limit = settings.limit

    @cached_property
    def checksum(self) -> str:
        return checksum(self.samples, self.offsets)


def _pack(segments: Segments, groups: Ints | None, options: dict[str, Any]) -> Answer:
    data = [array.data for array in (segments.lengths, groups) if array is not None]
    return ask("pack", options, data, row=lambda n: int(segments.locate(np.array(n))[0]))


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

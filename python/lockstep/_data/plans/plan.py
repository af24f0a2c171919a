"""The planner's answer: which tokens of which samples are in each batch."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load

from lockstep._data.arrays import Ints, checksum
from lockstep._data.plans.problem import Problem
from lockstep._planner import Answer, find_binary
from lockstep._planner.node import SharedDirectory


class Entries(NamedTuple):
    """The entries of some batches. An entry is the tokens of one sample that one batch computes.

    Attributes:
        rows: The planner's number for each entry's row.
        origins: The token of the row at which the sample begins, which is 0 unless it was split.
        starts: The entry's first token, counted from the origin.
        stops: The token after the entry's last, counted from the origin.
    """

    rows: Ints
    origins: Ints
    starts: Ints
    stops: Ints


class Plan:
    """The batches of all ranks. Batches are numbered by step, then micro-batch, then rank.

    Attributes:
        offsets: The entries of batch ``b`` are those from ``offsets[b]`` up to ``offsets[b + 1]``.
        filler: The numbers of the batches that are filler.
        accumulation: How many batches each rank has in a step.
        fullest_batch: The most tokens that any batch computes.
        summary: What ``lockstep pack --json`` would report.
        warnings: What the plan leaves out or adds, under a word for what each warning is about.
    """

    def __init__(self, tensors: Mapping[str, Ints], result: Any, warnings: dict[str, str]) -> None:
        self._tensors = tensors
        self.offsets = tensors["offsets"]
        self.filler = frozenset(tensors["filler"].tolist())
        self.accumulation: int = result["accum"]
        self.fullest_batch: int = result["fullest_batch"]
        self.summary: dict[str, Any] = result["summary"]
        self.warnings = warnings
        self._directory: SharedDirectory | None = None

    @classmethod
    def of(cls, answer: Answer) -> "Plan":
        return cls(load(answer.output), answer.result, answer.warnings)

    @classmethod
    def of_one_batch(cls, problem: Problem) -> "Plan":
        """Put all samples into one batch, in order. The planner would have nothing to decide."""
        lengths, count = problem.arrays[0], len(problem)
        starts = np.zeros_like(lengths) if problem.order is None else problem.arrays[-1]
        tensors = {"rows": np.arange(count), "starts": starts, "sizes": lengths - starts}
        tensors |= {"offsets": np.array([0, count]), "filler": np.zeros(0, np.int32)}
        result = {"accum": 1, "fullest_batch": int(tensors["sizes"].sum()), "summary": {}}
        return cls(tensors, result, {})

    @classmethod
    def of_epoch(cls, problem: Problem, epoch: int) -> "Plan":
        """Map an epoch's plan from a file that the ranks of a node share."""
        binary = find_binary().stat()
        inputs = problem.spans.checksum, checksum(*problem.arrays[1:]), problem.settings.options()
        order = problem.order is not None and checksum(problem.order)
        key = repr((binary.st_dev, binary.st_ino, binary.st_mtime_ns, inputs, epoch, order))
        answer = cache(partial(problem.ask, "epoch", {"Epoch": epoch}))
        try:
            directory = SharedDirectory(
                hashlib.sha256(key.encode()).hexdigest()[:32], lambda to: _write(answer(), to)
            )
            plan = cls(*_read(directory.path))
        except OSError:  # The directory cannot be had, so this process holds a copy of its own.
            return cls.of(answer())
        plan._directory = directory
        return plan

    @property
    def costs(self) -> Ints:
        """The modelled cost of each batch. Only a plan that the planner has made has costs."""
        return self._tensors["costs"]

    @property
    def tokens(self) -> Ints:
        """The tokens that each batch computes, with any padding. See ``costs``."""
        return self._tensors["tokens"]

    @property
    def splits_rows(self) -> bool:
        return "origins" in self._tensors

    @cached_property
    def checksum(self) -> str:
        names = sorted(self._tensors.keys() & {"rows", "offsets", "starts"})
        return checksum(*(self._tensors[name] for name in names))

    def entries(self, start: int, stop: int, lengths: Ints) -> Entries:
        """Return the entries of the batches from ``start`` up to ``stop``.

        Args:
            lengths: The lengths that were planned. A plan of whole rows does not repeat them.
        """
        tensors, chosen = self._tensors, slice(self.offsets[start], self.offsets[stop])
        rows = tensors["rows"][chosen]
        zeros = np.zeros(len(rows), np.int32)
        origins = tensors["origins"][chosen] if "origins" in tensors else zeros
        starts = tensors["starts"][chosen] - origins if "starts" in tensors else zeros
        sizes = tensors["sizes"][chosen] if "sizes" in tensors else lengths[rows]
        return Entries(rows, origins, starts, starts + sizes)


def _write(answer: Answer, directory: Path) -> None:
    (directory / "tensors").write_bytes(answer.output)
    (directory / "result").write_text(json.dumps([answer.result, answer.warnings]))


def _read(directory: Path) -> tuple[dict[str, Ints], Any, dict[str, str]]:
    # The numpy backend would copy the tensors, whereas the torch backend maps them.
    with safe_open(directory / "tensors", "pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name).numpy() for name in names}
    result, warnings = json.loads((directory / "result").read_text())
    return tensors, result, warnings

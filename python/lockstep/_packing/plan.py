"""Has ``lockstep pack`` plan some segments, and maps the plan."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from lockstep._model.cost import Cost
from lockstep._packing.arguments import RENAMED, in_python_terms
from lockstep._packing.arrays import Ints, checksum
from lockstep._packing.format import Layout
from lockstep._packing.segments import Segments
from lockstep._planner.binary import RefusedError, check_format, find_binary, run
from lockstep._planner.node import SharedFolder

FORMAT, VERSION = "lockstep.pack", "1"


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

    def flags(self) -> list[str]:
        flag_of = {name: flag for flag, name in RENAMED.items()}
        values = {flag_of.get(name, name): value for name, value in vars(self).items()}
        values["order"] = "shuffled" if values.pop("shuffle") else "given"
        values["cost"] = ",".join(f"{name}={value}" for name, value in vars(self.cost).items())
        return [f"--{k.replace('_', '-')}={v}" for k, v in values.items() if v is not None]


class Plan:
    """An epoch's batches for all ranks, mapped from a file that the node's ranks share.

    Batch ``b`` holds the segments ``samples[offsets[b]:offsets[b + 1]]``. Batches run by step,
    then micro-batch, then rank. ``starts`` is there only if something was split.
    """

    def __init__(
        self, segments: Segments, groups: Ints | None, settings: Settings, epoch: int
    ) -> None:
        flags = [*settings.flags(), f"--epoch={epoch}"]
        binary = find_binary().stat()
        inputs = (segments.checksum, groups is not None and checksum(groups), flags)
        key = repr((binary.st_dev, binary.st_ino, binary.st_mtime_ns, inputs))
        self._folder = SharedFolder(
            hashlib.sha256(key.encode()).hexdigest()[:32], partial(_pack, segments, groups, flags)
        )

        # The numpy backend would copy the tensors; the torch backend maps them.
        with safe_open(self._folder.path / "plan", "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name).numpy() for name in names}
        check_format(metadata, FORMAT, VERSION)
        self.samples: Ints = tensors["samples"]
        self.offsets: Ints = tensors["offsets"]
        self.starts: Ints | None = tensors.get("starts")
        self.filler = frozenset(tensors["filler"].tolist())
        self.limit = settings.limit
        self.summary: dict[str, Any] = json.loads(metadata["summary"])
        self.warnings: list[str] = json.loads((self._folder.path / "warnings").read_text())

    @cached_property
    def checksum(self) -> str:
        return checksum(self.samples, self.offsets)


def _pack(segments: Segments, groups: Ints | None, flags: list[str], folder: Path) -> None:
    args = ["pack", "lengths.npy", *flags, "-o", "plan"]
    np.save(folder / "lengths.npy", segments.lengths)
    if groups is not None:
        np.save(folder / "groups.npy", groups)
        args.append("--groups=groups.npy")
    try:
        warnings = [in_python_terms(warning, segments.rows) for warning in run(args, cwd=folder)]
    except RefusedError as error:
        raise ValueError(in_python_terms(str(error), segments.rows)) from None
    (folder / "warnings").write_text(json.dumps(warnings))
    for array in folder.glob("*.npy"):
        array.unlink()

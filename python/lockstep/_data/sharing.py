"""The arguments that let a sample's tokens lie apart, or a group's samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from lockstep._data.plans.plan import Job
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.rows.format import Format
from lockstep._data.rows.read import Row
from lockstep._model.segments import segments_in

WHOLE_SAMPLES: dict[str, Any] = {"share_prefixes": False, "context_parallel": False}


@dataclass(frozen=True)
class Sharing:
    share_prefixes: bool
    divide_groups: bool
    context_parallel: bool
    has_model: bool
    read: Callable[[list[int]], Sequence[Row]]
    format: Format

    def apply(self, job: Job) -> Job:
        settings = replace(
            job.settings,
            share_prefixes=bool(self.share_prefixes),
            divide_groups=bool(self.divide_groups) and job.groups is not None,
            context_parallel=bool(self.context_parallel) and job.settings.num_replicas > 1,
        )
        name = "share_prefixes" if self.share_prefixes else "context_parallel"
        if self.share_prefixes or self.context_parallel:
            if not self.has_model:
                raise ValueError(f"{name} needs hooks on the model\nhint: pass model=model")
            if settings.align > 1 or settings.layout == "padded":
                other = "align" if settings.align > 1 else "layout='padded'"
                raise ValueError(f"{name} cannot go with {other}\nhint: leave one of them out")
        if not self.share_prefixes:
            return replace(job, settings=settings)
        prefixes = Prefixes.find(job.groups, self.read, self.format)
        return replace(job, settings=settings, prefixes=prefixes)


def connect(batch: Any, group: "dist.ProcessGroup | None") -> None:
    if segments := segments_in(batch):
        segments.connect(group)

"""The batch sampler."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler, Sampler

from lockstep._data import state
from lockstep._data.arguments import (
    DEFAULT_COST,
    as_cost,
    as_integer,
    as_layout,
    as_limit,
    group_numbers,
)
from lockstep._data.arrays import as_lengths, checksum
from lockstep._data.plans.plan import Job, Settings
from lockstep._data.plans.spans import Stretches
from lockstep._data.plans.window import PackedBatch
from lockstep._data.prefetch import Prefetcher
from lockstep._data.progress import Progress, steps_from
from lockstep._data.rows.format import Layout
from lockstep._data.sharing import Sharing
from lockstep._data.state import Position
from lockstep._distributed import agreement, find_ranks
from lockstep._model.cost import Cost


class PackedSampler(Sampler[PackedBatch]):
    """A batch sampler that packs samples into a token budget and balances them across ranks.

    Every sample is served once an epoch. Every rank gets the same number of batches, in every
    epoch. Filler and cut rows need care: see ``PackedBatch``, or let ``PackedDataset`` or
    ``PackedLoader`` serve them.

    Unless ``num_replicas`` or ``rank`` is given, all ranks must construct the sampler together,
    and all get an error if their data or arguments differ. No method communicates.

    Args:
        lengths: The token count of every row, as a list or any integer array. Rows of length
            zero are left out, with a warning.
        max_tokens: The most tokens in one batch.
        num_replicas: The number of data-parallel ranks. By default the world size, or 1
            without torch.distributed.
        rank: This rank among them.
        seed: Chooses the shuffle, together with the epoch. The same on all ranks.
        gradient_accumulation_steps: Batches per rank in one optimizer step.
        shuffle: If false, each step is a consecutive run of rows.
        drop_last: Leave out the samples beyond the last whole step, with a warning.
        max_length: The most tokens in one sample, if that is less than ``max_tokens``.
        too_long: What to do with a row over either limit. "truncate" and "drop" lose tokens,
            and warn how many; "split" serves the row in pieces.
        layout: With "padded", a batch is budgeted as its samples times the longest of them.
        align: Budget each sample as its length rounded up to a multiple of this.
        max_samples: The most samples in one batch.
        groups: An integer or string for every row. Rows with equal keys share a batch.
        group_size: Instead of ``groups``: each run of this many rows shares a batch.
        cost: What a sample costs, such as ``Cost.from_config(model.config)``.
        hidden_size: Instead of ``cost``: ``n`` tokens cost ``6*hidden_size*n + n*n``, which
            with 4096 is the default.
        attention: Instead of ``cost``: "linear" balances tokens alone.
        process_group: The data-parallel ranks, if not the whole world.
        device_mesh: The same as a one-dimensional mesh, such as ``mesh["dp"]``.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        *,
        gradient_accumulation_steps: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        max_length: int | None = None,
        too_long: Literal["error", "truncate", "drop", "split"] = "error",
        layout: Layout = "packed",
        align: int = 1,
        max_samples: int | None = None,
        groups: ArrayLike | None = None,
        group_size: int | None = None,
        cost: Cost | None = None,
        hidden_size: int | None = None,
        attention: Literal["quadratic", "linear"] | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        self.num_replicas, self.rank, self._group = find_ranks(
            num_replicas, rank, process_group, device_mesh
        )
        with agreement(self._group) as facts:
            settings = Settings(
                max_tokens=as_integer("max_tokens", max_tokens, 1),
                num_replicas=as_integer("num_replicas", self.num_replicas),
                seed=as_integer("seed", seed, most=2**64 - 1),
                gradient_accumulation_steps=as_integer(
                    "gradient_accumulation_steps", gradient_accumulation_steps, 1
                ),
                shuffle=bool(shuffle),
                drop_last=bool(drop_last),
                too_long=str(too_long),
                align=as_integer("align", align, 1),
                max_samples=as_limit("max_samples", max_samples),
                max_length=as_limit("max_length", max_length),
                layout=as_layout(layout) or "packed",
                cost=as_cost(cost, hidden_size, attention) or DEFAULT_COST,
            )
            rows = Stretches(as_lengths(lengths))
            keys = group_numbers(groups, group_size, len(rows.lengths))
            self._plan(self._first_job(Job(rows, keys, settings)))
            facts.update(self._facts())
        self._prefetcher: Prefetcher | None = None
        self._announce()

    def _first_job(self, job: Job) -> Job:
        return job

    def _plan(self, job: Job) -> None:
        self._progress = Progress(job)
        self._summary = self._progress.start.epoch.plan.summary

    @property
    def epoch(self) -> int:
        """The epoch that was last set, loaded or begun."""
        return self._progress.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to shuffle for. Choosing a loaded state's epoch keeps its place.

        Without this, each pass that is finished is followed by the next epoch.
        """
        self._progress.set_epoch(as_integer("epoch", epoch))
        self._prefetcher = None

    def __len__(self) -> int:
        """Return the batches in an epoch, or right after ``load_state_dict``, in its rest."""
        return self._progress.length * self._progress.job.settings.gradient_accumulation_steps

    def __iter__(self) -> Iterator[PackedBatch]:
        self._progress.open()
        return self._batches()

    def _batches(self) -> Iterator[PackedBatch]:
        self._prefetcher, start = Prefetcher.calling(), self._progress.begin()
        for step, after in steps_from(start):
            *leading, last = start.epoch.batches(step, self.rank)
            yield from leading
            self._progress.reach(after)
            yield last

    def efficiency(self) -> float:
        """Return the share of an epoch's token budget, over all ranks, that holds tokens."""
        return float(self._summary["fill"])

    def summary(self) -> dict[str, Any]:
        """Return what ``lockstep pack --json`` reports for epoch 0."""
        return dict(self._summary)

    def state_dict(self) -> dict[str, Any]:
        """Return what all ranks have consumed of this epoch, in whole steps.

        The state is the same on every rank. Batches that a DataLoader's workers have only
        prefetched do not count.
        """
        if self._prefetcher is None:
            return state.save(self._progress.reached)
        start, size = self._progress.start, self._progress.job.settings.gradient_accumulation_steps
        return state.save(Position(start.epoch, start.step + self._prefetcher.yielded // size))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue a saved epoch, replanning its rest if the ranks or arguments have changed."""
        self._progress.load(state_dict)
        self._prefetcher = None
        if self._progress.start.epoch.history:
            self._warn({})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_group": None, "_prefetcher": None}

    def _facts(self) -> dict[str, Any]:
        """Return what ranks must agree on before a pass."""
        job, start = self._progress.job, self._progress.start
        return {
            "the number of rows": len(job.rows.lengths),
            "the checksum of lengths": job.rows.checksum,
            "the checksum of groups": None if job.groups is None else checksum(job.groups),
            **vars(job.settings),
            "the epoch": self.epoch,
            "the steps left in the epoch": start.steps_left,
            "the checksum of the plan": start.epoch.plan.checksum,
        }

    def _announce(self) -> None:
        hint = "\nhint: without PackedLoader or PackedDataset, check batch.filler"
        self._warn({"filler": hint}, stacklevel=4)

    def _warn(self, additions: Mapping[str, str], stacklevel: int = 3) -> None:
        """Pass on the planner's warnings, adding to those that are about certain things."""
        for about, message in self._progress.start.epoch.plan.warnings.items():
            if self.rank == 0:
                warnings.warn(message + additions.get(about, ""), stacklevel=stacklevel)


class LoaderSampler(PackedSampler, DistributedSampler[PackedBatch]):  # type: ignore[override]
    """A PackedLoader's sampler. It only reads the position, since it runs ahead with the workers.

    Lightning replaces any sampler that is not a DistributedSampler.
    """

    def __init__(self, *args: Any, sharing: Sharing, **kwargs: Any) -> None:
        self._sharing: Sharing | None = sharing
        super().__init__(*args, **kwargs)

    def _first_job(self, job: Job) -> Job:
        sharing, self._sharing = self._sharing, None  # it holds the dataset
        return sharing.apply(job) if sharing else job

    @property
    def progress(self) -> Progress:
        return self._progress

    @property
    def group(self) -> "dist.ProcessGroup | None":
        """The ranks that made their samplers together."""
        return self._group

    def replan(self, **changes: Any) -> None:
        """Change some settings, and go back to the start of the epoch."""
        job, epoch = self._progress.job, self.epoch
        if (settings := replace(job.settings, **changes)) != job.settings:
            self._plan(replace(job, settings=settings))
            self.set_epoch(epoch)

    def __iter__(self) -> Iterator[PackedBatch]:
        start = self._progress.start
        return (b for step, _ in steps_from(start) for b in start.epoch.batches(step, self.rank))

    def _announce(self) -> None:
        """Leave that to the loader, which may yet change the plan."""

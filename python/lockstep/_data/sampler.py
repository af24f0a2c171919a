"""The batch sampler."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler, Sampler

from lockstep._data.lost_labels import lost_labels
from lockstep._data.plans.batch import PackedBatch
from lockstep._data.progress import Progress, Steps
from lockstep._data.ranks import Ranks
from lockstep._data.settings import Attention, Layout, Settings, TooLong, as_integer
from lockstep._data.sources.whole import WholeSource, window_of_lengths
from lockstep._distributed import agreement
from lockstep._model.cost import Cost
from lockstep._upstream.torch.dataloader import (
    WorkerIterator,
    calling_prefetcher,
    watch_prefetchers,
)


class PackedSampler(Sampler[PackedBatch]):
    """A batch sampler that packs samples into a token budget and balances them across ranks.

    Every sample is served once an epoch. Every rank gets the same number of batches, in every
    epoch. Filler and pieces of rows need care: see ``PackedBatch``, or let ``PackedDataset`` or
    ``PackedLoader`` serve them.

    Unless ``num_replicas`` or ``rank`` is given, all ranks must construct the sampler together,
    and all get an error if their data or arguments differ. No method communicates.

    Args:
        lengths: The token count of every row, as a list or any integer array. Rows of length
            zero are left out, with a warning.
        max_tokens: The most tokens in one batch.
        num_replicas: The number of data-parallel ranks. By default the world size, or 1
            without torch.distributed.
        rank: This process's rank among the data-parallel ranks.
        seed: Chooses the shuffle, together with the epoch. It must be the same on all ranks.
        gradient_accumulation_steps: Batches per rank in one optimizer step.
        shuffle: If false, each step takes the next rows in order.
        drop_last: Leave out the samples beyond the last whole step, with a warning.
        max_length: The most tokens in one sample, if that is less than ``max_tokens``.
        too_long: What to do with a row over either limit. "truncate" and "drop" lose tokens,
            and warn how many; "split" serves the row in pieces.
        layout: With "padded", a batch is budgeted as its samples times the longest of them.
        align: Budget each sample as its length rounded up to a multiple of this.
        max_samples: The most samples in one batch.
        groups: An integer or string for every row. Rows with equal keys share a batch.
        group_size: Instead of ``groups``: this many consecutive rows share a batch.
        cost: What a sample costs, such as ``Cost.from_config(model.config)``.
        hidden_size: Instead of ``cost``: ``n`` tokens cost ``6*hidden_size*n + n*n``. The
            default cost is that of a ``hidden_size`` of 4096.
        attention: Instead of ``cost``: "linear" balances tokens alone.
        process_group: The data-parallel ranks, if not the whole world.
        device_mesh: The same ranks as a one-dimensional mesh, such as ``mesh["dp"]``.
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
        too_long: TooLong = "error",
        layout: Layout = "packed",
        align: int = 1,
        max_samples: int | None = None,
        groups: ArrayLike | None = None,
        group_size: int | None = None,
        cost: Cost | None = None,
        hidden_size: int | None = None,
        attention: Attention | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        ranks = Ranks.find(num_replicas, rank, process_group, device_mesh)
        with agreement(ranks.group) as facts:
            settings = Settings.of(
                max_tokens=max_tokens,
                num_replicas=ranks.size,
                seed=seed,
                gradient_accumulation_steps=gradient_accumulation_steps,
                shuffle=shuffle,
                drop_last=drop_last,
                max_length=max_length,
                too_long=too_long,
                layout=layout,
                align=align,
                max_samples=max_samples,
                groups=groups,
                group_size=group_size,
                cost=cost,
                hidden_size=hidden_size,
                attention=attention,
            )
            source = WholeSource(window_of_lengths(lengths, groups, settings))
            self._follow(Progress(source, settings), ranks)
            facts.update(settings.facts() | source.facts(self._progress.start))
        watch_prefetchers()
        hint = "\nhint: without PackedLoader or PackedDataset, check batch.filler"
        self._warn({"filler": hint})

    def _follow(self, progress: Progress, ranks: Ranks) -> None:
        self._progress, self.num_replicas, self.rank = progress, ranks.size, ranks.rank
        self._prefetcher: WorkerIterator | None = None
        window = progress.start.window
        self._summary = dict(window.plan.summary) if window else None

    @property
    def epoch(self) -> int:
        """The epoch that was last set, loaded or begun."""
        return self._progress.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to shuffle for. Choosing a loaded state's epoch keeps its position.

        Without this call, each pass that is finished is followed by the next epoch.
        """
        self._progress.set_epoch(as_integer("epoch", epoch))
        self._prefetcher = None

    def __len__(self) -> int:
        """Return the batches in an epoch, or right after ``load_state_dict``, in its rest."""
        if (steps := self._progress.length) is None:
            raise TypeError("a stream has no length\nhint: train for a number of steps")
        return steps * self._progress.settings.gradient_accumulation_steps

    def __iter__(self) -> Iterator[PackedBatch]:
        watch_prefetchers()  # This process may have unpickled the sampler instead of making it.
        return self._progress.by_batch(self._steps())

    def _steps(self) -> Steps[PackedBatch]:
        self._prefetcher, start = calling_prefetcher(), self._progress.start
        assert start.window
        for step in range(start.step, start.window.steps):
            yield start.window.batches(step, self.rank), start.at(step + 1)

    def efficiency(self) -> float:
        """Return the share of an epoch's token budget, over all ranks, that holds tokens."""
        return float(self.summary()["fill"])

    def summary(self) -> dict[str, Any]:
        """Return what ``lockstep pack --json`` reports for epoch 0."""
        if self._summary is None:
            raise TypeError("a stream has no summary\nhint: use the loader's estimate_steps")
        return dict(self._summary)

    def state_dict(self) -> dict[str, Any]:
        """Return what all ranks have consumed of this epoch, in whole steps.

        The state is the same on every rank. Batches that a DataLoader's workers have only
        prefetched do not count.
        """
        progress = self._progress
        if self._prefetcher is None:
            return progress.save()
        steps = self._prefetcher.batches_yielded // progress.settings.gradient_accumulation_steps
        return progress.source.save(progress.start.at(progress.start.step + steps))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue a saved epoch, replanning its rest if the ranks or arguments have changed."""
        self._progress.load(state_dict)
        self._prefetcher = None
        if (window := self._progress.start.window) and window.history:
            self._warn({})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prefetcher": None}

    def _warn(self, additions: Mapping[str, str], stacklevel: int = 3) -> None:
        """Pass on the planner's warnings, with more text for those about certain things."""
        window = self._progress.start.window
        for about, message in window.plan.warnings.items() if window and self.rank == 0 else ():
            warnings.warn(message + additions.get(about, ""), stacklevel=stacklevel)


class LoaderSampler(PackedSampler, DistributedSampler[PackedBatch]):  # type: ignore[override]
    """A PackedLoader's sampler. It runs ahead with the workers, so it only reads the position.

    It is a DistributedSampler because Lightning replaces any other sampler.
    """

    def __init__(self, progress: Progress, ranks: Ranks) -> None:
        self._follow(progress, ranks)
        if progress.start.window and self._summary:
            lost = self._summary["too_long_labels_lost"] = lost_labels(progress.start.window)
            self._warn({"too long": f"; {lost:,} labels are lost"}, stacklevel=4)

    def __iter__(self) -> Iterator[PackedBatch]:
        start = self._progress.start
        if start.window is None:
            raise TypeError("a stream's batches have no row numbers\nhint: iterate over the loader")
        return start.window.batches_from(start.step, self.rank)

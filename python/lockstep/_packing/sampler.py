"""The batch sampler."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Sampler

from lockstep._packing import state as _state
from lockstep._packing.arguments import as_integer, group_numbers
from lockstep._packing.arrays import as_lengths, checksum
from lockstep._packing.epoch import Epoch, Job, PackedBatch
from lockstep._packing.plan import Settings
from lockstep._packing.segments import Segments
from lockstep._packing.state import Position
from lockstep._ranks import agreement, find_ranks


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
        too_long: What to do with a row over ``max_tokens``. "truncate" and "drop" lose tokens,
            and warn how many; "split" serves the row in pieces.
        align: Budget each sample as its length rounded up to a multiple of this.
        max_samples: The most samples in one batch.
        groups: An integer or string for every row. Rows with equal keys share a batch.
        group_size: Instead of ``groups``: each run of this many rows shares a batch.
        hidden_size: The model's width. A sample of ``n`` tokens costs ``6*hidden_size*n + n*n``.
        attention: "linear" balances tokens alone.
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
        too_long: Literal["error", "truncate", "drop", "split"] = "error",
        align: int = 1,
        max_samples: int | None = None,
        groups: ArrayLike | None = None,
        group_size: int | None = None,
        hidden_size: int = 4096,
        attention: Literal["quadratic", "linear"] = "quadratic",
        process_group: "dist.ProcessGroup | None" = None,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        self.num_replicas, self.rank, self._group = find_ranks(
            num_replicas, rank, process_group, device_mesh
        )
        with agreement(self._group) as facts:
            settings = Settings(
                max_tokens=as_integer("max_tokens", max_tokens),
                num_replicas=as_integer("num_replicas", self.num_replicas),
                seed=as_integer("seed", seed),
                gradient_accumulation_steps=as_integer(
                    "gradient_accumulation_steps", gradient_accumulation_steps
                ),
                shuffle=bool(shuffle),
                drop_last=bool(drop_last),
                too_long=too_long,
                align=as_integer("align", align),
                max_samples=None if max_samples is None else as_integer("max_samples", max_samples),
                hidden_size=as_integer("hidden_size", hidden_size),
                attention=attention,
            )
            rows = Segments(as_lengths(lengths))
            self._job = Job(rows, group_numbers(groups, group_size, len(rows.lengths)), settings)
            first = Epoch(self._job, 0)
            self._move_to(Position(first))
            self._summary = first.plan.summary
            facts.update(self._facts())
        self._warn(first)

    def _move_to(self, position: Position) -> None:
        self._origin = position  # where a pass over the epoch starts
        self._position = replace(position)  # how far the latest pass has come

    @property
    def epoch(self) -> int:
        """The epoch that was last set or loaded."""
        return self._origin.epoch.number

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to shuffle for. Choosing a loaded state's epoch keeps its place."""
        epoch = as_integer("epoch", epoch)
        self._move_to(self._origin if epoch == self.epoch else Position(Epoch(self._job, epoch)))

    def __len__(self) -> int:
        """Return the batches in a pass: an epoch's, or after ``load_state_dict``, its rest."""
        origin = self._origin
        whole = origin.step == 0 and not origin.epoch.history
        steps: int = self._summary["steps"] if whole else origin.steps_left
        return steps * self._job.settings.gradient_accumulation_steps

    def __iter__(self) -> Iterator[PackedBatch]:
        self._move_to(self._origin)
        return self._batches(self._origin, self._position)

    def _batches(self, origin: Position, position: Position) -> Iterator[PackedBatch]:
        epoch = origin.epoch
        for step in range(origin.step, epoch.steps):
            *leading, last = epoch.batches(step, self.rank)
            yield from leading
            position.step = step + 1
            yield last
        if self._origin is origin:  # a resumed epoch is done with; any further pass is whole
            self._origin = Position(Epoch(self._job, epoch.number) if epoch.history else epoch)

    def efficiency(self) -> float:
        """Return the share of an epoch's token budget, over all ranks, that holds tokens."""
        return float(self._summary["fill"])

    def summary(self) -> dict[str, Any]:
        """Return what ``lockstep pack --json`` reports for epoch 0."""
        return dict(self._summary)

    def state_dict(self) -> dict[str, Any]:
        """Return what all ranks have consumed of this epoch, in whole steps.

        The state is the same on every rank. It counts the batches that left the sampler, so
        with workers take it from a ``StatefulDataLoader`` or a ``PackedLoader``: a plain
        ``DataLoader`` prefetches, and the batches that it holds would be lost.
        """
        return _state.save(self._position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue a saved epoch, replanning its rest if the ranks or arguments have changed."""
        position = _state.restore(self._job, state_dict)
        # StatefulDataLoader loads late, after the training loop has set the next epoch. The end
        # of one epoch and the start of the next are the same place, so stay.
        if state_dict["finished"] and self.epoch == state_dict["epoch"] + 1:
            position = Position(Epoch(self._job, self.epoch))
        if position.epoch.history:
            self._warn(position.epoch)
        self._move_to(position)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_group": None}

    def _facts(self) -> dict[str, Any]:
        """Return what ranks must agree on before a pass."""
        job, origin = self._job, self._origin
        return {
            "the number of rows": len(job.rows.lengths),
            "the checksum of lengths": job.rows.checksum,
            "the checksum of groups": None if job.groups is None else checksum(job.groups),
            **vars(job.settings),
            "the epoch": self.epoch,
            "the steps left in the epoch": origin.steps_left,
            "the checksum of the plan": origin.epoch.plan.checksum,
        }

    def _warn(self, epoch: Epoch) -> None:
        for message in epoch.plan.warnings if self.rank == 0 else []:
            if "filler" in message:
                message += "\nhint: without PackedLoader or PackedDataset, check batch.filler"
            warnings.warn(message, stacklevel=3)

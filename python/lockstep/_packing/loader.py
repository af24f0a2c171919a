"""The data loader."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, IterableDataset

from lockstep import _ranks
from lockstep._packing import state as _state
from lockstep._packing.collator import PackedCollator
from lockstep._packing.columns import read_column, read_lengths, token_checksum
from lockstep._packing.dataset import PackedDataset
from lockstep._packing.rows import IGNORE_INDEX
from lockstep._packing.sampler import PackedSampler
from lockstep._packing.state import Position


class PackedLoader(DataLoader[Any]):
    """A DataLoader of packed, balanced batches that go to ``model(**batch)``.

    Each batch has ``PackedCollator``'s keys and ``num_items_in_batch``: the labels in its whole
    step, over all ranks. A transformers model divides its summed loss by that, and DDP then
    averages over ranks, so ``loss * loader.num_replicas`` gives the gradient of the mean loss
    of the step.

    All ranks must iterate together. Before each pass they check that they agree on data,
    arguments, epoch and position.

    Args:
        dataset: A map-style data set whose rows ``PackedDataset`` can read.
        max_tokens: The most tokens in one batch.
        lengths: The token count of every row, or the column that holds it. By default they come
            from a Hugging Face ``Dataset``'s Arrow table, or else from reading every row.
        groups: The group of every row, or the column that holds it.
        collate_fn: Replaces ``PackedCollator``. If it returns a mapping with ``labels``, the
            loader adds ``num_items_in_batch``.
        device: Where to move each batch's tensors.
        **kwargs: Any other argument of ``PackedSampler`` or ``DataLoader``.
    """

    batch_sampler: PackedSampler
    dataset: PackedDataset

    # These make Accelerator.prepare return the loader as it is instead of sharding it again,
    # and Accelerator.save_state and load_state include its state.
    _is_accelerate_prepared = True
    use_stateful_dataloader = True

    def __init__(
        self,
        dataset: Any,
        max_tokens: int,
        *,
        lengths: ArrayLike | str | None = None,
        groups: ArrayLike | str | None = None,
        collate_fn: Callable[[list[dict[str, Any]]], Any] | None = None,
        device: torch.device | str | int | None = None,
        **kwargs: Any,
    ) -> None:
        _check_usage(dataset, kwargs)
        if lengths is None:
            lengths = read_lengths(dataset)
        elif isinstance(lengths, str):
            lengths = read_column(dataset, lengths)
        if isinstance(groups, str):
            groups = read_column(dataset, groups)

        names = inspect.signature(PackedSampler).parameters.keys() & kwargs.keys()
        planning = {name: kwargs.pop(name) for name in names}
        sampler = PackedSampler(lengths, max_tokens, groups=groups, **planning)
        if (count := len(sampler._job.rows.lengths)) != len(dataset):
            raise ValueError(f"lengths has {count:,} values for {len(dataset):,} rows")
        super().__init__(
            PackedDataset(dataset),
            batch_sampler=sampler,
            collate_fn=collate_fn or PackedCollator(),
            **kwargs,
        )
        self.device = device
        self._token_checksum = token_checksum(dataset)

    @property
    def num_replicas(self) -> int:
        """The number of data-parallel ranks."""
        return self.batch_sampler.num_replicas

    @property
    def epoch(self) -> int:
        """The epoch that was last set or loaded."""
        return self.batch_sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to shuffle for. Choosing a loaded state's epoch keeps its place."""
        self.batch_sampler.set_epoch(epoch)

    def steps(self) -> Iterator[list[Any]]:
        """Yield this rank's batches for one optimizer step at a time."""
        for position, step in self._load():
            position.step += 1
            yield step

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for position, (*leading, last) in self._load():
            yield from leading
            position.step += 1
            yield last

    def state_dict(self) -> dict[str, Any]:
        """Return what all ranks have consumed of this epoch. It is the same on every rank.

        Prefetched batches do not count, nor do those of a step that was only partly yielded.
        """
        return self._state_at(self.batch_sampler._position)

    def _state_at(self, position: Position) -> dict[str, Any]:
        return {**_state.save(position), "token_checksum": self._token_checksum}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue a saved epoch, replanning its rest if the ranks or arguments have changed."""
        _state.check(self.batch_sampler._job, state_dict)
        saved = state_dict.get("token_checksum")
        if saved and self._token_checksum and saved != self._token_checksum:
            raise _state.another_data_set("the rows have the same lengths, but other tokens")
        self.batch_sampler.load_state_dict(state_dict)

    def _load(self) -> Iterator[tuple[Position, list[Any]]]:
        """Yield each step, and the position to advance once the caller has been given it."""
        sampler = self.batch_sampler
        self._agree()
        position = replace(sampler._origin)
        batches = super().__iter__()
        sampler._position = position  # the sampler's own count runs ahead, with the workers
        size = sampler._job.settings.gradient_accumulation_steps
        while step := list(itertools.islice(batches, size)):
            self._add_label_count(step, position)
            yield position, step if self.device is None else [self._to_device(b) for b in step]

    @property
    def _group(self) -> "dist.ProcessGroup | None":
        """The other ranks, if there are any and they can be reached."""
        group = self.batch_sampler._group or _ranks.world()
        return group if group and dist.get_world_size(group) == self.num_replicas > 1 else None

    def _agree(self) -> None:
        group = self._group
        if group is None:
            return
        with _ranks.agreement(group) as facts:
            facts.update(self.batch_sampler._facts())
            facts["the checksum of tokens"] = self._token_checksum
        ranks = _ranks.gather(self.batch_sampler.rank, group)
        if len(set(ranks)) < len(ranks):
            raise ValueError(
                f"some processes were given the same rank: {ranks}\n"
                "hint: leave out rank and num_replicas, or pass the global rank, not the local one"
            )

    def _add_label_count(self, step: list[Any], position: Position) -> None:
        if not (isinstance(step[0], Mapping) and "labels" in step[0]):
            return
        count = sum(map(_count_labels, step))
        if group := self._group:
            total = _ranks.total(count, group)
        else:  # with no way to ask the other ranks, read their batches
            for rank in set(range(self.num_replicas)) - {self.batch_sampler.rank}:
                for batch in position.epoch.batches(position.step, rank):
                    count += _count_labels(self.collate_fn(self.dataset.__getitems__(batch)))
            total = torch.tensor(count)
        total.clamp_(min=1)  # a step without labels has loss 0, not 0/0
        for batch in step:
            batch["num_items_in_batch"] = total

    def _to_device(self, batch: Any) -> Any:
        if isinstance(batch, torch.Tensor):
            return batch.to(self.device, non_blocking=self.pin_memory)
        if isinstance(batch, Mapping):
            return {name: self._to_device(value) for name, value in batch.items()}
        if type(batch) in (list, tuple):
            return type(batch)(map(self._to_device, batch))
        return batch


def _count_labels(batch: Mapping[str, Any]) -> int:
    """Count the labels that a causal model predicts, which excludes each sequence's first."""
    return int((torch.as_tensor(batch["labels"])[..., 1:] != IGNORE_INDEX).sum())


def _check_usage(dataset: Any, kwargs: Mapping[str, Any]) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{type(dataset).__name__} is a stream, but planning needs every row's length\n"
            "hint: pass a map-style data set; in datasets, load without streaming=True"
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise TypeError(
            f"{type(dataset).__name__} holds {list(dataset)[:5]}, not numbered rows\n"
            "hint: pass one split or column, such as dataset['train']"
        )
    if len(dataset) == 0:
        raise ValueError("the data set is empty")
    for name in kwargs.keys() & {"batch_size", "sampler", "batch_sampler"}:
        raise TypeError(
            f"PackedLoader forms its own batches, so it takes no {name}\n"
            "hint: size them with max_tokens and max_samples"
        )
    if not kwargs.get("in_order", True):
        raise ValueError("in_order=False would mix up the steps that were balanced across ranks")

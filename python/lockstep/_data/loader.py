"""The data loader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader

from lockstep._data.batches.collator import PackedCollator
from lockstep._data.inspection import RowInspection
from lockstep._data.models import REQUIRED, Models, describe, format_for
from lockstep._data.open_source import open_source
from lockstep._data.pipeline import Pipeline
from lockstep._data.position import Position
from lockstep._data.progress import Steps
from lockstep._data.ranks import Ranks
from lockstep._data.rows.dataset import SamplesInMemory
from lockstep._data.sampler import LoaderSampler
from lockstep._data.settings import Attention, Layout, Settings, TooLong
from lockstep._distributed import agreement
from lockstep._errors import InputError
from lockstep._model.cost import Cost
from lockstep._upstream.accelerate_loaders import PreparedForAccelerate, require_accelerate_support


class PackedLoader(PreparedForAccelerate, DataLoader[Any]):
    """A DataLoader of full, balanced batches that go to ``model(**batch)``.

    The loader tries the model on a few real rows. It packs samples if each sample then gets the
    outputs that it has alone, and otherwise pads samples of nearly equal lengths. Hooks on the
    model give these batches a fast attention, and make each batch's loss its share of the step's
    mean loss. So under DDP or FSDP, ``loss * loader.num_replicas`` gives the gradient of that mean.
    The hooks leave other calls of the model alone.

    All ranks must construct the loader and iterate together. Before each pass they check that
    they agree on the data, the arguments, the epoch and the position.

    Args:
        dataset: A map-style or iterable dataset, whose rows ``PackedDataset`` can read.
        max_tokens: The most tokens in one batch, padding included.
        model: The model that will be given the batches, wrapped or not, or a list of such
            models. None says that the caller keeps packed samples apart and weighs the loss.
        gradient_accumulation_steps: The batches of each rank in one optimizer step.
        device: Where to move each batch's tensors.
        seed: Chooses the shuffle, together with the epoch. It must be the same on all ranks.
        shuffle: If false, each step takes the next rows in order.
        drop_last: Leave out the samples beyond the last whole step, with a warning.
        max_length: The most tokens in one sample. The default is the model's context.
        too_long: What to do with a row over ``max_length`` or ``max_tokens``. "truncate" and "drop"
            lose tokens, and warn how many. "split" serves the row as several samples.
        max_samples: The most samples in one batch.
        align: Pad each sample to a multiple of this many tokens.
        layout: "packed" or "padded", to get that layout or an error.
        check_isolation: If false, neither the rows nor the layout are checked against the model.
        cost: What a sample costs, by which ranks are balanced. By default it comes from the model's
            config. "measured" fits the cost to some timed batches, and keeps it in the state.
        hidden_size: Instead of ``cost``: ``n`` tokens cost ``6*hidden_size*n + n*n``.
        attention: Instead of ``cost``: "linear" balances tokens alone.
        lengths: The token count of every row, or the column that holds it. By default the counts
            come from a Hugging Face ``Dataset``'s Arrow table, or else from reading every row.
        groups: A key for every row, or the column that holds it. Rows with equal keys share
            a batch.
        group_size: Instead of ``groups``: this many consecutive rows share a batch.
        share_prefixes: Compute the leading tokens that a batch's rows have in common only once,
            where that saves time. With groups, only the rows of a group share tokens.
        divide_groups: Let a group that is over the budget be divided among batches.
        context_parallel: Spread a sample across ranks, where its size or the balance needs that.
        columns: Further columns to put in each batch, as ``PackedCollator`` does.
        ignore_columns: Columns to leave out, whatever they hold.
        collate_fn: Replaces ``PackedCollator``.
        window: About how many steps of a stream are read and planned together.
        divided: How a stream divides itself: False for not at all, "ranks", "workers", or True
            for both. A PyTorch stream on several ranks needs this argument.
        stateful: Whether the functions of a Hugging Face stream have state, so that one process
            must run them on all rows. By default the loader watches the variables that they read.
        process_group: The data-parallel ranks, if they are not the whole world.
        device_mesh: The same ranks as a one-dimensional mesh, such as ``mesh["dp"]``.
        num_replicas: Instead of ``process_group``: the number of data-parallel ranks.
        rank: This process's rank among ``num_replicas``.
        num_workers: As for ``DataLoader``, and so are the arguments up to ``in_order``.
        in_order: Must be true, since a step's batches are balanced against those of other ranks.
        batch_size: Must be None, since the loader forms its own batches. The same goes for
            ``sampler`` and ``batch_sampler``.

    Raises:
        ValueError: An argument or a row cannot be used, or the ranks disagree.
        RuntimeError: The model would train wrongly on every layout that is allowed.
    """

    batch_sampler: LoaderSampler

    def __init__(
        self,
        dataset: Any,
        max_tokens: int,
        *,
        model: Models | None = REQUIRED,
        gradient_accumulation_steps: int = 1,
        device: torch.device | str | int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        max_length: int | None = None,
        too_long: TooLong = "error",
        max_samples: int | None = None,
        align: int = 1,
        layout: Layout | None = None,
        check_isolation: bool = True,
        cost: Cost | Literal["measured"] | None = None,
        hidden_size: int | None = None,
        attention: Attention | None = None,
        lengths: ArrayLike | str | None = None,
        groups: ArrayLike | str | None = None,
        group_size: int | None = None,
        share_prefixes: bool = False,
        divide_groups: bool = False,
        context_parallel: bool = False,
        columns: Sequence[str] = (),
        ignore_columns: Sequence[str] = (),
        collate_fn: Callable[[list[dict[str, Any]]], Any] | None = None,
        window: int | None = None,
        divided: bool | Literal["ranks", "workers"] | None = None,
        stateful: bool | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        device_mesh: DeviceMesh | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        pin_memory_device: str = "",
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
        batch_size: None = None,
        sampler: None = None,
        batch_sampler: None = None,
    ) -> None:
        models = describe(model, "PackedLoader")
        _refuse_other_batching(
            in_order, batch_size=batch_size, sampler=sampler, batch_sampler=batch_sampler
        )
        if columns and collate_fn:
            raise InputError("columns is for the default collator", "pass it to PackedCollator")
        require_accelerate_support()
        ranks = Ranks.find(num_replicas, rank, process_group, device_mesh)
        with agreement(ranks.group) as facts:
            settings = Settings.of(
                models,
                max_tokens=max_tokens,
                num_replicas=ranks.size,
                gradient_accumulation_steps=gradient_accumulation_steps,
                seed=seed,
                shuffle=shuffle,
                drop_last=drop_last,
                max_length=max_length,
                too_long=too_long,
                max_samples=max_samples,
                align=align,
                layout=layout,
                check_isolation=check_isolation,
                cost=None if cost == "measured" else cost,
                measures_cost=cost == "measured",
                hidden_size=hidden_size,
                attention=attention,
                groups=groups,
                group_size=group_size,
                share_prefixes=share_prefixes,
                divide_groups=divide_groups,
                context_parallel=context_parallel,
                window=window,
                divided=divided,
                stateful=stateful,
            )
            collate = collate_fn or PackedCollator(columns=columns)
            format = format_for(models, settings, collate, ignore_columns)
            facts.update(settings.facts())

        loading: dict[str, Any] = {
            "num_workers": num_workers,
            "pin_memory": pin_memory,
            "pin_memory_device": pin_memory_device,
            "timeout": timeout,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
            "generator": generator,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
        }
        source = open_source(dataset, format, settings, ranks, lengths, groups, loading)
        self.device = None if device is None else torch.device(device)
        with agreement(ranks.group):  # A column may be unfit in the rows of one rank only.
            inspection = RowInspection(source, settings, models, collate)
        self._pipeline = pipeline = Pipeline(
            source, settings, models, inspection, ranks, device=self.device, pin_memory=pin_memory
        )
        self._progress = pipeline.progress
        self._sampler = LoaderSampler(self._progress, ranks)
        super().__init__(
            source.rows, batch_sampler=self._sampler, collate_fn=pipeline.collate, **loading
        )
        # DataLoader would refuse these. Lightning sets the epoch of whatever `sampler` holds.
        known_batches = self._sampler if source.has_length else None
        vars(self).update(
            dataset=source.dataset, sampler=self._sampler, batch_sampler=known_batches
        )

    @property
    def num_replicas(self) -> int:
        """The number of data-parallel ranks."""
        return self._progress.settings.num_replicas

    @property
    def gradient_accumulation_steps(self) -> int:
        """The number of batches that each rank has in a step."""
        return self._progress.settings.gradient_accumulation_steps

    @property
    def layout(self) -> Layout:
        """Whether batches are "packed" or "padded"."""
        return self._progress.settings.layout

    @property
    def cost(self) -> Cost:
        """The cost by which the batches are balanced."""
        return self._progress.settings.cost

    @property
    def epoch(self) -> int:
        """The epoch that was last set, loaded or begun."""
        return self._progress.epoch

    @property
    def steps_left(self) -> int | None:
        """The steps of this epoch that have not been yielded, or None for a stream."""
        return self._progress.steps_left

    def estimate_steps(self) -> tuple[int, int | None]:
        """Return the steps that this epoch has yielded, and about how many it has in all.

        This method is meant for streams, whose total is exact only in the last window. Before that
        window the total is None, unless the stream has a length. All ranks must make their first
        call together.
        """
        progress = self._progress
        return progress.source.estimate_steps(progress.reached, progress.settings)

    def __len__(self) -> int:
        """Return the batches in an epoch, or right after ``load_state_dict``, in its rest."""
        return len(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to shuffle for. Choosing a loaded state's epoch keeps its position.

        Without this call, each pass that is finished is followed by the next epoch.
        """
        self._sampler.set_epoch(epoch)

    def steps(self) -> Iterator[list[Any]]:
        """Yield this rank's batches for one optimizer step at a time."""
        return self._progress.by_step(self._steps())

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Yield the same batches as ``steps``, one at a time."""
        return self._progress.by_batch(self._steps())

    def state_dict(self, *, without_last_batch: bool = False) -> dict[str, Any]:
        """Return what all ranks have consumed of this epoch. The state is the same on every rank.

        Prefetched batches do not count, nor do the batches of a step that was only partly yielded.

        Args:
            without_last_batch: Leave out the batch that was yielded last. This is for a loop that
                fetches one batch ahead of its training.
        """
        return self._progress.save(without_last_batch)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue a saved epoch, replanning its rest if the ranks or arguments have changed.

        Raises:
            ValueError: The state is damaged, or was saved with another dataset.
        """
        self._sampler.load_state_dict(state_dict)

    def check(self, model: Models) -> None:
        """Check the layout on a model that has been wrapped, and now runs only as a whole.

        A model that has only been moved or cast is checked by the next pass, without this call.
        """
        self._pipeline.check_models(describe(model, "check"))

    def _steps(self) -> Steps[Any]:
        # As with any DataLoader, the user may have assigned to these attributes.
        self._pipeline.collate, self._pipeline.device = self.collate_fn, self.device
        return self._pipeline.steps(self._read_batches)

    def _read_batches(self, start: Position) -> Iterator[Any]:
        """Have the DataLoader's workers read a window's rows, unless the rows are in memory."""
        assert start.window
        if isinstance(start.window.rows, SamplesInMemory):
            return self._pipeline.collate_here(start)
        return super().__iter__()


def _refuse_other_batching(in_order: bool, **arguments: Any) -> None:
    """Refuse the arguments of DataLoader that would undo the plan."""
    for name, value in arguments.items():
        if value is not None:
            raise TypeError(
                f"PackedLoader forms its own batches, so it takes no {name}\n"
                "hint: size them with max_tokens and max_samples"
            )
    if not in_order:
        raise ValueError("in_order=False would mix up the steps that were balanced across ranks")

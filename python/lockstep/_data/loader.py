"""The data loader."""

import inspect
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import Any, Literal

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, IterableDataset

from lockstep import _distributed
from lockstep._data import meter, state
from lockstep._data.adapter import Adapter
from lockstep._data.arguments import (
    as_cost,
    as_integer,
    as_layout,
    as_names,
    check_kind,
    check_usage,
)
from lockstep._data.batches.collator import PackedCollator
from lockstep._data.batches.segmenting import Segmenting
from lockstep._data.model_check.layouts import REQUIRED, Models, announce, cost_of, describe, mark
from lockstep._data.plans.plan import Settings
from lockstep._data.plans.window import Epoch
from lockstep._data.progress import Progress, steps_from
from lockstep._data.rows.dataset import PackedDataset
from lockstep._data.rows.format import Layout
from lockstep._data.sampler import LoaderSampler, PackedSampler
from lockstep._data.sharing import Sharing, connect
from lockstep._data.sources.indexed import Source
from lockstep._data.streams.division import Divided
from lockstep._data.streams.progress import StreamOptions, StreamProgress
from lockstep._data.streams.workers import Options
from lockstep._data.too_long import default_max_length, lost_labels
from lockstep._model.cost import Cost


class PackedLoader(DataLoader[Any]):
    """A DataLoader of full, balanced batches that go to ``model(**batch)``.

    The loader tries the model on a few real rows. It packs samples if each then gets the outputs
    that it has alone, and otherwise pads samples of near-equal lengths. Hooks on the model give
    these batches a fast attention, and make their loss their share of the step's mean loss. So
    under DDP or FSDP, ``loss * loader.num_replicas`` gives the gradient of that mean. Other calls
    of the model are left alone.

    All ranks must construct the loader and iterate together. Before each pass they check that
    they agree on data, arguments, epoch and position.

    Args:
        dataset: A map-style or iterable dataset, whose rows ``PackedDataset`` can read.
        max_tokens: The most tokens in one batch, padding included.
        model: The model that will be given the batches, wrapped or not, or a list of such
            models. None says that the caller keeps packed samples apart and weighs the loss.
        layout: "packed" or "padded", to have that one or an error.
        check_isolation: If false, the layout is not checked by running the model.
        cost: What a sample costs. By default it comes from the model's config. "measured" fits
            it to some timed batches, and keeps it in the state.
        lengths: The token count of every row, or the column that holds it. By default they come
            from a Hugging Face ``Dataset``'s Arrow table, or else from reading every row.
        groups: The group of every row, or the column that holds it.
        share_prefixes: Compute the leading tokens that a group's rows have in common only once.
        divide_groups: Let a group that is over the budget be divided among batches.
        context_parallel: Cut samples across ranks, where their size or the balance needs it.
        columns: Further columns to put in each batch, as ``PackedCollator`` does.
        ignore_columns: Columns to pass over, whatever they hold.
        collate_fn: Replaces ``PackedCollator``.
        device: Where to move each batch's tensors.
        window: About how many steps of a stream are read and planned together.
        divided: How a stream divides itself: False for not at all, "ranks", "workers", or True
            for both. A PyTorch stream on several ranks needs it.
        stateful: Whether the functions of a Hugging Face stream have state, so that one process
            must run them on all rows. By default the loader watches the variables that they read.
        **kwargs: Any other argument of ``PackedSampler`` or ``DataLoader``.
    """

    batch_sampler: LoaderSampler

    # These make Accelerator.prepare return the loader as it is instead of sharding it again,
    # and Accelerator.save_state and load_state include its state.
    _is_accelerate_prepared = True
    use_stateful_dataloader = True

    def __init__(
        self,
        dataset: Any,
        max_tokens: int,
        *,
        model: Models | None = REQUIRED,
        layout: Layout | None = None,
        check_isolation: bool = True,
        cost: Cost | Literal["measured"] | None = None,
        lengths: ArrayLike | str | None = None,
        groups: ArrayLike | str | None = None,
        share_prefixes: bool = False,
        divide_groups: bool = False,
        context_parallel: bool = False,
        columns: Sequence[str] = (),
        ignore_columns: Sequence[str] = (),
        collate_fn: Callable[[list[dict[str, Any]]], Any] | None = None,
        device: torch.device | str | int | None = None,
        window: int | None = None,
        divided: Divided = None,
        stateful: bool | None = None,
        **kwargs: Any,
    ) -> None:
        models = describe(model, "PackedLoader")
        is_stream = isinstance(dataset, IterableDataset)
        check_usage(kwargs)
        for_streams = {"window": window, "divided": divided, "stateful": stateful}
        check_kind(is_stream, {"lengths": lengths, "groups": groups}, **for_streams)
        if columns and collate_fn:
            raise ValueError("columns is for the default collator\nhint: pass it to PackedCollator")
        collate_fn = collate_fn or PackedCollator(columns=columns)
        ignored = frozenset(as_names("ignore_columns", ignore_columns))
        if isinstance(collate_fn, PackedCollator):
            ignored = ignored.union(collate_fn.ignore_columns)
        size = kwargs.pop("group_size", None)

        self._measures = cost == "measured"
        given = kwargs.pop("hidden_size", None), kwargs.pop("attention", None)
        cost = as_cost(None if cost == "measured" else cost, *given) or cost_of(models)
        if kwargs.get("max_length") is None:
            kwargs["max_length"] = default_max_length(models, kwargs.get("too_long", "error"))
        names = inspect.signature(PackedSampler).parameters.keys() & kwargs.keys()
        planning = {name: kwargs.pop(name) for name in names}

        self._stream, rows = None, dataset
        if is_stream:
            workers = Options.of(kwargs)
            options = StreamOptions(window, divided, stateful, size, check_isolation, workers)
            self._stream = StreamProgress(dataset, models, ignored, planning, options)
            planning |= self._stream.for_first_rows(max_tokens, planning["max_length"])
            rows, size = self._stream.first_rows, size and 1
        self._source = source = Source(rows, models, lengths, groups, size, ignored)

        planning.update(groups=source.groups, cost=cost, layout=as_layout(layout) or "packed")
        asked = share_prefixes, divide_groups, context_parallel
        sharing = Sharing(*asked, bool(models), source.dataset.__getitems__, source.format)  # type: ignore[arg-type]
        with source.naming_rows():
            sampler = LoaderSampler(source.lengths, max_tokens, sharing=sharing, **planning)
        super().__init__(source.dataset, batch_sampler=sampler, collate_fn=collate_fn, **kwargs)
        self._sampler = sampler
        vars(self)["sampler"] = sampler  # where Lightning looks, and DataLoader would not put it
        if self._stream:
            vars(self).update(dataset=dataset, sampler=self._stream, batch_sampler=None)
        self.device = None if device is None else torch.device(device)
        self._before_last_batch: Any = None
        self._wanted_layout = layout

        self._adapter = Adapter(models, source, sampler, collate_fn, check_isolation)
        unused = self._adapter.account_for_columns()
        self._adapter.catch_mistakes()
        self.collate_fn = self._adapter.collate
        choice = self._adapter.choose_layout(layout, self.device) if models else None
        if self._settings.segmented:
            self.collate_fn = Segmenting(self.collate_fn)
        self._exchange_group()
        if self._measures:
            sampler.replan(cost=self._adapter.measure(self.device))
        if not self._stream:
            lost = sampler._summary["too_long_labels_lost"] = lost_labels(
                sampler.progress.job, source
            )
            sampler._warn({"too long": f"; {lost:,} labels are lost"})
        if sampler.rank == 0:
            announce(choice, unused)

    @property
    def _progress(self) -> Progress | StreamProgress:
        return self._stream or self._sampler.progress

    @property
    def _settings(self) -> Settings:
        return self._sampler.progress.job.settings

    @property
    def num_replicas(self) -> int:
        """The number of data-parallel ranks."""
        return self._sampler.num_replicas

    @property
    def gradient_accumulation_steps(self) -> int:
        """This rank's batches in a step."""
        return self._settings.gradient_accumulation_steps

    @property
    def layout(self) -> Layout:
        """Whether batches are "packed" or "padded"."""
        return self._settings.layout

    @property
    def cost(self) -> Cost:
        """What the batches are balanced by."""
        return self._settings.cost

    @property
    def epoch(self) -> int:
        """The epoch that was last set, loaded or begun."""
        return self._progress.epoch

    @property
    def steps_left(self) -> int | None:
        """The steps of this epoch that have not been yielded, or None for a stream."""
        return self._progress.steps_left

    def estimate_steps(self) -> tuple[int, int | None]:
        """Return the steps that a stream's epoch has yielded, and about how many it has in all.

        The total is exact in the last window. Before that it is None, unless the stream has a
        length. All ranks must make their first call together.
        """
        if not self._stream:
            raise TypeError("only a stream's steps are estimated\nhint: use steps_left")
        return self._stream.estimate_steps(self._settings)

    def __len__(self) -> int:
        if self._stream:
            raise TypeError("a stream has no length\nhint: train for a number of steps")
        return len(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to shuffle for. Choosing a loaded state's epoch keeps its place.

        Without this, each pass that is finished is followed by the next epoch.
        """
        self._progress.set_epoch(as_integer("epoch", epoch))

    def steps(self) -> Iterator[list[Any]]:
        """Yield this rank's batches for one optimizer step at a time."""
        self._progress.open()
        return self._steps()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._progress.open()
        return self._batches()

    def state_dict(self, *, without_last_batch: bool = False) -> dict[str, Any]:
        """Return what all ranks have consumed of this epoch. It is the same on every rank.

        Prefetched batches do not count, nor do those of a step that was only partly yielded.

        Args:
            without_last_batch: For a loop that fetches one batch ahead of its training.
        """
        reached: Any = (without_last_batch and self._before_last_batch) or self._progress.reached
        saved = self._progress.save(reached)
        if not self._stream:
            saved["token_checksum"] = self._source.token_checksum
        return saved | {"cost": list(astuple(self.cost))} if self._measures else saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue a saved epoch, replanning its rest if the ranks or arguments have changed."""
        if self._stream:
            self._stream.load(state_dict)
        else:
            state_dict = self._source.adopt(state_dict, self._sampler.progress.job)
        if self._measures and "cost" in state_dict:  # a new measurement would give other batches
            self._sampler.replan(cost=state.cost_of(state_dict))
        if not self._stream:
            self._sampler.load_state_dict(state_dict)
        self._before_last_batch = None

    def check(self, model: Models) -> None:
        """Check the layout on a model that has been wrapped, and now runs only as a whole.

        For a model that has only been moved or cast, the next pass does so by itself.
        """
        self._adapter.replace_models(describe(model, "check"))
        self._adapter.check()

    def _steps(self) -> Iterator[list[Any]]:
        for step, after in self._load():
            self._progress.reach(after)
            yield step

    def _batches(self) -> Iterator[Any]:
        for (*leading, last), after in self._load():
            self._before_last_batch = self._progress.reached
            yield from leading
            self._progress.reach(after)
            yield last

    def _load(self) -> Iterator[tuple[list[Any], state.Position]]:
        """Yield each step, and the position that is reached once the caller has been given it."""
        if not self._stream:
            start = self._sampler.progress.begin()
            self._agree({"the checksum of tokens": self._source.token_checksum})
            self._adapter.check()
            yield from self._serve(super().__iter__(), start, self._source.dataset)
            return

        self._agree(self._stream.begin())
        collate, columns = self.collate_fn, None
        if isinstance(ours := self._adapter.collate, PackedCollator):
            columns = ours.columns
            collate = ours._lay_out if type(collate) is PackedCollator else collate  # read already
        for window in self._stream.windows(self._settings, self._source.format, columns):
            self._adapter.extend(window.telling, window.start.epoch.job)
            if self._adapter.check_or_fall_back(self._wanted_layout):
                self._stream.load(self._stream.save(self._stream.reached))
                self._stream.open()
                yield from self._load()
                return
            batches = DataLoader(
                window.dataset,
                batch_sampler=window.batches,
                collate_fn=collate,
                pin_memory=self.pin_memory,
                generator=torch.Generator(),  # or each window would draw on the model's
            )
            yield from self._serve(iter(batches), window.start, window.dataset)

    def _serve(
        self, batches: Iterator[Any], start: state.Position, dataset: PackedDataset
    ) -> Iterator[tuple[list[Any], state.Position]]:
        for served, (number, after) in enumerate(steps_from(start)):
            asked = time.perf_counter()
            with torch.inference_mode(False):  # so that a batch can be trained on after scoring
                step = list(itertools.islice(batches, self.gradient_accumulation_steps))
                loading = time.perf_counter() - asked
                self._weigh(step, start.epoch, number, dataset)
                step = step if self.device is None else [self._to_device(b) for b in step]
            yield step, after
            if served:  # the first waits for the workers to start
                elapsed = time.perf_counter() - asked
                meter.count_step(start.epoch, number, self._sampler.rank, loading, elapsed)

    @property
    def _group(self) -> "dist.ProcessGroup | None":
        """The other ranks, if there are any and they can be reached."""
        return _distributed.reachable(self._sampler.group, self.num_replicas)

    def _exchange_group(self) -> "dist.ProcessGroup | None":
        if not self._settings.context_parallel:
            return None
        if self._group is None or dist.get_rank(self._group) != self._sampler.rank:
            raise ValueError(
                "context_parallel needs to reach the other ranks\n"
                "hint: pass process_group or device_mesh in place of num_replicas and rank"
            )
        return _distributed.exchange_group(self._group)

    def _agree(self, more: Mapping[str, Any]) -> None:
        group = self._group
        if group is None:
            return
        with _distributed.agreement(group) as facts:
            facts.update(self._sampler._facts() | dict(more))
        ranks = _distributed.gather(self._sampler.rank, group)
        if len(set(ranks)) < len(ranks):
            raise ValueError(
                f"some processes were given the same rank: {ranks}\n"
                "hint: leave out rank and num_replicas, or pass the global rank, not the local one"
            )

    def _weigh(self, step: list[Any], epoch: Epoch, number: int, dataset: PackedDataset) -> None:
        """Count the labels of a step over all ranks, and tell its batches."""
        models, own_rank = self._adapter.models, self._sampler.rank
        if not (isinstance(step[0], Mapping) and ("labels" in step[0] or models)):
            return
        labels, fillers = self._source.format.labels, epoch.fillers(number, own_rank)
        counts = [int(labels.count(b)) * (not f) for f, b in zip(fillers, step, strict=True)]
        if group := self._group:
            total = _distributed.total(sum(counts), group)
        else:  # with no way to ask the other ranks, read their batches
            ranks = set(range(self.num_replicas)) - {own_rank}
            others = (b for rank in ranks for b in epoch.batches(number, rank) if not b.filler)
            collated = (self.collate_fn(dataset.__getitems__(batch)) for batch in others)
            total = torch.tensor(sum(counts) + sum(int(labels.count(b)) for b in collated))
        total.clamp_(min=1)  # a step without labels has loss 0, not 0/0
        samples = epoch.samples(number) if models else 0
        for batch, filler, count in zip(step, fillers, counts, strict=True):
            batch["num_items_in_batch"] = total
            if models:
                mark(batch, count / total, filler, samples)
                connect(batch, self._exchange_group())

    def _to_device(self, batch: Any) -> Any:
        if isinstance(batch, torch.Tensor):
            return batch.to(self.device, non_blocking=self.pin_memory)
        if isinstance(batch, Mapping):
            return {name: self._to_device(value) for name, value in batch.items()}
        if type(batch) in (list, tuple):
            return type(batch)(map(self._to_device, batch))
        return batch

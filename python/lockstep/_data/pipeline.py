"""Takes a source's windows through every stage, up to the batches of each step."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from lockstep._data import meter
from lockstep._data.batches.collator import PackedCollator
from lockstep._data.batches.filler_images import FillerImages
from lockstep._data.batches.segmenting import Segmenting
from lockstep._data.batches.shares import weigh_step
from lockstep._data.inspection import RowInspection
from lockstep._data.measured_cost import measure_cost
from lockstep._data.model_check import CheckHistory, ModelCheck
from lockstep._data.model_check.choice import Choice
from lockstep._data.position import Position
from lockstep._data.progress import Progress, Steps
from lockstep._data.ranks import Ranks
from lockstep._data.settings import Settings
from lockstep._data.sources import Source
from lockstep._data.window import Window
from lockstep._errors import InexactError, InputError
from lockstep._model.check.runner import Collate
from lockstep._model.info import ModelInfo

# Yields this rank's collated batches, from a position until the end of the position's window.
ReadBatches = Callable[[Position], Iterator[Any]]


class Pipeline:
    """The path that all of Lockstep's batches take. All ranks must use it together.

    Making a pipeline chooses the layout and settles the cost, in that order. No epoch is planned
    before then, so that each window is planned once.

    Args:
        inspection: The inspection of the source's rows and the collator, which all ranks passed.
        device: Where to move each batch, if anywhere.
        pin_memory: Whether the batches that are collated in this process get pinned memory.
        history: What earlier pipelines have found out about the same models.
        fallback: Whether each sample may get a batch of its own, if no other layout is exact.

    Attributes:
        collate: Turns the rows of a planned batch into the batch. Like ``device``, it may be
            replaced between passes.
    """

    def __init__(
        self,
        source: Source,
        settings: Settings,
        models: list[ModelInfo],
        inspection: RowInspection,
        ranks: Ranks,
        *,
        device: torch.device | None,
        pin_memory: bool = False,
        history: CheckHistory | None = None,
        fallback: bool = True,
    ) -> None:
        self.ranks, self.device, self._pin_memory = ranks, device, pin_memory
        # A group that must share a batch rules the fallback out.
        can_part = settings.divide_groups or not settings.has_groups
        self._one_by_one = fallback and can_part and not settings.layout_is_fixed
        self._had_adapters = _have_adapters(models)

        self.check = ModelCheck(
            models,
            inspection.collate,
            ranks,
            not source.has_length,
            history or CheckHistory(),
        )
        choice = self._first_choice(source, settings) if models else None
        settings = choice.applied_to(settings) if choice else settings
        if settings.context_parallel:
            ranks.exchange_group()  # All ranks must make the group at the same point.
        if settings.measures_cost:
            cost = measure_cost(self.check, source.preview(settings), device)
            settings = replace(settings, cost=cost)

        collate = inspection.collate
        sharing = settings if settings.shares_by_batch else None
        self.collate: Collate = Segmenting(collate, sharing) if settings.is_segmented else collate
        self.progress = Progress(source, settings)
        if ranks.rank == 0:
            self.check.announce(choice, inspection.unused_columns)

    @property
    def settings(self) -> Settings:
        return self.progress.settings

    @property
    def preview(self) -> Window:
        return self.progress.source.preview(self.settings)

    def steps(self, read: ReadBatches) -> Steps[Any]:
        """Yield the steps of the pass that ``progress`` has begun.

        Args:
            read: Reads and collates a window's batches, as ``collate_here`` does.
        """
        progress, source = self.progress, self.progress.source
        if not self.settings.is_one_step:  # The ranks of a single step have compared their rows.
            self.ranks.agree(self.settings.facts() | source.facts(progress.start))
        for position in source.windows(progress.start, self.settings):
            assert position.window
            if slower := self._check_again(position.window, position.window.plan.fullest_batch):
                progress.replan(slower)
                yield from self.steps(read)
                return
            yield from self._serve(position, read(position))

    def collate_here(self, start: Position) -> Iterator[Any]:
        """Collate a window's batches in this process. Its rows must have been read and checked."""
        assert start.window
        rows, batches = start.window.rows, start.window.batches_from(start.step, self.ranks.rank)
        collate = _for_read_rows(self.collate, self.settings)
        if not self._pin_memory:
            return (collate(rows.__getitems__(batch)) for batch in batches)
        # Without a generator of its own, each DataLoader would draw on the model's random numbers.
        options: dict[str, Any] = {"pin_memory": True, "generator": torch.Generator()}
        return iter(DataLoader(rows, batch_sampler=batches, collate_fn=collate, **options))

    def check_models(self, models: list[ModelInfo]) -> None:
        """Check the present layout on models that take the place of the earlier ones."""
        self.check.models, self._had_adapters = models, _have_adapters(models)
        self._check_again(self.preview, None, may_change=False)

    def _first_choice(self, source: Source, settings: Settings) -> Choice:
        preview, models = source.preview(settings), self.check.models
        if settings.is_one_step:
            choice = self.check.choose(preview, settings, self._one_by_one)
        elif all(model.runs_on(self.device) for model in models):
            # Before training has begun, an error is more use than a slow run.
            choice = self.check.choose(preview, settings, one_by_one=False)
        else:  # The first pass will run the check.
            choice = self.check.assume(preview, settings)
        if choice.whole:
            try:
                source.preview(choice.applied_to(settings)).problem.refuse_too_long()
            except InputError as error:
                raise error.with_context(
                    f"samples must stay whole, since {choice.whole}; "
                ) from None
        return choice

    def _check_again(
        self, window: Window, fullest_batch: int | None, may_change: bool = True
    ) -> Settings | None:
        """Check the layout for a window. Return slower settings if the present ones fail."""
        if _have_adapters(self.check.models) != self._had_adapters:
            raise RuntimeError(
                "the model was given adapters after the loader had checked it\n"
                "hint: make the loader last, and pass it the model that get_peft_model returns"
            )
        if not self.check.models:
            return None
        # Another layout would change a length that the training loop may have read already.
        may_change = may_change and not self.progress.source.has_length
        settings = self.settings if may_change else replace(self.settings, layout_is_fixed=True)
        choice = self.check.choose(window, settings, self._one_by_one and may_change, fullest_batch)
        if (chosen := choice.applied_to(settings)) == settings:
            return None
        if not may_change:
            raise InexactError(
                f"samples must stay whole, since {choice.whole}",
                "leave out share_prefixes and context_parallel",
            )
        if self.ranks.rank == 0:
            self.check.announce(choice)
        return chosen

    def _serve(self, start: Position, batches: Iterator[Any]) -> Steps[Any]:
        window, has_model = start.window, bool(self.check.models)
        assert window
        filler_images = FillerImages(window, self.check.models, self.ranks)
        for number in range(start.step, window.steps):
            asked = time.perf_counter()
            with torch.inference_mode(False):  # A batch may be trained on after it has been scored.
                step = list(itertools.islice(batches, window.plan.accumulation))
                loading = time.perf_counter() - asked
                weigh_step(step, window, number, self.ranks, self.collate, has_model)
                filler_images.add_to(step)
                step = step if self.device is None else self._to_device(step)
            yield step, start.at(number + 1)
            if number > start.step:  # The first step also waits for the workers to start.
                elapsed = time.perf_counter() - asked
                meter.count_step(window.costs(number), self.ranks.rank, loading, elapsed)

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self.device, non_blocking=self._pin_memory)
        if isinstance(value, Mapping):
            return {name: self._to_device(part) for name, part in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._to_device, value))
        return value


def _for_read_rows(collate: Collate, settings: Settings) -> Collate:
    """Return a collator that does not check its rows again, and shares only as settings allow."""
    if isinstance(collate, Segmenting):  # A later window's check may have ended the sharing.
        sharing = collate.sharing if settings.share_prefixes else None
        return Segmenting(_for_read_rows(collate.collate, settings), sharing)
    return collate._lay_out if type(collate) is PackedCollator else collate


def _have_adapters(models: list[ModelInfo]) -> list[bool]:
    return [hasattr(model.module, "peft_config") for model in models]

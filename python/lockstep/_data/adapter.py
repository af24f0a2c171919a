"""Adapts a loader's plan to its model and its columns, before the first batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lockstep._data.batches.collator import PackedCollator
from lockstep._data.model_check.layouts import Choice, Fitting, InexactError, announce, telling_rows
from lockstep._data.model_check.measure import measure_cost
from lockstep._data.plans.plan import Job
from lockstep._data.plans.window import Piece
from lockstep._data.rows.columns import left_out, refuse_to_lose, refuse_unmarked_padding
from lockstep._data.rows.format import Layout
from lockstep._data.rows.mistakes import Vocabulary, refuse_useless_labels, working_collator
from lockstep._data.rows.read import Row, Rows, has
from lockstep._data.sampler import LoaderSampler
from lockstep._data.sources.indexed import Source
from lockstep._data.too_long import served_lengths
from lockstep._model.check.observer import Collate
from lockstep._model.cost import Cost
from lockstep._model.info import ModelInfo
from lockstep._model.loss import Labels
from lockstep._model.sandbox import same_draws


class Adapter:
    def __init__(
        self,
        models: list[ModelInfo],
        source: Source,
        sampler: LoaderSampler,
        collate: Collate,
        checks: bool,
    ) -> None:
        self.models, self.source, self.sampler, self.collate = models, source, sampler, collate
        self._checks = checks
        self._checked_on: list[Any] | None = None
        self._had_adapters = self._adapters()
        self._extended: dict[str, Any] = {}  # the fields of Fitting that a stream has outgrown

    @property
    def _job(self) -> Job:
        return self.sampler.progress.job

    @property
    def layout(self) -> Layout:
        return self._job.settings.layout

    @property
    def most_tokens(self) -> int:
        """The most tokens that a packed batch can have."""
        fitting = self._fitting()
        return min(fitting.budget, fitting.tokens)

    def sample_rows(self) -> list[Row]:
        """Return a few rows as they are served, from the shortest to the longest."""
        return self._fitting().rows

    def account_for_columns(self) -> list[str]:
        """Return the columns that batches leave out, refusing any that seems to matter.

        What a collator of the user's own does with its columns is its own business.
        """
        ours = self.collate if isinstance(self.collate, PackedCollator) else None
        rows = Rows(self.source.some_rows, self.source.format)
        format = ours.format_of(rows) if ours else rows.format
        columns = left_out(rows, format, ours.columns if ours else ())
        self.source.reformat(unused=frozenset(name for name in columns if not columns[name]))
        if ours:
            refuse_to_lose(columns, format)
            if self.models and format.labels is Labels.NEXT and not self.source.has_labels:
                refuse_unmarked_padding(rows, getattr(self.models[0].config, "pad_token_id", None))
        return list(columns) if ours else []

    def catch_mistakes(self) -> None:
        """Refuse data or a collator that is plainly wrong, before the model is blamed for it."""
        if not (self.models and self._checks):
            return
        if vocabulary := Vocabulary.of(self.models):
            for row in self.source.some_rows:
                vocabulary.check(row, "a row")
        refuse_useless_labels(self.source)
        if self.source.format.labels is Labels.NEXT and not isinstance(
            self.collate, PackedCollator
        ):
            rows = self._fitting().rows[: 1 if self._job.settings.max_samples == 1 else 2]
            with same_draws():
                tried = Rows(rows, replace(self.source.format, layout="padded"))
                self.collate = working_collator(self.collate, tried, self.source.has_labels)

    def choose_layout(self, wanted: Layout | None, device: torch.device | None) -> Choice:
        """Plan with a layout that passes the check. If the model cannot run yet, that waits."""
        self._find_labels_of_collator()
        if self._checks and all(model.runs_on(device) for model in self.models):
            choice = self._fitting().choose(wanted)
            self._checked_on = self._circumstances()
        else:
            choice = self._fitting().assume(wanted)
        with choice.explaining(), self.source.naming_rows():
            self.sampler.replan(**choice.settings)
        return choice

    def check(self) -> None:
        """Check the layout, unless that was done on the models as they are now."""
        if self._adapters() != self._had_adapters:
            raise RuntimeError(
                "the model was given adapters after the loader had checked it\n"
                "hint: make the loader last, and pass it the model that get_peft_model returns"
            )
        if self._checks and self.models and self._checked_on != self._circumstances():
            if whole := self._fitting().choose(self._job.settings.layout).whole:
                raise InexactError(
                    f"samples must stay whole, since {whole}\n"
                    "hint: leave out share_prefixes and context_parallel"
                )
            self._checked_on = self._circumstances()

    def check_or_fall_back(self, wanted: Layout | None) -> bool:
        """Check a stream's next window. Report whether a slower layout had to be planned for it."""
        try:
            self.check()
        except InexactError:
            if wanted:
                raise
            fitting = self._fitting()
            try:
                choice = fitting.choose(None)
            except InexactError as error:
                if self._job.groups is not None and not self._job.settings.divide_groups:
                    raise
                choice = fitting.one_by_one(error)
            if all(getattr(self._job.settings, k) == v for k, v in choice.settings.items()):
                raise
            self.sampler.replan(**choice.settings)
            if self.sampler.rank == 0:
                announce(choice, ())
            return True
        return False

    def extend(self, rows: list[Row], job: Job) -> None:
        """Have the next check run again, if a stream's window goes beyond the last."""
        if not self.models:
            return
        old, lengths, takes = self._fitting(), served_lengths(job), self.source.format.takes
        longest = len(old.rows[-1]["input_ids"])
        inputs = {name for row in old.rows for name in row if has(row, name)}
        news = [
            row
            for row in rows
            if len(row["input_ids"]) > longest
            or any(takes(name) and has(row, name) for name in row.keys() - inputs)
        ]
        tokens = max(old.tokens, min(int(lengths.sum(dtype=np.int64)), old.budget))
        farthest = old.farthest and max(old.farthest, int(lengths.max()))
        if news or (tokens, farthest) != (old.tokens, old.farthest):
            rows = sorted(old.rows + news, key=lambda row: len(row["input_ids"]))
            self._extended = {"rows": rows, "tokens": tokens, "farthest": farthest}
            self._checked_on = None

    def replace_models(self, models: list[ModelInfo]) -> None:
        self.models = models
        self._had_adapters = self._adapters()

    def measure(self, device: torch.device | None) -> Cost:
        if not (self.models and self.models[0].runs_on(device)):
            raise ValueError(
                "cost='measured' needs a model that can run\n"
                "hint: pass model, once it is on its device"
            )
        settings = self._job.settings
        format = replace(self.source.format, layout=settings.layout, align=settings.align)

        def collate(numbers: list[int]) -> Any:
            return self.collate(Rows(self._served(numbers), format))

        lengths = np.minimum(served_lengths(self._job), settings.max_tokens)
        return measure_cost(self.models[0], lengths, settings, collate, self.sampler.group)

    def _circumstances(self) -> list[Any]:
        return [model.circumstances for model in self.models]

    def _adapters(self) -> list[bool]:
        return [hasattr(model.module, "peft_config") for model in self.models]

    def _fitting(self) -> Fitting:
        settings, lengths = self._job.settings, served_lengths(self._job)
        sizes = -(-lengths.astype(int) // settings.align) * settings.align
        examples = self.source.examples.values()
        fitting = Fitting(
            self.models,
            self._served(telling_rows(sizes, settings.max_tokens, list(examples))),
            replace(self.source.format, align=settings.align),
            self.collate,
            settings.max_tokens,
            int(sizes.sum()),
            settings.max_samples == 1 and not settings.segmented,
            self.sampler.group,
            settings.share_prefixes,
            int(lengths.max()) if settings.context_parallel else None,
        )
        return replace(fitting, **self._extended)

    def _served(self, numbers: list[int]) -> list[Row]:
        """Return some rows, as much of each as one batch can hold."""
        lengths, settings = self._job.rows.lengths, self._job.settings
        limit = min(settings.limit, settings.max_tokens)
        entries = [Piece(n, 0, limit) if lengths[n] > limit else n for n in numbers]
        return self.source.dataset.__getitems__(entries)

    def _find_labels_of_collator(self) -> None:
        """Look at the labels that a collator makes, as that of a masked language model does."""
        format = self.source.format
        if format.labels is Labels.SAMPLE and "labels" not in self.source.examples:
            rows = self._fitting().rows[-1:]
            with same_draws():
                batch = self.collate(Rows(rows, replace(format, layout="padded")))
            labels = batch.get("labels") if isinstance(batch, Mapping) else None
            if labels is not None and labels.shape == batch["input_ids"].shape:
                self.source.reformat(labels=Labels.TOKEN)

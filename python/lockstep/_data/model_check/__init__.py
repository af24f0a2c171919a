"""Chooses the layout of batches by running the model on a few real rows.

``ModelCheck`` decides when a check must run, ``layouts`` tries one layout after another, and
``segments`` adds the checks for shared prefixes and context parallelism.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lockstep._data.arrays import MAX_LENGTH
from lockstep._data.model_check.choice import Choice
from lockstep._data.model_check.layouts import Layouts
from lockstep._data.ranks import Ranks
from lockstep._data.rows.format import Format
from lockstep._data.rows.images import as_text
from lockstep._data.rows.row import Row, attachments, keep_tokens, truncator
from lockstep._data.settings import Layout, Settings
from lockstep._data.window import Window
from lockstep._errors import InexactError
from lockstep._model.check.compare import Fault
from lockstep._model.check.runner import Collate
from lockstep._model.images.image import is_image_input
from lockstep._model.info import ModelInfo
from lockstep._model.loss import Labels, LossHooks

# Later windows may have shorter samples and fuller batches than the window that is checked. So that
# most of them need no check of their own, the check adds a sample of this many tokens, and makes
# its batches this many times as full.
_SHORT_SAMPLE, _HEADROOM = 8, 2
# The check of a single step also makes its longest sample this many times as long.
_SAMPLE_HEADROOM = 1.5

log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class _Extent:
    """How far some batches go.

    Attributes:
        inputs: The model's inputs that the rows have, beside their tokens.
        sample: The most tokens in a sample.
        batch: The most tokens in a batch.
    """

    inputs: frozenset[str]
    sample: int
    batch: int

    def covers(self, other: "_Extent") -> bool:
        return (
            self.inputs >= other.inputs
            and self.sample >= other.sample
            and self.batch >= other.batch
        )


class _Request(NamedTuple):
    """The settings that say what kind of batches are wanted."""

    layout: Layout
    one_sample: bool
    share_prefixes: bool
    context_parallel: bool

    @classmethod
    def of(cls, settings: Settings) -> "_Request":
        one_sample = settings.max_samples == 1 and not settings.is_segmented
        return cls(settings.layout, one_sample, settings.share_prefixes, settings.context_parallel)


class _Question(NamedTuple):
    """What a check is asked, apart from its extent."""

    circumstances: Any
    request: _Request
    layout_is_fixed: bool


class _Failure(NamedTuple):
    """A window for which no layout was exact. One with a sample as long is not tried again."""

    error: InexactError
    sample: int
    fallback: Choice | None


@dataclass
class CheckHistory:
    """What the checks of some models have found. It holds no reference to the models."""

    passed: dict[tuple[_Question, Choice, frozenset[str]], _Extent] = field(default_factory=dict)
    failed: dict[_Question, _Failure] = field(default_factory=dict)
    with_images: dict[tuple[Any, ...], Fault | None] = field(default_factory=dict)
    announced: set[str] = field(default_factory=set)

    def choice_for(self, question: _Question, needed: _Extent) -> Choice | None:
        for (asked, choice, _), extent in self.passed.items():
            if asked == question and extent.covers(needed):
                return choice
        return None

    def add(self, question: _Question, choice: Choice, extent: _Extent) -> None:
        """Record a check that has passed. Long samples and full batches are checked apart."""
        known = self.passed.get(key := (question, choice, extent.inputs), extent)
        sample, batch = max(known.sample, extent.sample), max(known.batch, extent.batch)
        self.passed[key] = _Extent(extent.inputs, sample, batch)


@dataclass
class ModelCheck:
    """Finds the fastest layout that some models train exactly on.

    There is one rule for checking again. A check holds for as long as the models keep their device,
    dtype and attention, and no window has a new input, a longer sample or a fuller batch.

    Attributes:
        ranks: The ranks that check together.
        more_follow: Whether later windows may have other rows than the first.
    """

    models: list[ModelInfo]
    collate: Collate
    ranks: Ranks
    more_follow: bool
    history: CheckHistory

    def choose(
        self, window: Window, settings: Settings, one_by_one: bool, fullest_batch: int | None = None
    ) -> Choice:
        """Return a layout for a window, and run the models unless an earlier check still holds.

        Args:
            one_by_one: Whether each sample may get a batch of its own, if nothing faster is exact.
            fullest_batch: The most tokens in a batch of the window, if it has been planned.

        Raises:
            InexactError: No layout that the settings allow is exact.
        """
        question, needed = self._question(window, settings), self._extent(window, fullest_batch)
        self._tell_hooks_of_labels(window)
        if choice := self.history.choice_for(question, needed):
            return choice
        # Only steps are spared a check that has failed. A loader's user may have mended the model.
        failure = self.history.failed.get(question) if settings.is_one_step else None
        if failure and failure.sample <= needed.sample:
            if not one_by_one:
                raise copy.copy(failure.error)
            if failure.fallback:
                return failure.fallback

        if settings.is_one_step and fullest_batch is None:
            needed = self._extent(window, window.plan.fullest_batch)
        try:
            choice, extent = self._run(window, settings, needed)
        except InexactError as error:
            # The copy has no traceback, which would keep the models alive.
            failure = self.history.failed[question] = _Failure(
                copy.copy(error), needed.sample, None
            )
            if not one_by_one:
                raise
            layouts = self._layouts(window, settings, needed)
            choice, extent = layouts.one_by_one(error), replace(needed, batch=layouts.tokens)
            self.history.failed[question] = failure._replace(fallback=choice)
        else:
            self.history.add(question, choice, extent)
        for is_fixed in False, True:  # The batches that were chosen have passed in either case.
            chosen = _Request.of(choice.applied_to(settings))
            self.history.add(_Question(question.circumstances, chosen, is_fixed), choice, extent)
        return choice

    def _run(self, window: Window, settings: Settings, needed: _Extent) -> tuple[Choice, _Extent]:
        """Run the check, and return its choice and how far it has gone.

        If no layout is exact for a sample that was made longer, the real samples decide.
        """
        wanted, longer = _wanted(settings), replace(needed, sample=self._headroom(window, needed))
        layouts = self._layouts(window, settings, longer)
        try:
            if settings.check_isolation:
                choice = layouts.choose(wanted)
            else:
                choice = layouts.assume(wanted, is_checked_later=False)
        except InexactError:
            if longer == needed:
                raise
            longer, layouts = needed, self._layouts(window, settings, needed)
            choice = layouts.choose(wanted)
        return choice, replace(longer, batch=layouts.tokens)

    def _headroom(self, window: Window, needed: _Extent) -> int:
        """Return the length to check, which passes no limit that the real samples stay within."""
        settings, longest = window.settings, needed.sample
        inputs = needed.inputs
        if window.format.images:  # A row is made longer as text, without its images.
            inputs = frozenset(
                n for n in inputs if not (is_image_input(n) or "token_type_ids" in n)
            )
        is_plain = not (inputs or "position_ids" in window.examples)
        is_causal = window.format.labels is Labels.NEXT
        if not (settings.is_one_step and is_plain and is_causal) or settings.context_parallel:
            return longest
        limits = [limit for m in self.models for limit in (m.context, m.rope_limit) if limit]
        most = min([int(_SAMPLE_HEADROOM * longest), settings.limit, *limits])
        return max(most // settings.align * settings.align, longest)

    def assume(self, window: Window, settings: Settings) -> Choice:
        """Return the layout that is likely to be exact, for models that cannot run yet."""
        self._tell_hooks_of_labels(window)
        layouts = self._layouts(window, settings, self._extent(window, None))
        return layouts.assume(_wanted(settings), is_checked_later=settings.check_isolation)

    def announce(self, choice: Choice | None, unused_columns: Sequence[str] = ()) -> None:
        """Say once how batches are laid out, and which columns are not in them."""
        columns = unused_columns and f"columns not used: {', '.join(map(repr, unused_columns))}"
        line = "; ".join(str(part) for part in (choice, columns) if part)
        if line and line not in self.history.announced:
            self.history.announced.add(line)
            log.warning("lockstep: %s", line)

    def _tell_hooks_of_labels(self, window: Window) -> None:
        """This is needed even if no check runs, since the last window may have had other labels."""
        for model in self.models:
            LossHooks.of(model).labels = window.format.labels

    def _question(self, window: Window, settings: Settings) -> _Question:
        models = tuple(model.circumstances for model in self.models)
        circumstances = models, window.format.labels, settings.check_isolation
        return _Question(circumstances, _Request.of(settings), settings.layout_is_fixed)

    def _extent(self, window: Window, fullest_batch: int | None) -> _Extent:
        problem, settings = window.problem, window.settings
        longest, tokens = int(problem.sizes.max()), int(problem.sizes.sum(dtype=np.int64))
        if fullest_batch is None and settings.is_one_step:
            fullest_batch = longest  # The step is checked again once it has been planned.
        elif fullest_batch is None and self.more_follow:
            # An estimate that is too low only costs another check, once the window is planned.
            shared = int(problem.prefixes.shared.sum()) if problem.prefixes else 0
            fullest_batch = max((tokens - shared) // settings.num_replicas, longest)
            if settings.max_samples:
                longest_samples = np.sort(problem.sizes)[-settings.max_samples :]
                fullest_batch = min(fullest_batch, int(longest_samples.sum(dtype=np.int64)))
        batch = min(tokens, settings.max_tokens, fullest_batch or tokens)
        return _Extent(frozenset(filter(window.format.takes, window.examples)), longest, batch)

    def _layouts(self, window: Window, settings: Settings, needed: _Extent) -> Layouts:
        request, format = _Request.of(settings), replace(window.format, align=settings.align)
        rows, tokens = window.sample_rows(), needed.batch
        if needed.sample > window.problem.sizes.max():
            rows.append(_lengthened(as_text(rows[-1], format), needed.sample, format))
        if self.more_follow:
            tokens = min(_HEADROOM * max(tokens, needed.sample), settings.max_tokens)
            # A classifier may need a row's last token, so its rows stay whole if they safely can.
            may_matter = format.labels is Labels.NEXT or any(m.rope_limit for m in self.models)
            can_shorten = may_matter and not (request.one_sample or attachments(rows[0], format))
            if can_shorten and len(rows[0]["input_ids"]) > _SHORT_SAMPLE:
                rows.insert(0, truncator(format)(rows[0], _SHORT_SAMPLE))
        has_budget = settings.max_tokens < MAX_LENGTH and not settings.sizes
        return Layouts(
            self.models,
            rows,
            format,
            self.collate,
            self.ranks.group,
            budget=settings.max_tokens if has_budget else tokens,
            tokens=tokens,
            one_sample=request.one_sample,
            shares=settings.share_prefixes,
            farthest=needed.sample if settings.context_parallel else None,
            with_images=self.history.with_images,
        )


def _lengthened(row: Row, length: int, format: Format) -> Row:
    """Return a row that repeats another row's tokens until it has some length."""
    longer = keep_tokens(row, np.arange(length) % len(row["input_ids"]), format)
    longer.pop("seq_lengths", None)
    return longer


def _wanted(settings: Settings) -> Layout | None:
    """Return the only layout to try, or None to try packed batches first and then padded ones."""
    return settings.layout if settings.layout_is_fixed or settings.layout == "padded" else None

"""Looks at a source's first rows and at the collator, before any model runs on them."""

import itertools
from dataclasses import replace

from lockstep._data.batches.collator import PackedCollator
from lockstep._data.batches.user_collator import labels_each_token, working_collator
from lockstep._data.rows.columns import left_out, refuse_to_lose
from lockstep._data.rows.mistakes import (
    refuse_shifted_labels,
    refuse_unlabelled,
    refuse_unmarked_padding,
)
from lockstep._data.rows.row import Rows
from lockstep._data.settings import Settings
from lockstep._data.sources import Source
from lockstep._model.check.runner import Collate
from lockstep._model.info import ModelInfo
from lockstep._model.loss import Labels


class RowInspection:
    """Refuses rows or a collator that are plainly wrong, so that the model is not blamed for them.

    It also completes the format of the source's rows with what it finds out.

    Attributes:
        collate: The collator, wrapped if that is needed to call it.
        unused_columns: The columns that the default collator will leave out.
    """

    def __init__(
        self, source: Source, settings: Settings, models: list[ModelInfo], collate: Collate
    ) -> None:
        self._source, self._preview, self.collate = source, source.preview(settings), collate
        self.unused_columns: list[str] = []
        self._preview.problem.refuse_too_long()
        self._account_for_columns(models)
        if not models:
            return
        format = self._preview.format
        if format.labels is Labels.NEXT and settings.check_isolation:
            if format.has_labels:
                self._check_labels(settings)
            if not isinstance(collate, PackedCollator):
                count = 1 if settings.max_samples == 1 else 2
                self.collate = working_collator(collate, self._padded_rows(slice(count)))
        has_no_labels = format.labels is Labels.SAMPLE and "labels" not in self._preview.examples
        if has_no_labels and labels_each_token(collate, self._padded_rows(slice(-1, None))):
            source.rows._format = replace(format, labels=Labels.TOKEN)

    def _account_for_columns(self, models: list[ModelInfo]) -> None:
        """Refuse to leave out a column that seems to matter, unless the collator is the user's."""
        ours = self.collate if isinstance(self.collate, PackedCollator) else None
        rows = Rows(self._source.some_rows, self._preview.format)
        format = ours._format_of(rows) if ours else rows.format
        columns = left_out(rows, format)
        unused = frozenset(name for name, meaning in columns.items() if not meaning)
        self._source.rows._format = replace(rows.format, unused=unused)
        if ours:
            refuse_to_lose(columns, format)
            self.unused_columns = list(columns)
            # The loss of one step is often the user's own, with a mask under a name of theirs.
            may_have_own_mask = self._preview.settings.is_one_step and format.kept
            is_masked = format.has_labels or may_have_own_mask
            if models and format.labels is Labels.NEXT and not is_masked:
                refuse_unmarked_padding(rows, getattr(models[0].config, "pad_token_id", None))

    def _check_labels(self, settings: Settings) -> None:
        some_rows, rows = self._source.some_rows, self._source.rows
        if not settings.is_one_step:  # One step of RL may rightly have nothing to learn from.
            refuse_unlabelled(itertools.chain(some_rows, (rows[n] for n in range(len(rows)))))
        refuse_shifted_labels(some_rows)

    def _padded_rows(self, which: slice) -> Rows:
        rows = self._preview.sample_rows()[which]
        return Rows(rows, replace(self._preview.format, layout="padded"))

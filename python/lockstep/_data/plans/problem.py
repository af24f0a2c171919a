"""What a plan is made from, and the questions that the planner answers about it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lockstep._data.arrays import Ints, checksum
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.plans.spans import Spans
from lockstep._data.settings import Settings
from lockstep._errors import InputError, RowNumber, TooLongError
from lockstep._planner import Answer, ask

# A larger input goes to a planner process of its own, which gives its memory back by ending.
_MOST_ROWS_FOR_KEPT_PLANNER = 2**18
_TYPICAL_SAMPLES = 3


@dataclass(frozen=True, eq=False)
class Problem:
    """Samples to plan, known only by their lengths, groups and common prefixes.

    Attributes:
        groups: The number of each sample's group, if samples must share batches.
        prefixes: The tokens that samples have in common, if they were compared.
        name_row: Says what the user calls a row, for the planner's errors.
        common: For each sample of an epoch without groups, how many of its leading tokens are those
            of the prefix that most samples have, if there is such a prefix.
        images: For each sample, where its images start and how many tokens they have, in the shape
            [samples, 2], if that is known and any sample has images.
    """

    spans: Spans
    groups: Ints | None
    settings: Settings
    prefixes: Prefixes | None = None
    name_row: Callable[[int], str | RowNumber] = RowNumber
    common: Ints | None = None
    images: Ints | None = None

    def __len__(self) -> int:
        return len(self.spans.lengths)

    @property
    def order(self) -> Ints | None:
        """The samples in the order in which the planner gets them, if that is another order."""
        return self.prefixes.order if self.prefixes and self.settings.share_prefixes else None

    @property
    def _has_common(self) -> bool:
        return self.common is not None and self.settings.share_prefixes

    @property
    def _has_images(self) -> bool:
        is_whole = self.settings.layout == "packed" and not self.settings.context_parallel
        return self.images is not None and is_whole

    @cached_property
    def arrays(self) -> list[Ints]:
        """The planner's input: the lengths, and then any groups, prefixes and images."""
        given = self.spans.lengths, self.groups, self.common if self._has_common else None
        arrays = [array for array in given if array is not None]
        images = [*self.images.T.copy()] if self.images is not None and self._has_images else []
        if self.prefixes is None or self.order is None:
            return arrays + images
        ordered = [array[self.order] for array in arrays + images]
        return [*ordered[: len(arrays)], self.prefixes.shared, *ordered[len(arrays) :]]

    @cached_property
    def kept_lengths(self) -> Ints:
        """The length of each sample, or of its first piece, or 0 if the sample is dropped.

        Raises:
            TooLongError: A sample or a group is too long, and the settings say to refuse it.
        """
        lengths = self.spans.lengths
        if self.groups is None and lengths.max(initial=0) <= self.settings.limit:
            return lengths
        kept = np.frombuffer(self.ask("kept").output, np.int32)
        return kept if self.order is None else kept[np.argsort(self.order)]

    @cached_property
    def sizes(self) -> Ints:
        """The tokens that each of ``kept_lengths`` takes up in a packed batch."""
        align = self.settings.align
        return self.kept_lengths if align == 1 else -(-self.kept_lengths // align) * align

    def facts(self) -> dict[str, Any]:
        """Return what ranks must agree on, apart from the settings."""
        return {
            "the number of rows": len(self),
            "the checksum of lengths": self.spans.checksum,
            "the checksum of groups": None if self.groups is None else checksum(self.groups),
        }

    def refuse_too_long(self) -> None:
        """Raise what planning would raise for samples that are too long, without planning."""
        if not self.kept_lengths.any():
            self.ask("step" if self.settings.is_one_step else "epoch")  # It says why none is left.

    def sample_numbers(self, examples: Iterable[int]) -> list[int]:
        """Choose a few samples to try a model on, and sort them from the shortest to the longest.

        They are the shortest, the longest, the longest that can share a batch, a few typical ones,
        and those of the examples that are not dropped.
        """
        sizes = self.sizes
        usable = np.flatnonzero(sizes)
        own = sizes[usable]
        typical = np.linspace(0, len(usable) - 1, _TYPICAL_SAMPLES).astype(int)
        shares_a_batch = np.where(own <= self.settings.max_tokens // 2, own, 0).argmax()
        chosen = usable[[own.argmin(), own.argmax(), shares_a_batch, *typical]].tolist()
        return sorted({*chosen, *(n for n in examples if sizes[n])}, key=lambda n: (sizes[n], n))

    def first(self, count: int) -> "Problem":
        """Return the problem of the first samples, which must be whole groups in group order."""
        prefixes = self.prefixes
        return replace(
            self,
            spans=Spans(self.spans.lengths[:count]),
            groups=None if self.groups is None else self.groups[:count],
            common=None if self.common is None else self.common[:count],
            images=None if self.images is None else self.images[:count],
            prefixes=prefixes and Prefixes(prefixes.order[:count], prefixes.shared[:count]),
        )

    def ask(
        self, call: str, options: Mapping[str, Any] = {}, more_arrays: Sequence[Ints] = ()
    ) -> Answer:
        """Put the problem to the planner, with any further options and arrays of the call."""
        shared = "HasPrefixes" if self.settings.is_one_step else "HasShared"
        inputs = {"HasGroups": self.groups is not None, shared: self.order is not None}
        inputs.update(HasCommon=self._has_common, HasImages=self._has_images)
        data = [array.data for array in (*self.arrays, *more_arrays)]
        kept = len(self) <= _MOST_ROWS_FOR_KEPT_PLANNER
        try:
            return ask(call, {**self.settings.options(), **inputs, **options}, data, kept=kept)
        except InputError as error:
            if self.settings.is_one_step and "too_long" in error.options:
                error = error.with_hint(_hint_without_too_long(error))
            raise error.with_row_names(self._name_planned_row) from None

    def _name_planned_row(self, number: int) -> str | RowNumber:
        """Say what the user calls the row that the planner knows by a number."""
        span = number if self.order is None else self.order[number]
        return self.name_row(int(self.spans.locate(np.array(span))[0]))


def _hint_without_too_long(error: InputError) -> str:
    """Return the fix for a caller that keeps every sample whole, and so has no ``too_long``."""
    if not isinstance(error, TooLongError):
        return "shorten the samples"
    divide = " set divide_groups," if "divide_groups" in error.options else ""
    return f"raise {error.option},{divide} or shorten the samples"

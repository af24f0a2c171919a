"""Packs samples into batches whose sizes suit the model, the device and its memory."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lockstep._errors import InexactError, InputError, TooLongError
from lockstep._integrations.steps.heads import Batch, Head, Row
from lockstep._integrations.steps.images import fetch, image_tokens, replace_stand_ins
from lockstep._integrations.steps.own_batches import memory_arguments
from lockstep._integrations.steps.samples import SAMPLE_COLUMN, Samples
from lockstep._memory import Group, MemoryPlan, size_text
from lockstep._model.images.examples import smallest_images
from lockstep._model.info import ModelInfo
from lockstep._model.segments import Indices
from lockstep._model.sizes import BatchSize, BatchSizes

# The size of a batch without gradients before anything has been measured. It fills a GPU with a
# small model, and needs less memory than training does on any batch that is worth running.
_UNMEASURED_TOKENS = 4096
# The layout is first checked on samples of these lengths, which fit in any memory.
_FIRST_LENGTHS = 24, 40
# The vision tower is measured again for an image that is this many times as large as the measured
# one, since the memory of its attention may grow faster than the image does. The second number is
# for a run without a limit of the user's. Neither was tuned.
_IMAGE_GROWTH, _IMAGE_GROWTH_WITHOUT_LIMIT = 1.25, 2


@dataclass(frozen=True)
class Limits:
    """The user's arguments that shape the packed batches."""

    max_tokens: int | None
    memory: int | None
    packing_kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class PackedBatches:
    """This rank's batches of some samples.

    Attributes:
        are_spread: Whether samples may lie on several ranks.
    """

    batches: list[Batch]
    are_spread: bool


class Packer:
    """Makes the packed batches of one run. All ranks must call its methods together.

    Attributes:
        plan: The sizes and the recomputation that memory allows, once they have been measured.
    """

    def __init__(self, trainer: Any, head: Head, limits: Limits) -> None:
        self._trainer, self._head, self._limits = trainer, head, limits
        self.plan: MemoryPlan | None = None
        self._longest = self._measured_image = 0
        self._checked_images: set[frozenset[str]] = set()

    def must_measure(self, samples: Samples) -> bool:
        """Report whether a step needs a new plan.

        The memory of attention may grow with the square of a sample's length. So the user's limit
        is certain to hold only for samples that are no longer than the plan expected.
        """
        is_limited = self._limits.memory is not None
        return self.plan is None or (is_limited and samples.lengths.max() > self._longest)

    def measure(self, samples: Samples, run: Callable[[Batch], None]) -> None:
        """Measure the model's memory and time, on batches that repeat the tokens of a step.

        Args:
            samples: The step's samples, with the longest that the run is expected to have.
            run: Runs the forward and backward passes of a batch, with a loss of no weight.
        """
        trainer, limits, ranks = self._trainer, self._limits, self._trainer.args.world_size
        tokens, self._measured_image = samples.text(), 0

        def rows(lengths: Any) -> list[Row]:
            parts = np.split(np.resize(tokens, sum(lengths)), np.cumsum(lengths)[:-1])
            return [{"input_ids": p, "labels": p, SAMPLE_COLUMN: n} for n, p in enumerate(parts)]

        self._longest = longest = int(samples.lengths.max())
        lengths = [min(length, longest) for length in _FIRST_LENGTHS]
        self._head.pack(rows(lengths), _one_size(sum(lengths)), None, **limits.packing_kwargs)
        self.plan = MemoryPlan.measure(
            run=lambda lengths: run(self._head.collate(rows(lengths))),
            longest=longest,
            step_tokens=math.ceil(samples.lengths.sum() / ranks),
            own_tokens=max(rows * width for rows, width in (call.shape for call in samples.calls)),
            max_tokens=limits.max_tokens,
            **memory_arguments(trainer),
        )
        # An optimizer treats a gradient of zeros differently from none.
        trainer.model_wrapped.zero_grad()

    def measure_images(self, samples: Samples, run: Callable[[Batch], None]) -> None:
        """Measure the vision tower on a step's largest image, unless one like it was measured."""
        sizes = {number: len(image.tokens) for number, image in samples.images.items()}
        growth = _IMAGE_GROWTH if self._limits.memory else _IMAGE_GROWTH_WITHOUT_LIMIT
        if max(sizes.values(), default=0) <= growth * self._measured_image:
            return
        assert self.plan
        self._check_images(samples)
        largest, trainer = max(sizes, key=sizes.__getitem__), self._trainer
        (row,) = self._rows_around(samples, [largest])
        self.plan = self.plan.with_images(
            ModelInfo(trainer.model).module, lambda: run(self._head.collate([row])), sizes[largest]
        )
        self._measured_image = sizes[largest]
        trainer.model_wrapped.zero_grad()

    def pack_for_training(
        self, samples: Samples, groups: Indices | None, must_fit: bool
    ) -> PackedBatches:
        """Like ``pack``, but leave room for the vision tower, and for the copies of shared keys.

        Batches shrink until those fit. If that is not enough, no prefix is shared.
        """
        assert self.plan
        packed, most = self.pack(samples, groups, must_fit), self.sizes.max_tokens
        if packed.are_spread:  # No smaller batch could hold the samples that were split.
            return packed
        lengths = samples.lengths
        least = lengths if groups is None else np.bincount(groups[samples.computed], lengths)
        while tokens := self.plan.tokens_beside_keys(
            packed.batches, int(least.max()), [*map(image_tokens, packed.batches)]
        ):
            if tokens >= most and samples.images:  # Without sharing, there would be more images.
                break
            if tokens >= most:
                return self.pack(samples, groups, must_fit, share_prefixes=False)
            packed, most = self.pack(samples, groups, must_fit, tokens), tokens
        return packed

    def pack(
        self,
        samples: Samples,
        groups: Indices | None = None,
        must_fit: bool = False,
        max_tokens: int | None = None,
        **options: Any,
    ) -> PackedBatches:
        """Return this rank's batches. What fits on no single rank is spread across the ranks.

        Args:
            groups: A number for each sample, which is equal for samples that must share a batch.
            must_fit: Whether exceeding the user's limit is an error. If not, the limit is raised.
            max_tokens: A limit on a batch that is lower than the plan's.
            **options: Further arguments of ``pack_step``.

        Raises:
            InputError: If a sample or a group exceeds the user's limit, and must not.
            InexactError: If the model would give other scores on packed batches.
        """
        rows, options = samples.rows(), {**self._limits.packing_kwargs, **options}
        sizes = self.sizes.up_to(max_tokens) if max_tokens else self.sizes
        if groups is not None:
            groups, options["divide_groups"] = groups[samples.computed], False
        can_spread = self._trainer.args.world_size > 1 and self._head.scores_labels
        if samples.images:
            self._check_images(samples)
            can_spread, options["layout"] = False, "packed"
        while True:
            try:
                batches = self._head.pack(rows, sizes, groups, **options)
                if samples.images:
                    replace_stand_ins(batches, samples.images, self._trainer.args.device)
                return PackedBatches(batches, bool(options.get("context_parallel")))
            except TooLongError as error:
                if can_spread and "context_parallel" not in options:
                    options["context_parallel"] = True
                else:
                    sizes = self._enlarged(sizes, error, int(samples.lengths.max()), must_fit)
            except InputError as error:
                # The numbers count the step's samples, and would be taken for the dataset's rows.
                renamed = error.with_row_names(lambda _: "a sample")
                if self._limits.max_tokens is None:  # The trainer itself accepts such samples.
                    raise InexactError(renamed.problem) from error
                raise renamed from None

    @property
    def sizes(self) -> BatchSizes:
        """The sizes that a batch may have."""
        unmeasured = self._limits.max_tokens or _UNMEASURED_TOKENS
        return self.plan.sizes if self.plan else _one_size(unmeasured)

    def recomputing(self, batch: Batch, are_spread: bool) -> AbstractContextManager[Any]:
        """Return the context for a batch's passes, in which as few layers as fit are recomputed."""
        assert self.plan
        computed = self._head.computed_tokens(batch)
        return self.plan.recomputing(batch, are_spread, computed, image_tokens(batch))

    def groups(self, batches: list[Batch]) -> list[Group]:
        """Return the groups in which an offloaded model runs some batches."""
        assert self.plan
        computed = [*map(self._head.computed_tokens, batches)]
        return self.plan.groups(batches, computed, [*map(image_tokens, batches)])

    def _check_images(self, samples: Samples) -> None:
        """Have the models checked on real images, so that no check runs on stand-ins.

        Raises:
            InexactError: If the models would give other scores on packed batches with images.
        """
        examples = smallest_images(samples.images.values())
        if (names := frozenset(examples[0].inputs)) in self._checked_images:
            return
        rows = self._rows_around(samples, [n for n, i in samples.images.items() if i in examples])
        size = _one_size(sum(len(row["input_ids"]) for row in rows) + sum(_FIRST_LENGTHS))
        self._head.pack(rows, size, None, **{**self._limits.packing_kwargs, "layout": "packed"})
        self._checked_images.add(names)

    def _rows_around(self, samples: Samples, numbers: list[int]) -> list[Row]:
        """Return the same rows on all ranks, each of which has one real image."""
        images = fetch(samples.images, numbers, self._trainer.args.device)
        return [samples.row_around(image) for image in images.values()]

    def _enlarged(
        self, sizes: BatchSizes, error: TooLongError, longest: int, must_fit: bool
    ) -> BatchSizes:
        """Return sizes that hold what did not fit, or raise an error if the user set the limit."""
        what, tokens = ("a pair", error.tokens) if error.is_group else ("a sample", longest)
        needed = math.ceil(sizes.max_tokens * max(tokens, error.tokens) / error.limit)
        memory, is_strict = self._limits.memory, self.plan and self.plan.is_strict
        if memory is None or self._limits.max_tokens == sizes.max_tokens:
            option, limit = "max_tokens", f"max_tokens={sizes.max_tokens:,}"
        else:
            option, limit = "memory", f"memory={size_text(memory)}"
        problem = f"{what} of {tokens:,} tokens exceeds the {error.limit:,} that fit in {limit}"
        hint = f"raise {option} or, for text, lower the config's max_length or use more ranks"
        if is_strict and must_fit:
            raise InputError(problem, hint, [option]) from error
        if is_strict and self._trainer.is_world_process_zero():
            warnings.warn(f"{problem}, so one batch exceeds that limit; {hint}", stacklevel=1)
        return replace(sizes, ranges=(*sizes.ranges, replace(sizes.ranges[-1], tokens=needed)))


def _one_size(tokens: int) -> BatchSizes:
    return BatchSizes((BatchSize(tokens),))

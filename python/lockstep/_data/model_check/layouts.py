"""Tries one layout after another on some models, from the fastest to the slowest."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist

from lockstep import _distributed
from lockstep._data.batches.collator import PackedCollator
from lockstep._data.batches.segmenting import Segmenting
from lockstep._data.model_check.choice import Choice
from lockstep._data.model_check.images import ImageCheck
from lockstep._data.model_check.segments import LABELS_BY_INDEX, SegmentCheck
from lockstep._data.rows.format import Format
from lockstep._data.rows.images import as_text, has_images, unpackable_attachment
from lockstep._data.rows.row import Row, Rows, attachments, truncator
from lockstep._data.settings import Layout
from lockstep._errors import InexactError
from lockstep._model.check.batches import UNSHIFTED, CheckInputs, Comparison, find_fault
from lockstep._model.check.compare import Fault
from lockstep._model.check.runner import BatchRunner, Collate
from lockstep._model.images.hooks import ImageHooks
from lockstep._model.info import ModelInfo
from lockstep._model.loss import Labels, LossHooks, SharedTokenLoss
from lockstep._model.mixers.hooks import layer_run_apart
from lockstep._model.mixers.search import find_mixers
from lockstep._model.sandbox import call_model

# The attention implementations that would score all pairs of tokens in a packed batch. Any other,
# such as flash attention, reads the samples' boundaries from the batch by itself.
_DENSE = "sdpa", "eager"


@dataclass
class Layouts:
    """Some models, and the batches that they are to be given.

    Attributes:
        rows: A few real rows, from the shortest to the longest.
        group: The ranks that decide together.
        budget: The most tokens in any batch.
        tokens: The most tokens that a packed batch will have, which may be less than the budget.
        one_sample: Whether a batch never holds more than one sample.
        shares: Whether prefixes are to be shared.
        farthest: The length of the longest sample, if samples are to be spread across ranks.
        with_images: What earlier checks with images have found. Those checks make up their own
            text, so they hold for samples and batches of any length.
    """

    models: list[ModelInfo]
    rows: list[Row]
    format: Format
    collate: Collate
    group: "dist.ProcessGroup | None"
    _: KW_ONLY
    budget: int
    tokens: int
    one_sample: bool
    shares: bool
    farthest: int | None
    with_images: dict[tuple[Any, ...], Fault | None]

    def choose(self, wanted: Layout | None) -> Choice:
        """Return a layout in which all the models pass the check, or raise an InexactError."""
        return self._with_segments(self._choose(wanted), checks=True)

    def one_by_one(self, error: InexactError) -> Choice:
        """Return the slowest choice, given the error with which all the others have failed."""
        reason = error.problem
        replace(self, one_sample=True, shares=False, farthest=None).choose("padded")
        return Choice("padded", reason, whole=reason, one_sample=True)

    def _choose(self, wanted: Layout | None) -> Choice:
        obstacle = None if wanted == "padded" else self._obstacle() or self._fault("packed")
        if wanted != "padded" and obstacle is None:
            names = " and ".join(dict.fromkeys(model.name for model in self.models))
            return Choice("packed", f"{names} gives each packed sample the outputs it has alone")
        if obstacle and wanted == "packed":
            own = "" if isinstance(self.collate, PackedCollator) else "leave out collate_fn, or "
            raise InexactError(
                f"batches cannot be packed, since {obstacle.cause}",
                f"{own}pass layout='padded'",
                ["layout"],
            )
        if fault := self._fault("padded"):
            raise InexactError(fault.cause, fault.hint, fault.options)
        return Choice("padded", obstacle.cause if obstacle else "that layout was asked for")

    def assume(self, wanted: Layout | None, is_checked_later: bool) -> Choice:
        """Return the layout that is likely to be exact, without running anything.

        Only a check finds a model's mixers, so a model that may have some is padded without one.
        So are rows with images.
        """
        stateful = [] if is_checked_later else [k for m in self.models for k in m.stateful_layers]
        if wanted:
            choice = Choice(wanted, "that layout was asked for")
        elif obstacle := self._obstacle():
            choice = Choice("padded", obstacle.cause)
        elif stateful:
            choice = Choice("padded", f"{stateful[0]} may carry state from sample to sample")
        elif self._image_rows and not is_checked_later:
            choice = Choice("padded", "only a check shows whether images can be packed")
        else:
            choice = Choice("packed", "the model has not been run, and nothing speaks against it")
        for model in self.models:
            self._prepare(model, choice.layout)
        if stateful and (self.shares or self.farthest):
            return replace(choice, whole=f"{stateful[0]} may carry state along the sequence")
        return self._with_segments(choice, checks=False)

    def _with_segments(self, choice: Choice, checks: bool) -> Choice:
        """Add any reason why samples must stay whole, if they are to lie in segments."""
        if not (self.shares or self.farthest):
            return choice
        if choice.layout == "padded":
            return replace(choice, whole=choice.reason)
        format = replace(self.format, layout="packed")
        check = SegmentCheck(Segmenting(self.collate), format, self.shares, self.farthest)
        for model in self.models:
            if checks and model.core:
                self._find_mixers(model)
            cause = self._against_segments(model)
            if not cause:
                undo = self._prepare_for_segments(model)
                if checks and (fault := self._fault_in_segments(model, check)):
                    undo()
                    cause = fault.cause
            if cause:
                return replace(choice, whole=f"{model.name} {cause}")
        return choice

    def _fault_in_segments(self, model: ModelInfo, check: SegmentCheck) -> Fault | None:
        inputs, agree = self._check_inputs("packed"), first_of_all_ranks(self.group)
        fault, hooks = find_fault(model, inputs, agree, check), LossHooks.of(model)
        if fault == LABELS_BY_INDEX and not hooks.scores_segments:
            hooks.scores_segments = True
            fault = find_fault(model, inputs, agree, check)
            hooks.scores_segments = not fault
        return fault or self._fault_with_images(model, shares=True)

    def _against_segments(self, model: ModelInfo) -> str | None:
        """Return any fault that a check might miss, since it is random or needs a long row."""
        if model.core is None:
            return "has an attention of its own"
        if self.farthest and (layer := layer_run_apart(model.backbone)):
            return f"runs {layer} on each sample apart, which must therefore be on one rank"
        if self.shares and not SharedTokenLoss.can_replace(model):
            return "has a loss of its own"
        if self.farthest and self._image_rows:
            return "is given images, which cannot be split across ranks"
        if self.farthest and getattr(model.config, "layerdrop", 0):
            return "skips layers at random, where other ranks would wait for its keys"
        if (self.farthest or 0) >= getattr(model.config, "floor_scale", np.inf):
            return "scales attention by the place in the batch"
        return None

    def _prepare_for_segments(self, model: ModelInfo) -> Callable[[], None]:
        if self.shares:
            SharedTokenLoss.install(model)
        return _allow(model, "takes_segments")

    def _obstacle(self) -> Fault | None:
        """Return what rules packing out before anything is run."""
        if self.format.labels is not Labels.NEXT:
            return Fault(f"{self.models[0].name} is not a causal language model")
        for row in self.rows:
            if name := unpackable_attachment(row, self.format):
                return Fault(f"rows have {name}, which cannot be packed")
        for model in self.models:
            told = model.takes_kwargs or "cu_seq_lens_q" in model.inputs
            if not told and model.attention in _DENSE:
                return Fault(f"{model.name} would score all pairs of tokens in a packed batch")
        return Fault("each holds one sample") if self.one_sample else None

    def _check_inputs(self, layout: Layout) -> CheckInputs:
        format, packed = replace(self.format, layout=layout), layout == "packed"
        return CheckInputs(
            [as_text(row, format) for row in self.rows] if packed else self.rows,
            truncator(format) if packed else lambda row, _: row,
            lambda rows: self.collate(Rows(rows, format)),
            self.tokens if packed else self.budget,
            packed,
            format.labels,
            format.align,
            single=self.one_sample,
        )

    def _fault(self, layout: Layout) -> Fault | None:
        inputs = self._check_inputs(layout)
        for model in self.models:
            undo = self._prepare(model, layout)
            if inputs.packed and model.core and (model.attention in _DENSE or self._image_rows):
                self._find_mixers(model)
            fault = find_fault(model, inputs, first_of_all_ranks(self.group))
            if fault == UNSHIFTED:
                LossHooks.of(model).shifts_labels = True
                fault = find_fault(model, inputs, first_of_all_ranks(self.group))
            if fault and inputs.packed and model.core and model.attention not in _DENSE:
                undo = _allow(model, "takes_samples")  # Lockstep's attention may yet be exact
                self._find_mixers(model)
                fault = find_fault(model, inputs, first_of_all_ranks(self.group))
            if not fault and inputs.packed and _attends_densely(model):
                fault = Fault("would score all pairs of tokens in a packed batch")
            if not fault and inputs.packed:
                fault = self._fault_with_images(model, shares=False)
            if fault:
                undo()
                return replace(fault, cause=f"{model.name} {fault.cause}")
        return None

    def _find_mixers(self, model: ModelInfo) -> None:
        """Search the model. If the search fails, the check that follows fails too, and says why."""

        def search(runner: BatchRunner, _: CheckInputs) -> Iterator[Comparison]:
            yield partial(find_mixers, runner.conditions, partial(call_model, model))

        find_fault(model, self._check_inputs("packed"), lambda _: None, search)

    @property
    def _image_rows(self) -> list[Row]:
        return [row for row in self.rows if has_images(row, self.format)]

    def _fault_with_images(self, model: ModelInfo, shares: bool) -> Fault | None:
        if not (rows := self._image_rows):
            return None
        key = model.circumstances, frozenset(attachments(rows[0], self.format)), shares
        if key not in self.with_images:
            check = ImageCheck(self.collate, replace(self.format, layout="packed"), rows, shares)
            agree = first_of_all_ranks(self.group)
            self.with_images[key] = find_fault(model, self._check_inputs("packed"), agree, check)
        return self.with_images[key]

    def _prepare(self, model: ModelInfo, layout: Layout) -> Callable[[], None]:
        """Give a layout Lockstep's attention if it needs that. Return a function to undo it."""
        is_needed = model.attention in _DENSE or self._image_rows
        if layout == "padded" or model.core is None or not is_needed:
            return lambda: None
        return _allow(model, "takes_samples")


def _attends_densely(model: ModelInfo) -> bool:
    """Report whether the layers have kept samples apart with masks that they made themselves."""
    if not (model.has_causal_attention and model.attention in _DENSE):
        return False
    from lockstep._model.attention.hooks import AttentionHooks  # which needs transformers

    return not AttentionHooks.of(model).was_used


def _allow(model: ModelInfo, batches: str) -> Callable[[], None]:
    """Give Lockstep's attention to a kind of batch. Return a function that takes it away again."""
    from lockstep._model.attention.hooks import AttentionHooks  # which needs transformers

    ImageHooks.install(model)  # On a bare backbone, the hook that is installed last runs first.
    hooks = AttentionHooks.of(model)
    before = getattr(hooks, batches)
    setattr(hooks, batches, True)
    return lambda: setattr(hooks, batches, before)


def first_of_all_ranks(group: "dist.ProcessGroup | None") -> Callable[[Fault | None], Fault | None]:
    """Return a function that turns this rank's fault into the first fault of any rank."""
    return lambda fault: next(filter(None, _distributed.gather(fault, group)), None)

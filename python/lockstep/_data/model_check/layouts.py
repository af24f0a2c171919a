"""Fits batches to a model: chooses their layout, checks it, and says what each batch weighs."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lockstep import _distributed
from lockstep._data.arrays import Ints
from lockstep._data.batches.collator import PackedCollator
from lockstep._data.batches.segmenting import Segmenting
from lockstep._data.model_check.segments import SegmentCheck
from lockstep._data.rows.format import Format, Layout
from lockstep._data.rows.read import Row, Rows, attachments, cut
from lockstep._data.sharing import WHOLE_SAMPLES
from lockstep._errors import InexactError
from lockstep._model.check.batches import UNSHIFTED, Trial, find_fault
from lockstep._model.check.compare import Fault
from lockstep._model.check.observer import Collate
from lockstep._model.cost import Cost
from lockstep._model.info import ModelInfo
from lockstep._model.loss import Labels, LossShare, SharedTokenLoss

Models = nn.Module | Sequence[nn.Module]

_TYPICAL_ROWS = 3
# The attention implementations that would score all pairs of tokens in a packed batch. Any other,
# such as flash attention, reads the samples' boundaries from the batch by itself.
_DENSE = "sdpa", "eager"

log = logging.getLogger("lockstep")


class _Required:
    def __repr__(self) -> str:
        return "required"


REQUIRED: Any = _Required()


def describe(model: Models | None, caller: str) -> list[ModelInfo]:
    """Return what is known of each model that was passed."""
    if model is REQUIRED:
        raise TypeError(
            f"{caller} needs to know the model, to give it batches that it trains on exactly\n"
            "hint: pass model=model, or model=None if you keep packed samples apart yourself"
        )
    models = [] if model is None else model if isinstance(model, list | tuple) else [model]
    return [ModelInfo(each) for each in models]


def cost_of(models: list[ModelInfo]) -> Cost | None:
    if not (models and models[0].core):
        return None
    # The model's own device says little, since it may be moved after the loader is made.
    return Cost.from_config(models[0].config, on_cpu=not torch.accelerator.is_available())


def telling_rows(lengths: Ints, budget: int, examples: Sequence[int] = ()) -> list[int]:
    """Choose rows to try a model on, from the shortest to the longest. Length 0 rules a row out."""
    usable = np.flatnonzero(lengths)
    sizes = lengths[usable]
    typical = np.linspace(0, len(usable) - 1, _TYPICAL_ROWS).astype(int)
    shares_a_batch = np.where(2 * sizes <= budget, sizes, 0).argmax()
    chosen = usable[[sizes.argmin(), sizes.argmax(), shares_a_batch, *typical]].tolist()
    return sorted({*chosen, *(n for n in examples if lengths[n])}, key=lambda n: (lengths[n], n))


@dataclass(frozen=True)
class Choice:
    layout: Layout
    reason: str
    whole: str | None = None  # why samples can be neither shared nor cut, if that was asked for
    single: bool = False  # whether each batch must hold only one sample

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the plan that the choice changes."""
        single = {"max_samples": 1} if self.single else {}
        return {"layout": self.layout, **(WHOLE_SAMPLES if self.whole else {}), **single}

    def __str__(self) -> str:
        if self.single:
            return f"each batch holds one sample, since {self.reason}"
        if self.whole == self.reason:
            return f"batches are {self.layout} and samples stay whole, since {self.reason}"
        whole = f"; samples stay whole, since {self.whole}" if self.whole else ""
        return f"batches are {self.layout}, since {self.reason}{whole}"

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Have the planner's refusal of whole samples say why they are whole."""
        try:
            yield
        except ValueError as error:
            if not self.whole:
                raise
            raise ValueError(f"samples must stay whole, since {self.whole}; {error}") from None


@dataclass
class Fitting:
    """Some models, and the batches that they are to be given.

    Attributes:
        rows: Those that ``telling_rows`` chose, as they are served.
        tokens: Those of all rows, which no packed batch can exceed.
        single: Whether a batch never holds more than one sample.
        group: The ranks that decide together.
        shares: Whether prefixes are to be shared.
        farthest: The length of the longest sample, if samples are to be cut.
    """

    models: list[ModelInfo]
    rows: list[Row]
    format: Format
    collate: Collate
    budget: int
    tokens: int
    single: bool
    group: "dist.ProcessGroup | None"
    shares: bool = False
    farthest: int | None = None

    def choose(self, wanted: Layout | None) -> Choice:
        """Return a layout in which all the models pass the check, or raise an InexactError."""
        return self._with_segments(self._choose(wanted), checks=True)

    def one_by_one(self, error: InexactError) -> Choice:
        """Return the slowest choice, for a model that has failed the others with an error."""
        reason = error.problem
        replace(self, single=True, shares=False, farthest=None).choose("padded")
        return Choice("padded", reason, whole=reason, single=True)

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
            raise InexactError(fault.cause, fault.hint)
        return Choice("padded", obstacle.cause if obstacle else "that layout was asked for")

    def assume(self, wanted: Layout | None) -> Choice:
        """Return the layout that is likely to be exact, without running anything."""
        if wanted:
            choice = Choice(wanted, "that layout was asked for")
        elif obstacle := self._obstacle():
            choice = Choice("padded", obstacle.cause)
        elif layers := [kind for model in self.models for kind in model.stateful_layers]:
            choice = Choice("padded", f"{layers[0]} may carry state from sample to sample")
        else:
            choice = Choice("packed", "the model has not been run, and nothing speaks against it")
        for model in self.models:
            self._prepare(model, choice.layout)
        return self._with_segments(choice, checks=False)

    def _with_segments(self, choice: Choice, checks: bool) -> Choice:
        """Add any reason why samples cannot be shared or cut, if they are to be."""
        if not (self.shares or self.farthest):
            return choice
        if choice.layout == "padded":
            return replace(choice, whole=choice.reason)
        format = replace(self.format, layout="packed")
        check = SegmentCheck(Segmenting(self.collate), format, self.shares, self.farthest)
        for model in self.models:
            cause = self._against_segments(model)
            if not cause:
                undo = self._prepare_for_segments(model)
                agree = first_of_all_ranks(self.group)
                if checks and (fault := find_fault(model, self._trial("packed"), agree, check)):
                    undo()
                    cause = fault.cause
            if cause:
                return replace(choice, whole=f"{model.name} {cause}")
        return choice

    def _against_segments(self, model: ModelInfo) -> str | None:
        """Return what no run within the budget, without random draws, would be sure to show."""
        if model.core is None:
            return "has an attention of its own"
        if model.stateful_layers:
            return f"carries state along the sequence, in {model.stateful_layers[0]}"
        if self.shares and not SharedTokenLoss.can_replace(model):
            return "has a loss of its own"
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
        if attached := [name for row in self.rows for name in attachments(row, self.format)]:
            return Fault(f"rows have {attached[0]}, which cannot be packed")
        for model in self.models:
            told = model.takes_any or "cu_seq_lens_q" in model.inputs
            if not told and model.attention in _DENSE:
                return Fault(f"{model.name} would score all pairs of tokens in a packed batch")
        return Fault("each holds one sample") if self.single else None

    def _trial(self, layout: Layout) -> Trial:
        format, packed = replace(self.format, layout=layout), layout == "packed"
        return Trial(
            self.rows,
            cutter(format) if packed else lambda row, _: row,
            lambda rows: self.collate(Rows(rows, format)),
            min(self.budget, self.tokens) if packed else self.budget,
            packed,
            format.labels,
            format.align,
            single=self.single,
        )

    def _fault(self, layout: Layout) -> Fault | None:
        trial = self._trial(layout)
        for model in self.models:
            undo = self._prepare(model, layout)
            fault = find_fault(model, trial, first_of_all_ranks(self.group))
            if fault == UNSHIFTED:
                LossShare.of(model).shifts_labels = True
                fault = find_fault(model, trial, first_of_all_ranks(self.group))
            if fault and trial.packed and model.core and model.attention not in _DENSE:
                undo = _allow(model, "takes_samples")  # Lockstep's attention may yet be exact
                fault = find_fault(model, trial, first_of_all_ranks(self.group))
            if not fault and trial.packed and _attends_densely(model):
                fault = Fault("would score all pairs of tokens in a packed batch")
            if fault:
                undo()
                return replace(fault, cause=f"{model.name} {fault.cause}")
        return None

    def _prepare(self, model: ModelInfo, layout: Layout) -> Callable[[], None]:
        """Install the hooks. Return a function that turns off an attention that fails the check."""
        LossShare.of(model).labels = self.format.labels
        if layout == "padded" or model.core is None or model.attention not in _DENSE:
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

    hooks = AttentionHooks.of(model)
    before = getattr(hooks, batches)
    setattr(hooks, batches, True)
    return lambda: setattr(hooks, batches, before)


def first_of_all_ranks(group: "dist.ProcessGroup | None") -> Callable[[Fault | None], Fault | None]:
    return lambda fault: next(filter(None, _distributed.gather(fault, group)), None)


def cutter(format: Format) -> Callable[[Row, int], Row]:
    return lambda row, tokens: cut(row, 0, tokens, "a row", format)


def announce(choice: Choice | None, unused: Sequence[str]) -> None:
    """Say in one line how batches are laid out, and which columns are not in them."""
    columns = unused and f"columns not used: {', '.join(map(repr, unused))}"
    if parts := [str(part) for part in (choice, columns) if part]:
        log.warning("lockstep: %s", "; ".join(parts))


def mark(batch: Any, share: Tensor, filler: bool, samples: int) -> None:
    """Add the keys that say what part of its step a batch is."""
    batch["loss_share"] = share
    batch["is_filler"] = filler
    batch["num_samples_in_step"] = torch.tensor(samples)
    if "seq_idx" not in batch and "attention_mask" in batch:  # so that it serves both layouts
        lines, width = batch["input_ids"].shape
        batch["seq_idx"] = torch.arange(lines, dtype=torch.int32)[:, None].repeat(1, width)

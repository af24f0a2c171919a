"""Checks that the batches of a layout give each sample what it would get alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep._model.check.compare import (
    ATTEMPTS,
    WITNESS_TOKENS,
    Fault,
    NoOutputsError,
    Pair,
    UnreadableError,
    in_one_line,
    leaks,
    same_gradient,
    same_value,
    weighed_sum,
    wrong_outputs,
)
from lockstep._model.check.conditions import Measured
from lockstep._model.check.observer import Batch, Collate, Observer, Row, Span
from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, Labels
from lockstep._model.sandbox import as_in_training

# The most tokens in a sample that runs without Lockstep's attention, where memory grows with the
# square of its length: eager attention holds every pair's score, and a window takes a dense mask.
LONGEST_EAGER, _LONGEST_MASKED = 4096, 8192
_LOSS_TOKENS = 24


@dataclass(frozen=True)
class Trial:
    """What to try a model on.

    Attributes:
        rows: A few real rows, from the shortest to the longest.
        cut: Returns a row's first tokens, or all of a row that cannot be cut.
        marked: Whether batches are marked as a loader's, for the model's hooks.
        single: Whether a batch never holds more than one sample.
    """

    rows: list[Row]
    cut: Callable[[Row, int], Row]
    collate: Collate
    budget: int
    packed: bool
    labels: Labels = Labels.NEXT
    align: int = 1
    marked: bool = True
    single: bool = False

    def size(self, row: Row) -> int:
        return -(-len(row["input_ids"]) // self.align) * self.align


Check = Callable[[], Fault | None]


def find_fault(
    model: ModelInfo,
    trial: Trial,
    agree: Callable[[Fault | None], Fault | None],
    checks: Callable[[Observer, Trial], Iterator[Check]] | None = None,
) -> Fault | None:
    """Return the first fault that the model shows in training mode, and leave no trace.

    ``agree`` turns this rank's verdict into that of all ranks, so that those of a sharded model
    make the same calls.
    """
    observer = Observer(model, trial.collate, trial.labels, trial.marked)
    # Under inference mode the batches could not be differentiated.
    with torch.inference_mode(False), as_in_training(model), observer.conditions.applied():
        for check in (checks or _checks)(observer, trial):
            for attempt in range(ATTEMPTS):
                observer.conditions.salt = 2 * attempt
                if not (fault := agree(_run(check, "packed" if trial.packed else "padded"))):
                    break
            else:
                return fault
    return None


def _run(check: Check, batches: str) -> Fault | None:
    try:
        return check()
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(f"{error}\nhint: lower max_tokens") from error
    except UnreadableError as error:
        hint = "leave out collate_fn, or have it call lockstep.PackedCollator and add to its batch"
        return Fault(f"cannot be checked: {error}", hint)
    except NoOutputsError:
        cause = "cannot be checked: its outputs are constant or not finite"
        return Fault(cause, "load its weights first")
    except Exception as error:
        hint = "check that the model runs on these rows, with the tokens and inputs that they have"
        return Fault(f"cannot run {batches} batches ({in_one_line(error)})", hint)


def _checks(observer: Observer, trial: Trial) -> Iterator[Check]:
    """Yield the checks, cheapest first."""
    shortest, *_, longest = trial.rows * 2
    compare = partial(partial, check_outputs, observer, trial)
    if trial.packed:
        yield partial(_check_leaks, observer, trial)
        limit = _longest_alone(observer.model) or trial.budget
        short = trial.cut(shortest, limit)
        long = trial.cut(longest, _floor(trial.budget - trial.size(short), trial.align))
        if not len(long["input_ids"]):
            yield compare([short], [0])
        elif trial.size(long) <= limit:
            yield compare([short, long], [0, 1])
        else:
            yield compare([short, long], [0])
            yield compare([short, trial.cut(long, limit)], [1])
        yield compare(*_full_line(trial))
    elif not trial.single:
        rows = _rectangle(trial)
        yield compare(rows, range(len(rows)))
    yield partial(_check_loss, observer, trial)


def _longest_alone(model: ModelInfo) -> int | None:
    """Return the most tokens that a sample may have when it runs in the model's own attention."""
    if model.attention == "eager":
        return LONGEST_EAGER
    windows = (getattr(model.config, n, None) for n in ("sliding_window", "attention_chunk_size"))
    return _LONGEST_MASKED if model.attention == "sdpa" and any(windows) else None


def _floor(tokens: int, align: int) -> int:
    return max(tokens, 0) // align * align


def _full_line(trial: Trial) -> tuple[list[Row], list[int]]:
    """Fill the budget, with the same few rows at both ends. Return the rows, and those ends."""
    share = max(_floor(trial.budget // 2 // len(trial.rows), trial.align), 1)
    ends = [trial.cut(row, min(share, LONGEST_EAGER)) for row in trial.rows]
    middle, room = [], trial.budget - 2 * sum(map(trial.size, ends))
    while tokens := _floor(room, trial.align):
        middle.append(trial.cut(trial.rows[-1], tokens))
        room -= trial.size(middle[-1])
    rows = [*ends, *middle, *ends]
    return rows, [*range(len(ends)), *range(len(rows) - len(ends), len(rows))]


def _rectangle(trial: Trial) -> list[Row]:
    """Return the longest row that can share a batch, with as many of the shortest as fit."""
    *rest, widest = [r for r in trial.rows if 2 * trial.size(r) <= trial.budget] or trial.rows[:1]
    return [*rest[: trial.budget // trial.size(widest) - 1], widest]


def _check_leaks(observer: Observer, trial: Trial) -> Fault | None:
    template, batches = trial.cut(trial.rows[-1], WITNESS_TOKENS), []

    def run(samples: list[Any]) -> list[Tensor]:
        batch, spans = observer.collate([{**template, "input_ids": s} for s in samples], True)
        batches.append(batch)
        return observer.outputs(batch, spans)

    found = leaks(observer.conditions, run, len(template["input_ids"]))
    return _leak(observer.model, batches[0]) if found else None


def check_outputs(
    observer: Observer, trial: Trial, rows: list[Row], looked_at: Sequence[int]
) -> Fault | None:
    """Compare some samples' outputs in a batch with their outputs alone."""
    batch, spans = observer.collate(rows, trial.packed)
    singles = [observer.alone(rows[i], batch, spans[i], trial.packed) for i in looked_at]

    def run() -> list[Pair]:
        known: dict[tuple[int, bytes], Tensor] = {}
        together, pairs = observer.outputs(batch, [spans[i] for i in looked_at]), []
        for i, single, outputs in zip(looked_at, singles, together, strict=True):
            key = id(rows[i]), single["input_ids"].cpu().numpy().tobytes()
            if key not in known:
                (known[key],) = observer.outputs(single, [Span(0, 0, spans[i].size)])
            pairs.append((outputs[: len(known[key])], known[key]))  # a decoder's go on further
        return pairs

    wrong = wrong_outputs(observer.conditions, run)
    return _difference(observer.model, trial, wrong) if any(wrong) else None


def _check_loss(observer: Observer, trial: Trial) -> Fault | None:
    """Check that a batch's loss and gradient are its samples' sums, over a larger step's labels."""
    tokens = max(min(trial.budget // 6, _LOSS_TOKENS), 2)
    first, second, *_ = trial.rows * 2
    rows = [trial.cut(first, tokens), trial.cut(trial.rows[-1], 3 * tokens)]
    if trial.size(rows[1]) > 3 * tokens + trial.align:  # it could not be cut
        rows[1] = second
    if trial.single or (not trial.packed and 2 * trial.size(rows[1]) > max(trial.budget, 12)):
        rows.pop()
    if trial.labels is Labels.NEXT:  # a row's own labels may all lie beyond the cut
        rows = [{**row, "labels": _some_labels(row)} for row in rows]

    batch, spans = observer.collate(rows, trial.packed)
    count = observer.labels.count
    if "labels" not in batch or not (total := 3 * int(count(batch))):
        return None
    if (loss := observer.loss(batch, total)) is None:
        return None
    has_other_parts = observer.has_other_losses

    singles = (observer.alone(r, batch, s, trial.packed) for r, s in zip(rows, spans, strict=True))
    counted = [(single, int(count(single))) for single in singles]
    if (
        trial.labels is Labels.NEXT
        and observer.model.core
        and observer.predicts_in_place(counted[-1][0])
    ):
        return UNSHIFTED

    def of_samples() -> Measured:
        return weighed_sum((observer.loss(single, None), n / total) for single, n in counted if n)

    # A loss such as a router's belongs to the batch, and has no value for a sample alone. It must
    # still be counted once, however the labels are divided among batches.
    def of_parts() -> Measured:
        parts = ({**batch, "labels": some} for some in _divide(batch))
        return weighed_sum((observer.loss(part, total), 1) for part in parts)

    divisible, has_value = has_other_parts and trial.labels is not Labels.SAMPLE, False
    for explanation in (of_samples, of_parts)[: 1 + divisible]:
        if same_value(observer.conditions, loss, want := explanation()):
            has_value = True
            if same_gradient(observer.conditions, loss, want, explanation):
                return None
    if has_value:
        cause = "gives a sample another gradient when it shares a batch"
        return Fault(cause, "pass max_samples=1" if trial.marked else _LET_IT_PAD)
    return Fault(
        "does not return the batch's summed loss over num_items_in_batch",
        "pass max_samples=1, or compute the loss yourself and pass model=None"
        if trial.marked
        else "pass it to PackedLoader as model, which weighs its loss",
    )


def _some_labels(row: Row) -> Any:
    labelled = (row["labels"][1:] != IGNORE_INDEX).any()
    return row["labels"] if labelled else row["input_ids"]


def _divide(batch: Batch) -> list[Tensor]:
    """Divide a batch's labels into a third and the rest."""
    labels = batch["labels"]
    numbers = (labels != IGNORE_INDEX).flatten().cumsum(0).view_as(labels)
    early = numbers <= numbers.max() // 3
    return [labels.masked_fill(part, IGNORE_INDEX) for part in (early, ~early)]


UNSHIFTED = Fault(
    "does not shift its labels, and so would learn to copy its input",
    "pass it to PackedLoader as model, which shifts them",
)
_LET_IT_PAD = "pass it to PackedLoader as model, which pads where it cannot pack"


def _leak(model: ModelInfo, batch: Mapping[str, Any]) -> Fault:
    mask, hint = batch.get("attention_mask"), _LET_IT_PAD
    if mask is not None and mask.ndim == 2:
        cause, hint = "a 2-D attention_mask hides the samples' boundaries", "leave it out"
    elif batch.get("position_ids") is None:
        cause, hint = "the batch has no position_ids", "add them, restarting at 0 for each sample"
    elif batch.get("use_cache", getattr(model.config, "use_cache", False)):
        cause, hint = "with a cache, the samples' boundaries are ignored", "pass use_cache=False"
    elif layers := ", ".join(model.stateful_layers):
        cause = f"layers that carry state along the sequence ({layers}) ignore seq_idx"
    else:
        name = model.attention or "own"
        cause = f"its {name} attention ignores the boundaries in position_ids and cu_seq_lens_q"
    return Fault(f"lets packed samples see each other: {cause}", hint)


def _difference(model: ModelInfo, trial: Trial, wrong: list[bool]) -> Fault:
    if limit := model.rope_limit:
        return Fault(
            "chooses its rotary frequencies by the longest sample in a batch",
            f"keep samples within max_length={limit}, or pass max_samples=1",
        )
    if not trial.packed:
        return Fault(
            "gives a sample other outputs when it is padded",
            "pass max_samples=1, so that no sample is padded",
        )
    cause = "" if wrong[0] else ": its positions do not restart, or its place in the batch matters"
    return Fault(f"gives a sample other outputs when it is packed{cause}", _LET_IT_PAD)

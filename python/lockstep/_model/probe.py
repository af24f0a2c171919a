"""Proves, by running a model, that a layout gives each sample what it would get alone.

Differences are never quite zero, and in a mixture of experts a rounding can flip a router's
choice and change a token a great deal. So every check measures the noise that it must allow
for, looks at many tokens, and finds a fault only if it shows under every one of several salts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, Labels
from lockstep._model.observer import RUN, Batch, Collate, Observer, Row, Span, UnreadableError
from lockstep._model.sandbox import awake, untouched

_ATTEMPTS = 3
_MARGIN = 3  # how many times the noise a difference must be
_ALIKE = 0.2  # the cosine from which two errors have a common cause
_WITNESSES, _WITNESS_TOKENS = 5, 4  # in the check for leaks
LONGEST_EAGER = 4096  # beyond which a sample alone may not fit, as eager attention holds all pairs
_LOSS_TOKENS = 24
PLAIN_TOKENS = 1000  # those for images and audio lie higher


@dataclass(frozen=True)
class Fault:
    """Why a layout would train a model wrongly. ``cause`` follows the model's name."""

    cause: str
    hint: str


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
    """Return the first fault, if any. Weights, gradients, modes and random state are kept.

    ``agree`` turns this rank's verdict into that of all ranks, so that those of a sharded model
    make the same calls.
    """
    observer = Observer(model, trial.collate, trial.labels, trial.marked)
    with (
        untouched(model, training=False),
        awake(model),
        observer.watching(),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        for check in (checks or _checks)(observer, trial):
            for attempt in range(_ATTEMPTS):
                observer.salt = 2 * attempt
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
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        hint = "check that the model runs on these rows, with the tokens and inputs that they have"
        return Fault(f"cannot run {batches} batches ({type(error).__name__}: {first_line})", hint)


def _checks(observer: Observer, trial: Trial) -> Iterator[Check]:
    """Yield the checks, cheapest first."""
    shortest, *_, longest = trial.rows * 2
    compare = partial(partial, check_outputs, observer, trial)
    if trial.packed:
        yield partial(_check_leaks, observer, trial)
        long = trial.cut(longest, _floor(trial.budget - trial.size(shortest), trial.align))
        rows = [shortest, long] if len(long["input_ids"]) else [longest]
        too_big = observer.model.attention == "eager" and trial.size(rows[-1]) > LONGEST_EAGER
        yield compare(rows, range(len(rows) - too_big))
        yield compare(*_full_line(trial))
    elif not trial.single:
        rows = _rectangle(trial)
        yield compare(rows, range(len(rows)))
    yield partial(_check_loss, observer, trial)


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
    """Change some samples of a batch, and see whether the samples right after them change.

    Both runs have the same shapes, so this finds leaks that are far smaller than rounding. What
    rounding is left shows in the samples at the front, which have only later ones to be moved by.
    """
    template = trial.cut(trial.rows[-1], _WITNESS_TOKENS)
    vocabulary = min(observer.model.embedding.num_embeddings, PLAIN_TOKENS)
    shape = 3, _WITNESSES, len(template["input_ids"])
    draws = np.random.default_rng(observer.salt).integers(vocabulary, size=shape)
    witnesses, *neighbours = ([{**template, "input_ids": ids} for ids in draw] for draw in draws)

    runs = []
    for others in neighbours:
        rows = witnesses + [row for pair in zip(others, witnesses, strict=True) for row in pair]
        batch, spans = observer.collate(rows, packed=True)
        runs.append(observer.outputs(batch, spans[:_WITNESSES] + spans[_WITNESSES + 1 :: 2]))
    scale = float(torch.cat(runs[0]).std(dim=0).norm())
    if not 0 < scale < float("inf"):
        return _NO_OUTPUTS
    changes = [float((a - b).norm(dim=-1).max()) for a, b in zip(*runs, strict=True)]
    front, behind = changes[:_WITNESSES], sorted(changes[_WITNESSES:])
    if behind[1] > _MARGIN * max(front) + 1e-5 * scale:
        return _leak(observer.model, batch)
    return None


def check_outputs(
    observer: Observer, trial: Trial, rows: list[Row], looked_at: Sequence[int]
) -> Fault | None:
    """Compare some samples' outputs in a batch with their outputs alone, under two salts."""
    batch, spans = observer.collate(rows, trial.packed)
    if not looked_at:
        return None
    known: dict[tuple[int, bytes], Tensor] = {}
    errors = []
    together = observer.twice(batch, [spans[i] for i in looked_at])
    for i, outputs in zip(looked_at, together, strict=True):
        single = observer.alone(rows[i], batch, spans[i], trial.packed)
        key = id(rows[i]), single["input_ids"].cpu().numpy().tobytes()
        if key not in known:
            (known[key],) = observer.twice(single, [Span(0, 0, spans[i].stop - spans[i].start)])
        errors.append(outputs[:, : known[key].shape[1]] - known[key])  # a decoder's go on further

    alone = torch.cat(list(known.values()), dim=1)
    if not alone.isfinite().all():
        return _NO_OUTPUTS
    wrong = judge(errors, alone, observer.precision)
    return _difference(observer.model, trial, wrong) if any(wrong) else None


def judge(errors: list[Tensor], alone: Tensor, precision: float) -> list[bool]:
    """Report which samples' errors are faults, given outputs of samples alone under both salts."""
    noise = (alone[0] - alone[1]).norm(dim=-1) + precision / 4 * alone[0].norm(dim=-1).mean()
    return [any(_is_no_chance(run, noise) for run in error.split(RUN, dim=1)) for error in errors]


def _is_no_chance(error: Tensor, noise: Tensor) -> bool:
    """Judge the errors of a run of tokens, by salt, token and feature.

    A small error is a fault too if it points the same way under both salts, as rounding does not.
    """
    size = error.norm(dim=-1).amin(dim=0).median()
    if not size <= _MARGIN * noise.quantile(0.9):
        return True
    likeness = torch.cosine_similarity(error[0], error[1], dim=-1).median()
    return bool(error.shape[1] == RUN and likeness > _ALIKE and size > noise.median() / 4)


def _check_loss(observer: Observer, trial: Trial) -> Fault | None:
    """Check that a batch's loss is its samples' summed loss over the labels of a larger step."""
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
    loss, has_other_parts = observer.loss(batch, total)
    if loss is None:
        return None

    def explains(parts: list[float]) -> bool:
        return abs(sum(parts) - loss) <= 5 * observer.precision * abs(loss)

    singles = (observer.alone(r, batch, s, trial.packed) for r, s in zip(rows, spans, strict=True))
    counted = [(single, int(count(single))) for single in singles]
    if (
        trial.labels is Labels.NEXT
        and observer.model.core
        and observer.predicts_in_place(counted[-1][0])
    ):
        return UNSHIFTED
    if explains([(observer.loss(s, None)[0] or 0) * n / total for s, n in counted if n]):
        return None
    # A loss such as a router's belongs to the batch, and has no value for a sample alone. It must
    # still be counted once, however the labels are divided among batches.
    if has_other_parts and trial.labels is not Labels.SAMPLE:
        parts = [observer.loss({**batch, "labels": some}, total)[0] for some in _divide(batch)]
        if explains([part or 0 for part in parts]):
            return None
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
_NO_OUTPUTS = Fault(
    "cannot be checked: its outputs are constant or not finite", "load its weights first"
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
    rope = [getattr(model.config, name, None) for name in ("rope_parameters", "rope_scaling")]
    if any(kind in str(rope) for kind in ("longrope", "dynamic")):
        limit = getattr(model.config, "original_max_position_embeddings", None) or model.context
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

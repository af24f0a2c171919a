"""Checks that a layout of batches gives each sample the outputs and gradient that it has alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep._errors import in_one_line
from lockstep._model.check.compare import (
    ATTEMPTS,
    LEAK_SAMPLE_TOKENS,
    Fault,
    NoOutputsError,
    OutputPair,
    UnreadableError,
    leaks,
    same_gradient,
    same_value,
    weighted_sum,
    wrong_outputs,
)
from lockstep._model.check.conditions import MeasuredLoss
from lockstep._model.check.runner import Batch, BatchRunner, Collate, Row, SampleLocation
from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, Labels
from lockstep._model.sandbox import as_in_training

# A sample that runs alone gets the model's own attention, whose memory may grow with the square of
# the length. These are the longest samples that a check runs in eager attention, which keeps every
# pair's score, and in sdpa with a window, which takes a dense mask.
LONGEST_EAGER, _LONGEST_MASKED = 4096, 8192
# The check of the loss has a short sample, whose length lies between these limits, and a long one.
_SHORTEST_FOR_LOSS, _LONGEST_FOR_LOSS = 2, 24
# The long sample has this many times the short one's tokens, so that a mean over the two samples
# differs clearly from a mean over their labels.
_LENGTH_RATIO = 3
# The check pretends that the step has this many times the batch's labels.
_BATCHES_IN_STEP = 3

UNSHIFTED = Fault(
    "does not shift its labels, and so would learn to copy its input",
    "pass it to PackedLoader as model, which shifts them",
)
_LET_THE_LOADER_PAD = "pass it to PackedLoader as model, which pads where it cannot pack"


@dataclass(frozen=True)
class CheckInputs:
    """The rows on which a model is checked, and how they are made into batches.

    Attributes:
        rows: A few real rows, from the shortest to the longest.
        truncate: A function that returns a row's first tokens, or the whole row if the row cannot
            be truncated.
        collate: The function that makes a batch of some rows.
        max_tokens: The most tokens in a batch.
        packed: Whether the batches are packed. Otherwise they are padded.
        labels: What the model's labels belong to.
        align: The number to a multiple of which the collator pads each sample's length.
        from_loader: Whether the batches will come from Lockstep's loader, and get its hooks.
        single: Whether a batch never holds more than one sample.
    """

    rows: list[Row]
    truncate: Callable[[Row, int], Row]
    collate: Collate
    max_tokens: int
    packed: bool
    labels: Labels = Labels.NEXT
    align: int = 1
    from_loader: bool = True
    single: bool = False

    def size(self, row: Row) -> int:
        """Return how many tokens a row takes up in a batch."""
        return -(-len(row["input_ids"]) // self.align) * self.align

    def longest_within(self, tokens: int) -> int:
        """Return the length of the longest row that takes up at most this many tokens."""
        return max(tokens, 0) // self.align * self.align


# A function that runs the model to look for one kind of fault.
Comparison = Callable[[], Fault | None]


def find_fault(
    model: ModelInfo,
    inputs: CheckInputs,
    agree: Callable[[Fault | None], Fault | None],
    comparisons: Callable[[BatchRunner, CheckInputs], Iterator[Comparison]] | None = None,
) -> Fault | None:
    """Return the first fault that a model shows in training mode, and leave the model as it was.

    Args:
        agree: A function that turns this rank's result into one result for all ranks, so that the
            ranks of a sharded model go on to make the same calls.
        comparisons: A function that yields the comparisons to make, in place of the usual ones.
    """
    runner = BatchRunner(model, inputs.collate, inputs.labels, inputs.from_loader)
    # Batches that were made under inference mode could not be differentiated.
    with torch.inference_mode(False), as_in_training(model), runner.conditions.applied():
        for comparison in (comparisons or _usual_comparisons)(runner, inputs):
            for attempt in range(ATTEMPTS):
                runner.conditions.begin_attempt(attempt)
                if not (fault := agree(_run(comparison, "packed" if inputs.packed else "padded"))):
                    break
            else:
                return fault
    return None


def _run(comparison: Comparison, layout: str) -> Fault | None:
    """Run a comparison, and turn any error but a lack of memory into a fault."""
    try:
        return comparison()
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
        return Fault(f"cannot run {layout} batches ({in_one_line(error)})", hint)


def _usual_comparisons(runner: BatchRunner, inputs: CheckInputs) -> Iterator[Comparison]:
    """Yield the comparisons for a layout, with the cheapest first."""
    if inputs.packed:
        yield partial(_check_leaks, runner, inputs)
        for rows, compared in _packed_batches(runner.model, inputs):
            yield partial(check_outputs, runner, inputs, rows, compared)
    elif not inputs.single:
        rows = _padded_batch(inputs)
        yield partial(check_outputs, runner, inputs, rows, range(len(rows)))
    yield partial(_check_loss, runner, inputs)


def _packed_batches(model: ModelInfo, inputs: CheckInputs) -> Iterator[tuple[list[Row], list[int]]]:
    """Yield the rows of each packed batch to check, with the numbers of the rows to compare."""
    limit = _longest_alone(model) or inputs.max_tokens
    short = inputs.truncate(inputs.rows[0], limit)
    long = inputs.truncate(
        inputs.rows[-1], inputs.longest_within(inputs.max_tokens - inputs.size(short))
    )
    if not len(long["input_ids"]):
        yield [short], [0]
    elif inputs.size(long) <= limit:
        yield [short, long], [0, 1]
    else:
        yield [short, long], [0]
        yield [short, inputs.truncate(long, limit)], [1]
    yield _full_batch(inputs)


def _longest_alone(model: ModelInfo) -> int | None:
    """Return the most tokens that a sample may have when it runs in the model's own attention."""
    if model.attention == "eager":
        return LONGEST_EAGER
    windows = (getattr(model.config, n, None) for n in ("sliding_window", "attention_chunk_size"))
    return _LONGEST_MASKED if model.attention == "sdpa" and any(windows) else None


def _full_batch(inputs: CheckInputs) -> tuple[list[Row], list[int]]:
    """Fill a packed row, with the same few samples at both ends. Only those are compared."""
    length = max(inputs.longest_within(inputs.max_tokens // 2 // len(inputs.rows)), 1)
    ends = [inputs.truncate(row, min(length, LONGEST_EAGER)) for row in inputs.rows]
    middle, free = [], inputs.max_tokens - 2 * sum(map(inputs.size, ends))
    while tokens := inputs.longest_within(free):
        middle.append(inputs.truncate(inputs.rows[-1], tokens))
        free -= inputs.size(middle[-1])
    rows = [*ends, *middle, *ends]
    return rows, [*range(len(ends)), *range(len(rows) - len(ends), len(rows))]


def _padded_batch(inputs: CheckInputs) -> list[Row]:
    """Return the longest row that can share a padded batch, after as many short rows as fit."""
    can_share = [row for row in inputs.rows if 2 * inputs.size(row) <= inputs.max_tokens]
    *shorter, widest = can_share or inputs.rows[:1]
    return [*shorter[: inputs.max_tokens // inputs.size(widest) - 1], widest]


def _check_leaks(runner: BatchRunner, inputs: CheckInputs) -> Fault | None:
    template, batches = inputs.truncate(inputs.rows[-1], LEAK_SAMPLE_TOKENS), []

    def run(samples: list[Any]) -> list[Tensor]:
        rows = [{**template, "input_ids": sample} for sample in samples]
        batch, locations = runner.collate(rows, packed=True)
        batches.append(batch)
        return runner.outputs(batch, locations)

    found = leaks(runner.conditions, run, len(template["input_ids"]))
    return _explain_leak(runner.model, batches[0]) if found else None


def check_outputs(
    runner: BatchRunner, inputs: CheckInputs, rows: list[Row], compared: Sequence[int]
) -> Fault | None:
    """Put some rows in one batch, and compare the outputs of a few with their outputs alone."""
    batch, locations = runner.collate(rows, inputs.packed)
    singles = [runner.alone(rows[i], batch, locations[i], inputs.packed) for i in compared]

    def run() -> list[OutputPair]:
        alone: dict[tuple[int, bytes], Tensor] = {}  # A row that occurs twice runs alone only once.
        together, pairs = runner.outputs(batch, [locations[i] for i in compared]), []
        for i, single, outputs in zip(compared, singles, together, strict=True):
            key = id(rows[i]), single["input_ids"].cpu().numpy().tobytes()
            if key not in alone:
                (alone[key],) = runner.outputs(single, [SampleLocation(0, 0, locations[i].size)])
            # An encoder-decoder's outputs in the batch continue into the padding of its labels.
            pairs.append((outputs[: len(alone[key])], alone[key]))
        return pairs

    wrong = wrong_outputs(runner.conditions, run)
    return _explain_wrong_outputs(runner.model, inputs, wrong) if any(wrong) else None


def _check_loss(runner: BatchRunner, inputs: CheckInputs) -> Fault | None:
    """Check that a batch's loss is its samples' summed loss, divided by the labels of its step."""
    rows = _rows_for_loss(inputs)
    batch, locations = runner.collate(rows, inputs.packed)
    count = runner.labels.count
    if "labels" not in batch or not (total := _BATCHES_IN_STEP * int(count(batch))):
        return None
    if (loss := runner.loss(batch, total)) is None:
        return None
    has_other_losses = runner.has_other_losses

    located = zip(rows, locations, strict=True)
    singles = [runner.alone(row, batch, location, inputs.packed) for row, location in located]
    must_shift = inputs.labels is Labels.NEXT and runner.model.core
    if must_shift and runner.leaves_labels_unshifted(singles[-1]):
        return UNSHIFTED

    def sum_over_samples() -> MeasuredLoss:
        counted = ((single, int(count(single))) for single in singles)
        return weighted_sum((runner.loss(single, None), n / total) for single, n in counted if n)

    def sum_over_labels() -> MeasuredLoss:
        parts = ({**batch, "labels": labels} for labels in _split_labels(batch))
        return weighted_sum((runner.loss(part, total), 1) for part in parts)

    # An auxiliary loss, such as a router's, belongs to the whole batch and is no sum over samples.
    # It is right if it counts once in total, however the labels are divided among batches.
    references = [sum_over_samples]
    if has_other_losses and inputs.labels is not Labels.SAMPLE:
        references.append(sum_over_labels)
    has_right_value = False
    for reference in references:
        if same_value(runner.conditions, loss, want := reference()):
            has_right_value = True
            if same_gradient(runner.conditions, loss, want, reference):
                return None
    if has_right_value:
        cause = "gives a sample another gradient when it shares a batch"
        return Fault(cause, "pass max_samples=1" if inputs.from_loader else _LET_THE_LOADER_PAD)
    return Fault(
        "does not return the batch's summed loss over num_items_in_batch",
        "pass max_samples=1, or compute the loss yourself and pass model=None"
        if inputs.from_loader
        else "pass it to PackedLoader as model, which weighs its loss",
    )


def _rows_for_loss(inputs: CheckInputs) -> list[Row]:
    """Return a short row and a longer one, or only the short one if they cannot share a batch."""
    fitting = inputs.max_tokens // (2 * _LENGTH_RATIO)  # The two rows then fit even when padded.
    tokens = max(min(fitting, _LONGEST_FOR_LOSS), _SHORTEST_FOR_LOSS)
    first, second, *_ = inputs.rows * 2
    short = inputs.truncate(first, tokens)
    long = inputs.truncate(inputs.rows[-1], _LENGTH_RATIO * tokens)
    if inputs.size(long) > _LENGTH_RATIO * tokens + inputs.align:  # It could not be truncated.
        long = second
    limit = max(inputs.max_tokens, 2 * _LENGTH_RATIO * _SHORTEST_FOR_LOSS)
    shares_batch = not inputs.single and (inputs.packed or 2 * inputs.size(long) <= limit)
    rows = [short, long] if shares_batch else [short]
    return [*map(_with_some_labels, rows)] if inputs.labels is Labels.NEXT else rows


def _with_some_labels(row: Row) -> Row:
    """Label all tokens of a row if truncating it has removed all of its own labels."""
    has_labels = (row["labels"][1:] != IGNORE_INDEX).any()
    return row if has_labels else {**row, "labels": row["input_ids"]}


def _split_labels(batch: Batch) -> list[Tensor]:
    """Return two copies of a batch's labels: one hides the first third, and one hides the rest."""
    labels = batch["labels"]
    numbers = (labels != IGNORE_INDEX).flatten().cumsum(0).view_as(labels)
    early = numbers <= numbers.max() // 3
    return [labels.masked_fill(part, IGNORE_INDEX) for part in (early, ~early)]


def _explain_leak(model: ModelInfo, batch: Mapping[str, Any]) -> Fault:
    """Name the most likely reason why the samples of a packed batch see each other."""
    mask, hint = batch.get("attention_mask"), _LET_THE_LOADER_PAD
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


def _explain_wrong_outputs(model: ModelInfo, inputs: CheckInputs, wrong: list[bool]) -> Fault:
    """Name the most likely reason why some samples' outputs in a batch are wrong."""
    if limit := model.rope_limit:
        return Fault(
            "chooses its rotary frequencies by the longest sample in a batch",
            f"keep samples within max_length={limit}, or pass max_samples=1",
            ("max_length", "max_samples"),
        )
    if not inputs.packed:
        return Fault(
            "gives a sample other outputs when it is padded",
            "pass max_samples=1, so that no sample is padded",
            ("max_samples",),
        )
    cause = "" if wrong[0] else ": its positions do not restart, or its place in the batch matters"
    return Fault(f"gives a sample other outputs when it is packed{cause}", _LET_THE_LOADER_PAD)

"""Packs one step's rows into this rank's batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lockstep._data.arguments import as_cost, as_names, group_numbers
from lockstep._data.arrays import checksum
from lockstep._data.balance import plan_step, step_job
from lockstep._data.batches.collator import PackedCollator
from lockstep._data.batches.segmenting import Segmenting
from lockstep._data.model_check.layouts import (
    REQUIRED,
    Choice,
    Fitting,
    InexactError,
    Models,
    announce,
    cost_of,
    cutter,
    describe,
    mark,
    telling_rows,
)
from lockstep._data.plans.window import Epoch
from lockstep._data.rows.columns import left_out, refuse_to_lose
from lockstep._data.rows.dataset import PackedDataset
from lockstep._data.rows.format import Format, Layout, format_for
from lockstep._data.rows.read import Row, attachments, has, read_row, samples_of
from lockstep._data.sharing import Sharing, connect
from lockstep._distributed import agreement, exchange_group, find_ranks, total
from lockstep._model.cost import Cost
from lockstep._model.info import ModelInfo
from lockstep._model.samples import for_any_mode


@for_any_mode
def pack_step(
    rows: Sequence[Any],
    max_tokens: int | None,
    *,
    model: Models | None = REQUIRED,
    layout: Layout | None = None,
    check_isolation: bool = True,
    fallback: bool = True,
    cost: Cost | None = None,
    hidden_size: int | None = None,
    attention: Literal["quadratic", "linear"] | None = None,
    align: int = 1,
    max_samples: int | None = None,
    columns: Sequence[str] = (),
    ignore_columns: Sequence[str] = (),
    groups: ArrayLike | None = None,
    group_size: int | None = None,
    share_prefixes: bool = False,
    divide_groups: bool = False,
    context_parallel: bool = False,
    device: torch.device | str | int | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    device_mesh: DeviceMesh | None = None,
) -> list[dict[str, Any]]:
    """Return this rank's batches of one step, as ``PackedLoader.steps`` would yield them.

    This is for samples that exist for one step only, such as rollouts. All data-parallel ranks
    must call it together with the same rows, and all get an error if their tokens or labels differ.
    The layout is checked in the first call, and again when a sample or batch is the longest yet.
    Arguments that are not listed here are ``PackedLoader``'s.

    Args:
        rows: All samples of the step, in a form that ``PackedDataset`` can read.
        max_tokens: The most tokens in one batch, or None for a single batch on each rank.
        fallback: Whether each sample gets a batch of its own, in a step that the model would
            otherwise train on wrongly. If not, or if a group must share a batch, that is an error.
        process_group: The data-parallel ranks, if not the whole world.
        device_mesh: The same as a one-dimensional mesh.
    """
    models = describe(model, "pack_step")
    ranks, rank, group = find_ranks(None, None, process_group, device_mesh)
    with agreement(group) as facts:
        collate = PackedCollator(columns=columns)
        samples, origins, format = _read(rows, models, as_names("ignore_columns", ignore_columns))
        unused = left_out(samples, format, columns)
        refuse_to_lose(unused, format)
        keys = group_numbers(groups, group_size, len(rows))
        job = step_job(
            [len(sample["input_ids"]) for sample in samples],
            max_tokens,
            ranks,
            align=align,
            max_samples=max_samples,
            groups=None if keys is None else keys[origins],
            layout=layout,
            cost=as_cost(cost, hidden_size, attention) or cost_of(models),
        )
        format = replace(format, align=align, unused=frozenset(unused))
        asked = share_prefixes, divide_groups, context_parallel
        sharing = Sharing(*asked, bool(models), lambda rows: [samples[n] for n in rows], format)
        job = sharing.apply(job)
        step = plan_step(job)
        facts.update(_facts(samples, format, step))

    if models:
        falls_back = fallback and layout is None and (keys is None or divide_groups)
        wish = layout, check_isolation, falls_back
        choice = _choose(models, samples, step, format, collate, *wish, max_tokens, group)
        if (settings := replace(job.settings, **choice.settings)) != job.settings:
            with choice.explaining():
                step = plan_step(replace(job, settings=settings))

    dataset = PackedDataset(samples)
    dataset._format = format
    with agreement(group):
        batches = [Segmenting(collate)(dataset.__getitems__(b)) for b in step.batches(0, rank)]
    fillers = step.fillers(0, rank)
    exchange = exchange_group(group) if group and step.job.settings.context_parallel else None
    counts = [int(format.labels.count(b)) * (not f) for b, f in zip(batches, fillers, strict=True)]
    labels = (total(sum(counts), group) if group else torch.tensor(sum(counts))).cpu().clamp(min=1)
    for batch, count, filler in zip(batches, counts, fillers, strict=True):
        batch["num_items_in_batch"] = labels
        if models:
            mark(batch, count / labels, filler, len(samples))
            connect(batch, exchange)
        batch.update({k: v.to(device) for k, v in batch.items() if isinstance(v, torch.Tensor)})
    return batches


def _read(
    rows: Sequence[Any], models: list[ModelInfo], ignored: Sequence[str]
) -> tuple[list[Row], list[int], Format]:
    """Return the samples, the row that each comes from, and their format."""
    if isinstance(rows, Mapping):
        raise TypeError(
            "rows is a mapping of columns, but must have an entry for each sample\n"
            "hint: pass [dict(zip(batch, values)) for values in zip(*batch.values())]"
        )
    if not len(rows):
        raise ValueError("rows is empty\nhint: skip a step without samples, on all ranks")
    format = format_for(models, rows, ignored)
    samples, origins = [], []
    for number, stored in enumerate(rows):
        row = read_row(stored, place := f"row {number}", format)
        own = samples_of(row, place, format) or [row]  # an empty one is for balance to name
        samples += own
        origins += [number] * len(own)
    return samples, origins, format


def _facts(samples: list[Row], format: Format, step: Epoch) -> dict[str, Any]:
    labels = [np.ravel(s["labels"]) for s in samples if "labels" in s] or [np.zeros(0)]
    return {
        "the number of rows": len(samples),
        "the checksum of tokens": checksum(np.concatenate([s["input_ids"] for s in samples])),
        "the checksum of labels": checksum(np.concatenate(labels)),
        "the checksum of the plan": step.plan.checksum,
    }


@dataclass(frozen=True)
class _Passed:
    """What a layout was checked on. It holds for anything that is no longer and has no more."""

    choice: Choice
    circumstances: Any
    inputs: frozenset[str]
    sample: int
    batch: int


@dataclass(frozen=True)
class _Failure:
    """A step that no layout was exact for. A step with a sample as long is not checked again."""

    message: str
    choice: Choice | None
    circumstances: Any
    sample: int


# A later step may have shorter samples than this one, and so the check includes one of this length.
_SHORT = 8

_failures: WeakKeyDictionary[nn.Module, _Failure] = WeakKeyDictionary()
_passed: WeakKeyDictionary[nn.Module, _Passed] = WeakKeyDictionary()


def _choose(
    models: list[ModelInfo],
    samples: list[Row],
    step: Epoch,
    format: Format,
    collate: PackedCollator,
    wanted: Layout | None,
    checks: bool,
    falls_back: bool,
    max_tokens: int | None,
    group: "dist.ProcessGroup | None",
) -> Choice:
    settings = step.job.settings
    single = settings.max_samples == 1 and not settings.segmented
    sizes = -(-step.job.rows.lengths.astype(int) // format.align) * format.align
    fullest, longest = step.fullest(), int(sizes.max())
    examples = {k: n for n, s in enumerate(samples) for k in s if format.takes(k) and has(s, k)}
    asked = wanted, checks, single, settings.share_prefixes, settings.context_parallel
    circumstances = [m.circumstances for m in models], asked, format.labels

    known = _passed.get(models[0].module)
    holds = known and known.circumstances == circumstances and known.inputs >= examples.keys()
    if known and holds and known.sample >= longest and known.batch >= fullest:
        return known.choice
    failure = _failures.get(models[0].module)
    if failure and failure.circumstances == circumstances and failure.sample <= longest:
        if not falls_back:
            raise InexactError(failure.message)
        if failure.choice:
            return failure.choice

    # Whole samples may yet be needed, in place of the segments that were planned.
    room = 2 * (max(fullest, longest) if settings.segmented else fullest)
    budget, cut = max_tokens or room, cutter(format)
    rows = [samples[n] for n in telling_rows(sizes, budget, list(examples.values()))]
    rows = [cut(row, budget) if len(row["input_ids"]) > budget else row for row in rows]
    if len(rows[0]["input_ids"]) > _SHORT and not (single or attachments(rows[0], format)):
        rows.insert(0, cut(rows[0], _SHORT))
    tokens = min(budget, room)  # which spares most later checks
    segments = settings.share_prefixes, longest if settings.context_parallel else None
    fitting = Fitting(models, rows, format, collate, budget, tokens, single, group, *segments)
    speaks = group is None or dist.get_rank(group) == 0
    try:
        choice = fitting.choose(wanted) if checks else fitting.assume(wanted)
    except InexactError as error:
        if not falls_back:
            _failures[models[0].module] = _Failure(str(error), None, circumstances, longest)
            raise
        choice = fitting.one_by_one(error)
        _failures[models[0].module] = _Failure(str(error), choice, circumstances, longest)
        if speaks:
            announce(choice, sorted(format.unused))
        return choice
    if (not known or known.choice != choice) and speaks:
        announce(choice, sorted(format.unused))
    if known and holds and known.choice == choice and known.inputs == examples.keys():
        longest, tokens = max(longest, known.sample), max(tokens, known.batch)  # checked apart
    _passed[models[0].module] = _Passed(choice, circumstances, frozenset(examples), longest, tokens)
    return choice

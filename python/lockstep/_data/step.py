"""Packs the rows of one step into this rank's batches."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lockstep._data.batches.collator import PackedCollator
from lockstep._data.inspection import RowInspection
from lockstep._data.model_check import CheckHistory
from lockstep._data.models import REQUIRED, Models, describe, format_for
from lockstep._data.pipeline import Pipeline
from lockstep._data.plans.batch import row_numbers
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.position import Position
from lockstep._data.ranks import Ranks
from lockstep._data.settings import Attention, Layout, Settings
from lockstep._data.sources.whole import StepSource, window_of_lengths
from lockstep._distributed import agreement
from lockstep._model.bounds import outside_inference_mode
from lockstep._model.cost import Cost
from lockstep._model.sizes import BatchSizes

# Each call makes a pipeline of its own, so what the checks have found is kept with the model.
_histories: WeakKeyDictionary[nn.Module, CheckHistory] = WeakKeyDictionary()
_history_without_model = CheckHistory()


@outside_inference_mode
def pack_step(
    rows: Sequence[Any],
    max_tokens: int | BatchSizes | None,
    *,
    model: Models | None = REQUIRED,
    layout: Layout | None = None,
    check_isolation: bool = True,
    fallback: bool = True,
    cost: Cost | None = None,
    hidden_size: int | None = None,
    attention: Attention | None = None,
    align: int = 1,
    max_samples: int | None = None,
    columns: Sequence[str] = (),
    ignore_columns: Sequence[str] = (),
    groups: ArrayLike | str | None = None,
    group_size: int | None = None,
    share_prefixes: bool = False,
    divide_groups: bool = False,
    context_parallel: bool = False,
    device: torch.device | str | int | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    device_mesh: DeviceMesh | None = None,
) -> list[dict[str, Any]]:
    """Return this rank's batches of one step, as ``PackedLoader.steps`` would yield them.

    This function is for samples that exist for one step only, such as rollouts. All data-parallel
    ranks must call it together with the same rows, and all get an error if their tokens or labels
    differ. The model is checked in the first call, and again when a sample or a batch is much
    longer than any before. The arguments that are not listed here are those of ``PackedLoader``.

    Args:
        rows: All samples of the step, in a form that ``PackedDataset`` can read.
        max_tokens: The most tokens in one batch, or None for a single batch on each rank.
            Lockstep's trainers pass ranges of sizes instead, among which the planner chooses.
        share_prefixes: Whether the samples of a batch compute the leading tokens that they have in
            common only once, where that saves time. Samples share across groups too.
        fallback: Whether each sample gets a batch of its own in a step that the model would
            otherwise train on wrongly. If this is false, or if a group must share a batch, such a
            step is an error.
        process_group: The data-parallel ranks, if they are not the whole world.
        device_mesh: The same ranks as a one-dimensional mesh.

    Returns:
        The batches, each of which goes to ``model(**batch)``. Every rank gets equally many.
    """
    models = describe(model, "pack_step")
    ranks = Ranks.find(None, None, process_group, device_mesh)
    with agreement(ranks.group) as facts:
        settings = Settings.of(
            models,
            is_one_step=True,
            max_tokens=max_tokens,
            num_replicas=ranks.size,
            layout=layout,
            check_isolation=check_isolation,
            cost=cost,
            hidden_size=hidden_size,
            attention=attention,
            align=align,
            max_samples=max_samples,
            groups=groups,
            group_size=group_size,
            share_prefixes=share_prefixes,
            divide_groups=divide_groups,
            context_parallel=context_parallel,
        )
        collate = PackedCollator(columns=columns)
        format = format_for(models, settings, collate, ignore_columns)
        source = StepSource(rows, format, settings, groups)
        facts.update(source.checksums() | settings.facts())
        inspection = RowInspection(source, settings, models, collate)

    history = _history_without_model
    if models:
        history = _histories.setdefault(models[0].module, CheckHistory())
    pipeline = Pipeline(
        source,
        settings,
        models,
        inspection,
        ranks,
        device=torch.device("cpu" if device is None else device),
        history=history,
        fallback=fallback,
    )

    def collate_together(start: Position) -> Iterator[Any]:
        """A column may be unfit on one rank only, and the other ranks must not wait for it."""
        with agreement(ranks.group) as planned:
            planned.update(source.facts(start))
            return iter(list(pipeline.collate_here(start)))

    return next(pipeline.progress.by_step(pipeline.steps(collate_together)))


class AssignedBatch(NamedTuple):
    """The samples of one batch.

    Attributes:
        samples: The numbers of the samples. Those of a group are adjacent and in order.
        tokens: The tokens that the batch computes, with any padding and without shared tokens.
        is_filler: Whether the batch only repeats samples, so that its rank takes part in the step.
    """

    samples: list[int]
    tokens: int
    is_filler: bool


def assign_samples(
    tokens: Sequence[ArrayLike],
    groups: ArrayLike | None,
    sizes: int | BatchSizes | None,
    cost: Cost,
    ranks: int,
    *,
    share_prefixes: bool = True,
    layout: Layout = "packed",
) -> list[list[AssignedBatch]]:
    """Return each rank's batches of one step, as ``pack_step`` plans them, without collating them.

    The same arguments give the same result everywhere, and nothing is communicated.

    Args:
        tokens: The token ids of each sample, without padding.
        groups: A key for each sample. Samples with the same key are in one batch.
        sizes: The ``max_tokens`` of ``pack_step``.
        share_prefixes: Whether the batches will share prefixes. Padded batches never do.
    """
    settings = Settings.of(
        is_one_step=True,
        max_tokens=sizes,
        num_replicas=ranks,
        groups=groups,
        layout=layout,
        cost=cost,
    )
    samples = [np.asarray(sample, np.int64) for sample in tokens]
    window = window_of_lengths([len(sample) for sample in samples], groups, settings)
    if share_prefixes and layout == "packed":
        window = window.sharing(Prefixes.of(samples))
    computed = window.plan.tokens
    return [
        [
            AssignedBatch(row_numbers(batch), int(size), batch.filler)
            for batch, size in zip(window.whole_samples(rank), computed[rank::ranks], strict=True)
        ]
        for rank in range(ranks)
    ]

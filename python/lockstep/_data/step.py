"""Packs the rows of one step into this rank's batches."""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lockstep._data.batches.collator import PackedCollator
from lockstep._data.model_check import CheckHistory
from lockstep._data.models import REQUIRED, Models, describe, format_for
from lockstep._data.pipeline import Pipeline
from lockstep._data.position import Position
from lockstep._data.ranks import Ranks
from lockstep._data.settings import Attention, Layout, Settings
from lockstep._data.sources.whole import StepSource
from lockstep._distributed import agreement
from lockstep._model.bounds import outside_inference_mode
from lockstep._model.cost import Cost

# Each call makes a pipeline of its own, so what the checks have found is kept with the model.
_histories: WeakKeyDictionary[nn.Module, CheckHistory] = WeakKeyDictionary()
_history_without_model = CheckHistory()


@outside_inference_mode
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
    differ. The model is checked in the first call, and again when a sample or a batch is the
    longest yet. The arguments that are not listed here are those of ``PackedLoader``.

    Args:
        rows: All samples of the step, in a form that ``PackedDataset`` can read.
        max_tokens: The most tokens in one batch, or None for a single batch on each rank.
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

    history = _history_without_model
    if models:
        history = _histories.setdefault(models[0].module, CheckHistory())
    pipeline = Pipeline(
        source,
        settings,
        models,
        collate,
        ranks,
        device=torch.device("cpu" if device is None else device),
        history=history,
        fallback=fallback,
    )

    def collate_together(start: Position) -> Iterator[Any]:
        """A column may be unfit on one rank only, and the other ranks must not wait for it."""
        with agreement(ranks.group):
            return iter(list(pipeline.collate_here(start)))

    return next(pipeline.progress.by_step(pipeline.steps(collate_together)))

"""Tests, by running it, whether a model as it stands trains exactly on packed batches."""

from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

from lockstep._data.batches.collator import PackedCollator
from lockstep._data.model_check.layouts import cutter, first_of_all_ranks, telling_rows
from lockstep._data.rows.read import Rows
from lockstep._data.sources.indexed import Source
from lockstep._model.check.batches import Trial, find_fault
from lockstep._model.check.observer import Collate
from lockstep._model.info import ModelInfo

_MADE_UP = 12, 40, 300  # the lengths of rows where none are given


def check_isolation(
    model: nn.Module,
    collate_fn: Collate | None = None,
    *,
    dataset: Any = None,
    max_tokens: int = 1024,
    process_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Raise a RuntimeError that names the cause unless the model keeps packed samples apart.

    This is the check that ``PackedLoader`` runs, for batches that you make yourself, so it puts
    no hooks on the model. A sample's outputs must not depend on its neighbours or on its place,
    and a batch's loss must be its summed loss over ``num_items_in_batch``.

    It changes no weights, gradients, training mode or random state. Call it once the model is on
    the device that it will train on, since that chooses the attention kernel, and on all ranks if
    the model is sharded.

    Args:
        model: A causal language model that returns logits or hidden states for every token.
        collate_fn: Packs rows into the model's arguments. By default ``PackedCollator``.
        dataset: The rows to choose some from. By default they are made up.
        max_tokens: The budget, up to which places in a batch are tried.
        process_group: The ranks that shard the model, so that they reach one verdict.
    """
    info = ModelInfo(model)
    if dataset is None:
        draw, vocabulary = np.random.default_rng(0), min(info.vocabulary, 1000)
        dataset = [draw.integers(vocabulary, size=min(n, info.context or n)) for n in _MADE_UP]
    source = Source(dataset, [info] if info.causal else [], None, None, None, frozenset())
    format = source.format
    collate, cut = collate_fn or PackedCollator(), cutter(format)
    numbers = telling_rows(source.lengths, max_tokens, list(source.examples.values()))
    rows = [cut(source.dataset[number], max_tokens) for number in numbers]
    trial = Trial(
        rows, cut, lambda some: collate(Rows(some, format)), max_tokens, packed=True, marked=False
    )
    if fault := find_fault(info, trial, first_of_all_ranks(process_group)):
        raise RuntimeError(f"{info.name} {fault.cause}\nhint: {fault.hint}")

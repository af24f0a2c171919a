"""Tells each batch what share of its step's loss it holds."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep import _distributed
from lockstep._data.arrays import MAX_LENGTH
from lockstep._data.ranks import Ranks
from lockstep._data.rows.row import Row
from lockstep._data.window import Window
from lockstep._model.segments import segments_in


def weigh_step(
    batches: list[Any],
    window: Window,
    step: int,
    ranks: Ranks,
    collate: Callable[[list[Row]], Any],
    has_model: bool,
) -> None:
    """Count the labels of a step over all ranks, and add the counts to this rank's batches."""
    if not (isinstance(batches[0], Mapping) and ("labels" in batches[0] or has_model)):
        return
    labels, fillers = window.format.labels, window.fillers(step, ranks.rank)
    counts = [int(labels.count(b)) * (not f) for f, b in zip(fillers, batches, strict=True)]
    # The total is at least 1, so that a step without labels has a loss of 0 and not 0/0.
    if group := ranks.reachable:
        total = _distributed.total(sum(counts), group).clamp_(min=1)
    else:  # The other ranks cannot be asked, so this rank reads their batches too.
        others = (rank for rank in range(ranks.size) if rank != ranks.rank)
        theirs = (b for rank in others for b in window.batches(step, rank) if not b.filler)
        collated = (collate(window.rows.__getitems__(batch)) for batch in theirs)
        total = torch.tensor(max(sum(counts) + sum(int(labels.count(b)) for b in collated), 1))

    samples = window.count_samples(step) if has_model else 0
    for batch, is_filler, count in zip(batches, fillers, counts, strict=True):
        batch["num_items_in_batch"] = total
        if has_model:
            add_share(batch, count / total, is_filler, samples)
        if segments := segments_in(batch):
            segments.connect(ranks.exchange_group() if window.settings.context_parallel else None)
            if not window.settings.sizes and window.settings.max_tokens < MAX_LENGTH:
                segments.affordable_tokens = window.settings.max_tokens


def add_share(batch: Any, share: Tensor, is_filler: bool, samples_in_step: int) -> None:
    """Add the keys that say what part of its step a batch is."""
    batch["loss_share"] = share
    batch["is_filler"] = is_filler
    batch["num_samples_in_step"] = torch.tensor(samples_in_step)
    if "seq_idx" not in batch and "attention_mask" in batch:  # One loss then serves both layouts.
        rows, width = batch["input_ids"].shape
        batch["seq_idx"] = torch.arange(rows, dtype=torch.int32)[:, None].repeat(1, width)

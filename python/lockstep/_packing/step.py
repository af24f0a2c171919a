"""Packs one step's rows into this rank's batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lockstep._packing.arrays import checksum
from lockstep._packing.balance import balance
from lockstep._packing.collator import PackedCollator
from lockstep._packing.dataset import PackedDataset
from lockstep._packing.rows import IGNORE_INDEX, read_row
from lockstep._ranks import agreement, find_ranks


def pack_step(
    rows: Sequence[Any],
    max_tokens: int | None,
    *,
    columns: Sequence[str] = (),
    device: torch.device | str | int | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    device_mesh: DeviceMesh | None = None,
    **kwargs: Any,
) -> list[dict[str, Any]]:
    """Return this rank's batches of one step, as ``PackedLoader.steps`` would yield them.

    This is for samples that exist for one step only, such as rollouts. All data-parallel ranks
    must call it together with the same rows, and all get an error if their tokens or labels differ.
    Filler has labels of -100 but keeps its other columns, so mask any loss by the labels.

    Args:
        rows: All samples of the step, in a form that ``PackedDataset`` can read.
        max_tokens: The most tokens in one batch, or None for a single batch on each rank.
        columns: Further columns to put in each batch, as ``PackedCollator`` does.
        device: Where to move each batch's tensors.
        process_group: The data-parallel ranks, if not the whole world.
        device_mesh: The same as a one-dimensional mesh.
        **kwargs: Any keyword argument of ``balance``, such as ``group_size``.
    """
    ranks, rank, group = find_ranks(None, None, process_group, device_mesh)
    with agreement(group) as facts:
        read = _read(rows)
        plan = balance([len(row["input_ids"]) for row in read], max_tokens, ranks, **kwargs)
        dataset, collate = PackedDataset(read), PackedCollator(columns=columns)
        batches = [collate(dataset.__getitems__(batch)) for batch in plan[rank]]
        facts["the number of rows"] = len(read)
        facts["the checksum of tokens"] = checksum(np.concatenate([r["input_ids"] for r in read]))
        facts["the checksum of labels"] = checksum(np.concatenate([r["labels"] for r in read]))
        facts["the checksum of the plan"] = checksum(*(np.array(b) for own in plan for b in own))

    labels = sum(int((row["labels"][1:] != IGNORE_INDEX).sum()) for row in read)
    for batch in batches:
        batch["num_items_in_batch"] = torch.tensor(max(labels, 1))
        batch.update({k: v.to(device) for k, v in batch.items() if isinstance(v, torch.Tensor)})
    return batches


def _read(rows: Sequence[Any]) -> list[dict[str, Any]]:
    if isinstance(rows, Mapping):
        raise TypeError(
            "rows is a mapping of columns, but must have an entry for each sample\n"
            "hint: pass [dict(zip(batch, values)) for values in zip(*batch.values())]"
        )
    read = [read_row(row, f"row {number}") for number, row in enumerate(rows)]
    if not read:
        raise ValueError("rows is empty\nhint: skip a step without samples, on all ranks")
    return read

"""Tests, by running it, whether a model as it stands trains exactly on packed batches."""

from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

from lockstep._data.batches.collator import PackedCollator
from lockstep._data.model_check.layouts import first_of_all_ranks
from lockstep._data.rows.format import Format
from lockstep._data.rows.row import Rows, truncator
from lockstep._data.settings import Settings
from lockstep._data.sources.indexed import IndexedSource
from lockstep._errors import InexactError
from lockstep._model.check.batches import CheckInputs, find_fault
from lockstep._model.check.compare import PLAIN_TOKENS
from lockstep._model.check.runner import Collate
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
    """Check that a model keeps the samples of a packed batch apart.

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

    Raises:
        RuntimeError: The model would train wrongly on packed batches. The message says why.
    """
    info = ModelInfo(model)
    if dataset is None:
        draw, vocabulary = np.random.default_rng(0), min(info.vocabulary, PLAIN_TOKENS)
        dataset = [draw.integers(vocabulary, size=min(n, info.context or n)) for n in _MADE_UP]
    settings = Settings.of(max_tokens=max_tokens, num_replicas=1, too_long="truncate")
    source = IndexedSource(dataset, Format.of(info) if info.causal else Format(), settings)
    window, collate = source.preview(settings), collate_fn or PackedCollator()
    window.problem.refuse_too_long()
    inputs = CheckInputs(
        window.sample_rows(),
        truncator(window.format),
        lambda rows: collate(Rows(rows, window.format)),
        max_tokens,
        packed=True,
        from_loader=False,
    )
    if fault := find_fault(info, inputs, first_of_all_ranks(process_group)):
        raise InexactError(f"{info.name} {fault.cause}", fault.hint)

"""Chooses between the loader's batches and Trainer's own, so that a loss keeps its meaning."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from torch.utils.data import IterableDataset

from lockstep._errors import InputError, in_one_line
from lockstep._integrations.steps import overrides
from lockstep._integrations.steps.own_batches import OwnBatches
from lockstep._integrations.transformers import loss_check
from lockstep._integrations.transformers.checkpoints import has_loader_state
from lockstep._integrations.transformers.choice import BatchChoice
from lockstep._upstream import UpstreamChanged
from lockstep._upstream.attributes import temporarily

log = logging.getLogger("lockstep")


def choose_batches(
    trainer: Any, checkpoint: Path | None, get_batch_samples: Callable[..., Any]
) -> BatchChoice:
    """Choose a trainer's batches, and log the reason if they are not the loader's.

    All ranks must call this together.

    Args:
        trainer: The PackedTrainer.
        checkpoint: The checkpoint whose position in the data is to be resumed, if any.
        get_batch_samples: The method that PackedTrainer overrides, which counts a step's labels.

    Raises:
        InputError: If the checkpoint was trained on the loader's batches, which the trainer's
            present loss must not get.
    """
    if trainer.max_tokens is None:
        return BatchChoice(own_batches=contextlib.nullcontext)
    packing = trainer._own_batches
    used_loader = checkpoint is not None and has_loader_state(checkpoint)
    if checkpoint and not used_loader and trainer._custom_loss:
        reason = "the checkpoint was trained on those"
    else:
        try:
            return _choose_loader(trainer, get_batch_samples, packing)
        except _NeedsOwnBatchesError as error:
            reason = error.reason
    if used_loader and "layout" not in trainer.packing_kwargs:
        # The loss may have passed on padded batches, which an earlier release gave to more models.
        padded = {**trainer.packing_kwargs, "layout": "padded"}
        with contextlib.suppress(_NeedsOwnBatchesError):
            with temporarily(trainer, packing_kwargs=padded):
                choice = _choose_loader(trainer, get_batch_samples, packing)
            trainer.packing_kwargs = padded
            return choice
    if used_loader:
        raise InputError(
            f"{checkpoint} was trained on packed batches, but {reason}",
            "to go on as before, pass check_isolation=False; to change to Trainer's own "
            "micro-batches, set ignore_data_skip=True",
            ["check_isolation", "ignore_data_skip"],
        )
    if trainer.is_world_process_zero():
        log.warning(
            "lockstep: Trainer's own micro-batches run over pack_model, without max_tokens "
            f"or packing_kwargs, since {reason}"
        )
    return BatchChoice(own_batches=packing.around_micro_batch)


class _NeedsOwnBatchesError(Exception):
    """The loader's batches might change what the training means."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def _choose_loader(
    trainer: Any, get_batch_samples: Callable[..., Any], packing: OwnBatches
) -> BatchChoice:
    """Return the choice of the loader's batches, or raise ``_NeedsOwnBatchesError``."""
    loss = trainer._custom_loss
    if loss and trainer.packing_kwargs.get("share_prefixes"):
        raise _NeedsOwnBatchesError(f"{loss} needs each sample's tokens side by side")
    if not trainer.packing_kwargs["check_isolation"] or trainer.train_dataset is None:
        return BatchChoice()
    if method := overrides.custom_batching(trainer, trainer._known_loss.classes):
        raise _NeedsOwnBatchesError(f"{method} chooses the batches")
    if not loss:
        return BatchChoice()
    if isinstance(trainer.train_dataset, IterableDataset):
        raise _NeedsOwnBatchesError(f"{loss} cannot be checked without using up rows of the stream")

    try:
        with _holding_log_records() as records:  # They would be untrue if the loader is not used.
            loader = trainer._new_loader()
    except UpstreamChanged:
        raise
    except (ValueError, RuntimeError) as error:
        reason = f"{loss} has rows that cannot be packed ({in_one_line(error)})"
        raise _NeedsOwnBatchesError(reason) from error
    try:
        difference = loss_check.difference(
            trainer, loader._pipeline, get_batch_samples, packing.stay_unpacked
        )
        is_checked = True
    except loss_check.ForPackedBatchesError:
        difference, is_checked = None, False
    if differences := [found for found in gather_object([difference]) if found]:
        raise _NeedsOwnBatchesError(f"{loss} {differences[0]}")
    for record in records:
        log.handle(record)
    return BatchChoice(loss_is_checked=is_checked, loader=loader, model=trainer.model)


@contextlib.contextmanager
def _holding_log_records() -> Iterator[list[logging.LogRecord]]:
    """Collect what Lockstep logs inside the block in a list, and emit none of it."""
    records: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    log.addFilter(hold)
    try:
        yield records
    finally:
        log.removeFilter(hold)

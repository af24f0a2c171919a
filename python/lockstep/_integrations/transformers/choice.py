"""Chooses between the loader's batches and Trainer's own, so that a loss keeps its meaning."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from torch.utils.data import IterableDataset

from lockstep._integrations.transformers import overrides, own_loss
from lockstep._integrations.transformers.checkpoints import has_loader_state
from lockstep._integrations.transformers.own_batches import OwnBatches

log = logging.getLogger("lockstep")


class BatchChoice:
    """One trainer's choice. All ranks must make it together.

    Attributes:
        own_batches: What runs Trainer's own micro-batches, if those were chosen.
        loss_is_checked: Whether the loss was compared with itself on Trainer's own batches.
    """

    def __init__(self, trainer: Any, checkpoint: Path | None, count: Callable[..., Any]) -> None:
        """Choose, and say so if the loader is not chosen.

        Args:
            checkpoint: The checkpoint whose position in the data is to be resumed.
            count: Trainer's own ``get_batch_samples``, which counts a step's labels.
        """
        self._trainer, self._count = trainer, count
        self._loss = overrides.own_loss(trainer, trainer.compute_loss_func)
        self._model, self._loader = trainer.model, None
        self.loss_is_checked = False
        own_batches = OwnBatches(trainer)
        was_packed = checkpoint is not None and has_loader_state(checkpoint)
        if checkpoint and self._loss and not was_packed:
            reason: str | None = "the checkpoint was trained on those"
        else:
            reason = self._against_loader(own_batches)
        if reason and was_packed:
            raise ValueError(
                f"{checkpoint} was trained on packed batches, but {reason}\n"
                "hint: to go on as before, pass check_isolation=False; to change to Trainer's own "
                "micro-batches, set ignore_data_skip=True"
            )
        self.own_batches = own_batches if reason else None
        if reason and trainer.is_world_process_zero():
            log.warning(
                "lockstep: Trainer's own micro-batches run over pack_model, without max_tokens "
                f"or packing_kwargs, since {reason}"
            )

    def take_loader(self) -> Any:
        """Return the loader that the loss was checked on, once, if it is for the present model."""
        loader, self._loader = self._loader, None
        return loader if self._model is self._trainer.model else None

    def _against_loader(self, own_batches: OwnBatches) -> str | None:
        """Return why the loader's batches might change what the training means, if they might."""
        trainer, loss = self._trainer, self._loss
        if loss and trainer.packing_kwargs.get("share_prefixes"):
            return f"{loss} needs each sample's tokens side by side"
        if not trainer.packing_kwargs["check_isolation"] or trainer.train_dataset is None:
            return None
        if method := overrides.own_batches(trainer):
            return f"{method} chooses the batches"
        if not loss:
            return None
        if isinstance(trainer.train_dataset, IterableDataset):
            return f"{loss} cannot be checked without using up rows of the stream"
        try:
            with _holding_lines() as lines:  # which are untrue if the loader is not used
                loader = trainer._new_loader()
        except (ValueError, RuntimeError) as error:
            return f"{loss} has rows that cannot be packed ({str(error).splitlines()[0]})"
        try:
            found = own_loss.difference(
                trainer, loader._pipeline, self._count, own_batches.stay_unpacked
            )
            self.loss_is_checked = True
        except own_loss.ForPackedBatchesError:
            found = None
        if cause := next(filter(None, gather_object([found])), None):
            return f"{loss} {cause}"
        self._loader = loader
        for line in lines:
            log.handle(line)
        return None


@contextlib.contextmanager
def _holding_lines() -> Iterator[list[logging.LogRecord]]:
    lines: list[logging.LogRecord] = []

    def hold(line: logging.LogRecord) -> bool:
        lines.append(line)
        return False

    log.addFilter(hold)
    try:
        yield lines
    finally:
        log.removeFilter(hold)

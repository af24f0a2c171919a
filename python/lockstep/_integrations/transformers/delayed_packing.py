"""Applies ``pack_model`` to a trainer's models after a first step that runs unpacked."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from accelerate.utils import gather_object

from lockstep import pack_model
from lockstep._integrations.transformers.dry_run import modules_of
from lockstep._pack_model.padding import watching_padding

log = logging.getLogger("lockstep")


class DelayedPacking:
    """Packs a trainer's models once the first step has shown that the loss reads no padding.

    A packed model does not compute its outputs at padding, so a loss that reads those outputs has
    to keep the model unpacked.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._in_first_step, self._loss_reads_padding = True, False

    @contextlib.contextmanager
    def around_micro_batch(self) -> Iterator[None]:
        """Surround the forward and backward passes of a micro-batch, on all ranks together."""
        if not self._in_first_step:
            yield
            return
        with watching_padding(self._trainer.model, self.stay_unpacked):
            yield
        if self._trainer.accelerator.sync_gradients:  # This was the step's last micro-batch.
            self._in_first_step = False
            self._pack_models()

    def stay_unpacked(self) -> None:
        """Record that the loss reads padding, so that no rank packs its models."""
        self._loss_reads_padding = True

    def _pack_models(self) -> None:
        trainer = self._trainer
        if any(gather_object([self._loss_reads_padding])):
            if trainer.is_world_process_zero():
                log.warning("lockstep: the model runs unpacked, since the loss reads its padding")
            return
        for module in modules_of(trainer):
            if hasattr(module, "config"):  # Other modules, such as a loss, are not models.
                pack_model(module)

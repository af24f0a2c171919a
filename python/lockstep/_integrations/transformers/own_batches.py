"""Runs Trainer's own micro-batches over ``pack_model``."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from accelerate.utils import gather_object

from lockstep import pack_model
from lockstep._integrations.transformers.silent import modules_of
from lockstep._pack_model.padding import watching_padding

log = logging.getLogger("lockstep")


class OwnBatches:
    """Packs a trainer's models once its first step has shown that its loss reads no padding."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_watching, self._reads_padding = True, False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Surround the forward and backward passes of a micro-batch. All ranks must."""
        if not self._is_watching:
            yield
            return
        with watching_padding(self._trainer.model, self.stay_unpacked):
            yield
        if self._trainer.accelerator.sync_gradients:
            self._is_watching = False
            self._pack_models()

    def stay_unpacked(self) -> None:
        """Note that the loss reads padding."""
        self._reads_padding = True

    def _pack_models(self) -> None:
        trainer = self._trainer
        if any(gather_object([self._reads_padding])):
            if trainer.is_world_process_zero():
                log.warning("lockstep: the model runs unpacked, since the loss reads its padding")
            return
        for model in modules_of(trainer):
            if hasattr(model, "config"):
                pack_model(model)

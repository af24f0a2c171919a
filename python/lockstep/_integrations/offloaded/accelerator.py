"""The accelerator of a trainer whose model is offloaded for training."""

from typing import Any

from accelerate import Accelerator

from lockstep._errors import InputError
from lockstep._integrations.offloaded.optimizer import offloaded_optimizer
from lockstep._offload.training.parameter import find_training_source
from lockstep._offload.training.source import TrainingSource


class OffloadingAccelerator(Accelerator):  # type: ignore[misc]
    """Leaves the model and the optimizer where they are, and clips the offloaded gradients."""

    _trainer: Any
    _source: TrainingSource

    @classmethod
    def install(cls, trainer: Any, source: TrainingSource) -> None:
        """Turn a trainer's accelerator into one of this class. Trainer has no argument for it."""
        accelerator = trainer.accelerator
        accelerator.__class__, accelerator._trainer, accelerator._source = cls, trainer, source

    def prepare_model(
        self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Add autocast to an offloaded model, but no DDP. Its state averages the gradients."""
        if find_training_source(model):
            device_placement, evaluation_mode = False, True
        return super().prepare_model(model, device_placement, evaluation_mode)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Wrap the optimizer without moving its state."""
        offloaded_optimizer(optimizer, self._trainer.model)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Clip all gradients of the trainer's model, and return their norm."""
        trainer = self._trainer
        given = set(map(id, parameters))
        is_all = all(id(p) in given for p in trainer.model.parameters() if p.requires_grad)
        if norm_type != 2 or not is_all:
            raise InputError(
                "offloaded gradients can only be clipped all together, by their Euclidean norm",
                "pass model.parameters(), and leave out norm_type",
            )
        return offloaded_optimizer(trainer.optimizer, trainer.model).clip_grad_norm_(max_norm)

    # A rank that waited in one of these collectives could not send its shards to a rank that still
    # computes, for example because it generates more tokens. So each first waits for all ranks.

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        self._wait_for_ranks("gather")
        return super().gather(*args, **kwargs)

    def gather_for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        self._wait_for_ranks("gather_for_metrics")
        return super().gather_for_metrics(*args, **kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        self._wait_for_ranks("reduce")
        return super().reduce(*args, **kwargs)

    def pad_across_processes(self, *args: Any, **kwargs: Any) -> Any:
        self._wait_for_ranks("pad_across_processes")
        return super().pad_across_processes(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        self._wait_for_ranks("wait_for_everyone")
        super().wait_for_everyone()

    def _wait_for_ranks(self, method: str) -> None:
        if self.num_processes > 1:
            self._source.wait_for_ranks(f"Accelerator.{method}")

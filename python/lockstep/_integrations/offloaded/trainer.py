"""The overrides of Trainer that act if its model is offloaded for training, and only then."""

from pathlib import Path
from typing import Any

from lockstep._integrations.offloaded import checkpoints
from lockstep._integrations.offloaded.accelerator import OffloadingAccelerator
from lockstep._integrations.offloaded.optimizer import creating_offloaded
from lockstep._integrations.offloaded.settings import refuse_settings
from lockstep._offload.training.parameter import find_training_source
from lockstep._upstream import trainer as upstream


class OffloadingTrainer(upstream.CheckpointHooks):
    """A Trainer that also takes a model which was offloaded with ``train=True``."""

    args: Any
    model: Any
    _checkpoints: checkpoints.OffloadedCheckpoints | None

    @property
    def _is_offloaded(self) -> bool:
        return self._checkpoints is not None

    def create_accelerator_and_postprocess(self) -> None:
        """Create the accelerator as Trainer does. Trainer has not yet tried to move the model."""
        super().create_accelerator_and_postprocess()
        self._adopt(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """Return a new model from ``model_init``, as Trainer does."""
        self._adopt(model := super().call_model_init(*args, **kwargs))
        return model

    def _adopt(self, model: Any) -> None:
        if model is not None and (source := find_training_source(model)):
            refuse_settings(self, model, source)
            _ = source.state  # The ranks allocate it together, and too little disk is an error now.
            OffloadingAccelerator.install(self, source)
            self._use_checkpoints(checkpoints.OffloadedCheckpoints(self, source))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Create the optimizer as Trainer does. For an offloaded model, its state is offloaded."""
        if not self._is_offloaded or self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        with creating_offloaded(self):
            return super().create_optimizer(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as ``Trainer.train`` does."""
        if not self._is_offloaded:
            return super().train(*args, **kwargs)
        self._recover_checkpoints()
        with upstream.removing_checkpoints_with(checkpoints.remove):
            return super().train(*args, **kwargs)

    def _before_resuming_in_memory(self, checkpoint: Path) -> None:
        checkpoints.refuse_in_memory(checkpoint)

    def _recover_checkpoints(self) -> None:
        """Call this before looking for the last checkpoint, on all ranks together."""
        if self._checkpoints:
            self._checkpoints.recover(Path(self.args.output_dir))

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model as Trainer does. With an offloaded model, all ranks must call this."""
        if self._is_offloaded and not self.args.should_save:  # Trainer leaves these ranks out.
            self.model.save_pretrained(output_dir or self.args.output_dir)
        super().save_model(output_dir, *args, **kwargs)

"""Private and undocumented names of ``transformers.Trainer``, tested with 4.57, 5.16 and 5.27."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import transformers
from accelerate.utils import compare_versions
from transformers import Trainer, TrainingArguments

from lockstep._upstream import require
from lockstep._upstream.attributes import temporarily

# The methods through which a subclass changes the loss, and the one through which it chooses the
# samples. If Trainer renamed one, a subclass's override of the new name would go unnoticed.
LOSS_METHODS = ("compute_loss", "training_step", "_prepare_inputs")
SAMPLER_METHOD = "_get_train_sampler"

# The oldest tested release that has every argument which ``newer_argument`` is asked for.
_HAS_NEWER_ARGUMENTS = "5.16"


class TrainingValues(NamedTuple):
    """The tuple that ``Trainer.set_initial_training_values`` returns.

    Attributes:
        epochs: How many times Trainer will iterate over the loader, at most.
        steps_per_epoch: The optimizer steps in one epoch.
        rows: The length of the dataset.
        samples: The samples in the whole run, from which Trainer reports its speed.
        batch_size: The samples in one step. transformers 4 has an unrelated bool in this place.
        batches_per_epoch: The length of the loader.
        max_steps: The optimizer steps in the whole run.
    """

    epochs: int
    steps_per_epoch: int
    rows: int
    samples: float
    batch_size: int | bool
    batches_per_epoch: int | None
    max_steps: int

    def with_batch_size(self, batch_size: int) -> "TrainingValues":
        """Return the same values with another batch size, if this release has one here."""
        return self if isinstance(self.batch_size, bool) else self._replace(batch_size=batch_size)


class Checkpoints(Protocol):
    """Writes and reads the parts of a checkpoint that Trainer would hold in memory at once."""

    def writing(self, run_directory: Path) -> AbstractContextManager[None]:
        """Return the context in which Trainer writes one checkpoint."""

    def save_optimizer(self, checkpoint: Path) -> None:
        """Write the optimizer and the scheduler."""

    def prepare_resuming(self, checkpoint: Path) -> None:
        """Begin to resume. The optimizer does not exist yet."""

    def load_optimizer(self, checkpoint: Path) -> None:
        """Restore the optimizer and the scheduler."""

    def load_weights(self, checkpoint: Path) -> None:
        """Restore the weights alone."""


class CheckpointHooks(Trainer):
    """Hands Trainer's checkpoints to another object. Trainer has only private methods for them.

    Attributes:
        _checkpoints: That object, or None to leave the checkpoints to Trainer.
    """

    _checkpoints: Checkpoints | None = None

    def _use_checkpoints(self, checkpoints: Checkpoints) -> None:
        overridden = [name for name in vars(CheckpointHooks) if name.startswith(("_save", "_load"))]
        require(Trainer, "_get_output_dir", *overridden)
        self._checkpoints = checkpoints

    def _before_resuming_in_memory(self, checkpoint: Path) -> None:
        """Let a subclass inspect a checkpoint that Trainer is about to load by itself."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with writing_checkpoint(self, trial):
            super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._checkpoints:
            self._checkpoints.save_optimizer(Path(output_dir))
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if self._checkpoints:
            self._checkpoints.prepare_resuming(Path(resume_from_checkpoint))
        else:
            self._before_resuming_in_memory(Path(resume_from_checkpoint))
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._checkpoints and checkpoint:
            self._checkpoints.load_optimizer(Path(checkpoint))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        if self._checkpoints:
            self._checkpoints.load_weights(Path(str(self.state.best_model_checkpoint)))
        else:
            super()._load_best_model()


def writing_checkpoint(trainer: Any, trial: Any) -> AbstractContextManager[None]:
    """Return the context for ``_save_checkpoint`` of a trainer that has ``CheckpointHooks``."""
    checkpoints: Checkpoints | None = trainer._checkpoints
    if checkpoints is None:
        return contextlib.nullcontext()
    return checkpoints.writing(Path(trainer._get_output_dir(trial)))


@contextlib.contextmanager
def saving_into(trainer: Trainer, directory: Path) -> Iterator[None]:
    """Have Trainer write its checkpoint under another directory, and not upload it yet.

    Trainer then looks for old checkpoints in that directory too, and so removes none.
    """
    with temporarily(
        trainer, _get_output_dir=lambda trial: str(directory), _push_from_checkpoint=lambda _: None
    ):
        yield


def after_checkpoint(trainer: Trainer, checkpoint: Path) -> None:
    """Do what ``saving_into`` has kept Trainer from: upload, and apply ``save_total_limit``."""
    require(transformers.trainer, "rotate_checkpoints")
    if trainer.args.push_to_hub:
        trainer._push_from_checkpoint(str(checkpoint))
    if trainer.args.should_save:
        transformers.trainer_utils.rotate_checkpoints(
            output_dir=str(checkpoint.parent),
            save_total_limit=trainer.args.save_total_limit,
            best_model_checkpoint=trainer.state.best_model_checkpoint,
            use_mtime=True,
        )


@contextlib.contextmanager
def removing_checkpoints_with(remove: Callable[[Path], None]) -> Iterator[None]:
    """Have Trainer call a function in place of ``shutil.rmtree``, which it uses for checkpoints."""
    with contextlib.ExitStack() as patches:
        for module in transformers.trainer, transformers.trainer_utils:
            require(module, "shutil")
            members = vars(module.shutil) | {"rmtree": lambda path, **_: remove(Path(path))}
            patches.enter_context(temporarily(module, shutil=SimpleNamespace(**members)))
        yield


def require_overridable_methods() -> None:
    """Raise unless Trainer still has the methods whose overrides Lockstep looks for."""
    require(Trainer, *LOSS_METHODS, SAMPLER_METHOD)


def newer_argument(args: TrainingArguments, name: str) -> Any:
    """Return a training argument that transformers 4.57 lacks, or None on such an old release."""
    if compare_versions("transformers", ">=", _HAS_NEWER_ARGUMENTS):
        require(args, name)
    return getattr(args, name, None)


def training_collator(trainer: Trainer) -> Callable[[list[Any]], Any]:
    """Return the trainer's collator as Trainer calls it, which is without the unused columns."""
    require(trainer, "_get_collator_with_removed_columns")
    collate: Callable[[list[Any]], Any] = trainer._get_collator_with_removed_columns(
        trainer.data_collator, "training"
    )
    return collate


def model_input_columns(trainer: Trainer) -> list[str]:
    """Return the columns that the trainer takes to be inputs of its model."""
    require(trainer, "_set_signature_columns_if_needed", "_signature_columns")
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns or ())


def to_device(trainer: Trainer, batch: Mapping[str, Any]) -> Any:
    """Move a batch as Trainer does, which under DeepSpeed also casts floating-point tensors."""
    require(trainer, "_prepare_input")
    return trainer._prepare_input(batch)


def begin_training_step(trainer: Trainer, model: Any) -> None:
    """Do what ``training_step`` does before it prepares its inputs.

    A schedule-free optimizer then swaps the weights that are trained for those that are evaluated.
    """
    model.train()
    if callable(train := getattr(trainer.optimizer, "train", None)):
        train()


def prepare_inputs(trainer: Trainer, inputs: Any) -> dict[str, Any]:
    """Make a micro-batch ready for the loss. This is where GRPOTrainer samples its completions."""
    require(trainer, "_prepare_inputs")
    return trainer._prepare_inputs(inputs)


def inputs_already_prepared(trainer: Trainer) -> AbstractContextManager[None]:
    """Keep ``training_step`` from preparing its inputs a second time."""
    return temporarily(trainer, _prepare_inputs=dict)


def micro_batches_in_step(trainer: Trainer) -> int:
    """Return the number of micro-batches in this step, which an epoch's last may have fewer of."""
    require(trainer, "current_gradient_accumulation_steps")
    return int(trainer.current_gradient_accumulation_steps)


def one_micro_batch_in_step(trainer: Trainer) -> AbstractContextManager[None]:
    """Keep ``training_step`` from dividing the loss by the number of micro-batches."""
    return temporarily(trainer, current_gradient_accumulation_steps=1)


def set_micro_batches_in_step(trainer: Trainer, count: int) -> None:
    """Give a trainer the count that its training loop would, to call ``training_step`` without it.

    Trainer creates the attribute only in that loop, so its presence cannot be required here. If
    Trainer renames it, ``training_step`` and ``one_micro_batch_in_step`` both raise.
    """
    trainer.current_gradient_accumulation_steps = count


def without_neftune(trainer: Trainer) -> AbstractContextManager[None]:
    """Keep ``train`` from adding Trainer's own NEFTune noise to the embeddings."""
    return temporarily(trainer, neftune_noise_alpha=None)


def creates_its_scheduler(trainer: Trainer) -> bool:
    """Return whether Trainer makes the learning-rate scheduler, because the user passed none."""
    require(trainer, "_created_lr_scheduler")
    return trainer.lr_scheduler is None or trainer._created_lr_scheduler


def scheduler_for(trainer: Trainer, steps: int) -> Any:
    """Return the scheduler that the trainer would make for a run, and leave its own in place."""
    with temporarily(trainer, lr_scheduler=None, _created_lr_scheduler=False):
        trainer.create_scheduler(num_training_steps=steps)
        return trainer.lr_scheduler

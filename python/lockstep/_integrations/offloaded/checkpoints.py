"""Writes and reads Trainer's checkpoints within the budget, and shows only those that are whole.

Trainer resumes from the directory ``checkpoint-N`` with the highest number, whatever is in it. So a
checkpoint gets that name only once it is complete, and loses the name before it is deleted. In the
meantime it lies in a hidden directory beside the checkpoints.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lockstep._errors import InputError
from lockstep._integrations.offloaded.optimizer import offloaded_optimizer
from lockstep._offload.checkpoint.writer import flush
from lockstep._offload.training.loading import load_weights
from lockstep._offload.training.source import TrainingSource
from lockstep._upstream import trainer as upstream

STATE_NAME = "offloaded_state.safetensors"
# The hidden directory, and its parts: for the checkpoint that is being written, for an earlier one
# of the same step that it replaces, and for one that is being deleted.
_HIDDEN, _NEW, _REPLACED, _DELETED = ".unfinished", "new", "replaced", "deleted"


class OffloadedCheckpoints:
    """The checkpoints of one trainer. All ranks must call each method together."""

    def __init__(self, trainer: Any, source: TrainingSource) -> None:
        self._trainer, self._source = trainer, source
        self._is_writing = False

    @contextlib.contextmanager
    def writing(self, run_directory: Path) -> Iterator[None]:
        """Have Trainer write a checkpoint out of sight, and put it in place when the block ends."""
        if self._is_writing:
            yield
            return
        trainer, name = self._trainer, f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}"
        draft, checkpoint = run_directory / _HIDDEN / _NEW / name, run_directory / name
        self.recover(run_directory)
        self._is_writing = True
        try:
            with upstream.saving_into(trainer, draft.parent):
                yield
        finally:
            self._is_writing = False
        if trainer.state.best_model_checkpoint == str(draft):
            trainer.state.best_model_checkpoint = str(checkpoint)

        def finish() -> None:
            trainer.state.save_to_json(str(draft / TRAINER_STATE_NAME))
            _put_in_place(draft, checkpoint)

        self._on_first_rank(finish)
        upstream.after_checkpoint(trainer, checkpoint)

    def recover(self, run_directory: Path) -> None:
        """Clear up after a process that was killed while it wrote or deleted a checkpoint."""
        self._on_first_rank(lambda: _recover(run_directory))

    def save_optimizer(self, checkpoint: Path) -> None:
        """Write the master weights, the optimizer and the scheduler into one file."""
        trainer = self._trainer
        optimizer = offloaded_optimizer(trainer.optimizer, trainer.model)
        optimizer.save_checkpoint(checkpoint / STATE_NAME, trainer.lr_scheduler.state_dict())
        if trainer.args.should_save:
            # Without these files, a plain Trainer would resume with a new optimizer and schedule,
            # and say nothing. With no groups in the first file, that Trainer raises an error.
            torch.save({"state": {}, "param_groups": []}, checkpoint / OPTIMIZER_NAME)
            torch.save(trainer.lr_scheduler.state_dict(), checkpoint / SCHEDULER_NAME)

    def prepare_resuming(self, checkpoint: Path) -> None:
        """Load the weights of a checkpoint that has no optimizer, as with ``save_only_model``.

        The weights of any other checkpoint are loaded with its optimizer.
        """
        if (checkpoint / STATE_NAME).is_file():
            return
        if (checkpoint / OPTIMIZER_NAME).is_file():
            raise InputError(
                f"{checkpoint} was trained in memory, and its {OPTIMIZER_NAME} cannot be offloaded",
                "to start a new run from its weights, give the directory to offload_pretrained",
            )
        self.load_weights(checkpoint)

    def load_optimizer(self, checkpoint: Path) -> None:
        """Restore what ``save_optimizer`` wrote, if the checkpoint has it."""
        trainer = self._trainer
        if (checkpoint / STATE_NAME).is_file():
            optimizer = offloaded_optimizer(trainer.optimizer, trainer.model)
            trainer.lr_scheduler.load_state_dict(optimizer.load_checkpoint(checkpoint / STATE_NAME))

    def load_weights(self, checkpoint: Path) -> None:
        """Restore the weights that ``save_model`` wrote, and leave the optimizer as it is."""
        load_weights(self._trainer.model, self._source, checkpoint)

    def _on_first_rank(self, work: Callable[[], None]) -> None:
        """Wait for all ranks, and then have them wait for the first rank to call a function."""
        ranks = self._source.ranks
        self._source.wait_for_ranks("the trainer's checkpoint")
        ranks.channel.together(lambda: None if ranks.rank else work())


def refuse_in_memory(checkpoint: Path) -> None:
    """Raise if a model that is not offloaded is about to resume from an offloaded state."""
    if (checkpoint / STATE_NAME).is_file():
        raise InputError(
            f"{checkpoint} was trained offloaded, and its optimizer cannot be loaded into memory",
            "resume with offload_pretrained(..., train=True), with any budget, or start a new run "
            "from the directory's weights",
        )


def remove(checkpoint: Path) -> None:
    """Delete a checkpoint so that no part of it is ever seen under its name."""
    hidden = checkpoint.parent / _HIDDEN
    with contextlib.suppress(OSError):  # Trainer too leaves a checkpoint that it cannot delete.
        _move(checkpoint, hidden / _DELETED / checkpoint.name)
    shutil.rmtree(hidden, ignore_errors=True)


def _put_in_place(draft: Path, checkpoint: Path) -> None:
    hidden = checkpoint.parent / _HIDDEN
    if checkpoint.is_dir() and not (checkpoint / TRAINER_STATE_NAME).exists():
        for path in checkpoint.iterdir():  # A callback or a subclass has put its own files there.
            if not (draft / path.name).exists():
                path.rename(draft / path.name)
    for path in (*draft.rglob("*"), draft):
        flush(path)
    if checkpoint.exists():
        _move(checkpoint, hidden / _REPLACED / checkpoint.name)
    _move(draft, checkpoint)
    _recover(checkpoint.parent)


def _recover(run_directory: Path) -> None:
    hidden = run_directory / _HIDDEN
    for replaced in (hidden / _REPLACED).glob("*"):
        is_missing = not (run_directory / replaced.name).exists()
        _move(replaced, (run_directory if is_missing else hidden / _DELETED) / replaced.name)
    shutil.rmtree(hidden, ignore_errors=True)


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)
    flush(destination.parent)

"""The state of one call of ``train`` on the loader's batches, and the callback that acts on it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from lockstep._integrations.transformers.checkpoints import RunPosition, save_position
from lockstep._integrations.transformers.loaders import TrainerLoader, TrainerStream
from lockstep._integrations.transformers.token_counts import tokens_in_step


class LoaderRun:
    """One call of ``train`` on the loader's batches.

    Attributes:
        loader: The loader that the run trains on.
        epochs: The number of epochs to report, which is not the number of passes that Trainer got.
        ignore_data_skip: The user's value of that argument.
        before_step: The position before the latest step's batches were taken.
        saved_step: The ``global_step`` of the latest checkpoint that was given a position.
    """

    def __init__(self, trainer: Any, loader: TrainerLoader | TrainerStream, epochs: int) -> None:
        self._trainer, self.loader, self.epochs = trainer, loader, epochs
        self.ignore_data_skip = trainer.args.ignore_data_skip
        self.before_step: RunPosition | None = None
        self.saved_step: int | None = None
        # What Trainer's and the subclass's counts of tokens must be after the present step.
        self._tokens_seen: int | None = None
        self._subclass_tokens: int | None = None

    def note_position(self) -> None:
        """Record the position. Call this before taking a step's batches from the loader."""
        self.before_step = RunPosition(self._trainer.state.global_step, self.loader.state_dict())

    def count_tokens(self, batches: Sequence[Mapping[str, Any]]) -> None:
        """Count a step's tokens, if the trainer logs them. All ranks must call this together."""
        trainer = self._trainer
        trainer_counts = trainer.args.include_num_input_tokens_seen not in ("no", False)
        subclass_tokens = trainer._support.logged_tokens()
        if trainer_counts or subclass_tokens is not None:
            tokens = tokens_in_step(trainer, batches)
            if trainer_counts:
                self._tokens_seen = trainer.state.num_input_tokens_seen + tokens
            if subclass_tokens is not None:
                self._subclass_tokens = subclass_tokens + tokens

    def correct_token_counts(self) -> None:
        """Replace what the trainer counted during the step by the result of ``count_tokens``."""
        if self._tokens_seen is not None:
            self._trainer.state.num_input_tokens_seen = self._tokens_seen
        if self._subclass_tokens is not None:
            self._trainer._support.set_logged_tokens(self._subclass_tokens)

    def save(self, checkpoint: Path) -> None:
        """Write the position into a checkpoint.

        A signal can ask for a checkpoint in the middle of a step. The loader has then served a step
        that the weights do not reflect yet, so the position before that step is saved.
        """
        step = self._trainer.state.global_step
        if self.before_step and self.before_step.global_step == step:
            save_position(checkpoint, self.before_step)
        else:
            save_position(checkpoint, RunPosition(step, self.loader.state_dict()))
        self.saved_step = step


class RunCallback(TrainerCallback):
    """Does a run's work for which Trainer has a callback event and no method to override.

    It also verifies that Trainer has called PackedTrainer's overrides. If a subclass or a new
    release of transformers bypassed one, a resumed run would train on the wrong samples.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def _run(self) -> LoaderRun | None:
        """The trainer's run, or None if Trainer's own micro-batches are used."""
        run: LoaderRun | None = self._trainer._run
        if run is None and not self._trainer._choice.own_batches:
            raise _not_called("set_initial_training_values")
        return run

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if run := self._run:
            args.ignore_data_skip, state.num_train_epochs = run.ignore_data_skip, run.epochs
            with self._trainer.accelerator.autocast():
                run.loader.check(self._trainer.model_wrapped)  # The model is only now wrapped.

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if run := self._run:
            run.correct_token_counts()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if run := self._run:
            if run.before_step is None:
                raise _not_called("get_batch_samples")
            state.epoch = run.loader.epochs_done

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (run := self._run) and args.should_save and run.saved_step != state.global_step:
            raise _not_called("save_model")


def _not_called(method: str) -> RuntimeError:
    return RuntimeError(
        f"Trainer did not call PackedTrainer's {method}, which training depends on\n"
        "hint: have an override of it call super(), or upgrade lockstep-torch"
    )

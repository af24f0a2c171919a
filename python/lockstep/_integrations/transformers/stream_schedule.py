"""Trains for ``num_train_epochs`` on a stream whose number of steps is not known in advance."""

import math
from collections.abc import Callable
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR
from transformers import ProgressCallback, Trainer, TrainerCallback

from lockstep._errors import InputError
from lockstep._integrations.transformers.loaders import TrainerStream
from lockstep._upstream import trainer as upstream
from lockstep._upstream.attributes import temporarily


class StreamSchedule(TrainerCallback):
    """Keeps ``max_steps`` and the learning rate in line with an estimate of the run's steps.

    The callback acts only on a stream that has a length, and only if ``max_steps`` is not set.
    The length counts rows, so the number of steps is known only when all rows have been read.
    Before each step the total is estimated again, and the learning rate follows the schedule for
    that total. The estimate is exact in the last window, so the schedule ends with the last step.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._loader: TrainerStream | None = None  # This is None while the callback does not act.
        self._scheduled_steps = 0
        self._may_reschedule = False

    def begin_run(
        self, loader: TrainerStream, usual_values: Callable[[], upstream.TrainingValues]
    ) -> upstream.TrainingValues:
        """Return the values that Trainer should use for a run on a stream.

        Args:
            loader: The stream's loader.
            usual_values: Returns the values that Trainer computes from its present arguments.
        """
        args = self._trainer.args
        self._loader, self._scheduled_steps = None, 0
        if args.max_steps > 0 or (steps_per_epoch := loader.estimate_steps()[1]) is None:
            return usual_values()
        epochs = loader.epoch_limit = args.num_train_epochs
        self._loader = loader
        self._may_reschedule = upstream.creates_its_scheduler(self._trainer)
        with temporarily(args, max_steps=max(math.ceil(steps_per_epoch * epochs), 1)):
            values = usual_values()
        return values._replace(epochs=math.ceil(epochs), samples=values.rows * epochs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loader is not None:
            self._loader.start_after(state.epoch or 0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loader is None:
            return
        state.max_steps = _estimate_total_steps(self._loader, state.global_step + 1)
        if state.max_steps != self._scheduled_steps:
            self._scheduled_steps = state.max_steps
            state.compute_steps(args, state.max_steps)  # for intervals that are a share of the run
            self._reschedule(state.max_steps)
            for callback in self._trainer.callback_handler.callbacks:
                if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                    callback.training_bar.total = state.max_steps

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loader is not None and self._loader.epoch + 1 >= self._loader.epoch_limit:
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loader = None

    def _reschedule(self, steps: int) -> None:
        """Stretch a schedule that Trainer made to a new total. Leave the user's own as it is."""
        scheduler = self._trainer.lr_scheduler
        if isinstance(scheduler, AcceleratedScheduler):
            scheduler = scheduler.scheduler
        follows_a_metric = hasattr(scheduler, "patience")  # as ReduceLROnPlateau does
        if not self._may_reschedule or follows_a_metric:
            return
        if not isinstance(scheduler, LambdaLR):
            raise InputError(
                f"{type(scheduler).__name__} needs the number of steps in advance, which a "
                "stream's length does not give",
                "set max_steps",
                ["max_steps"],
            )
        scheduler.lr_lambdas = upstream.scheduler_for(self._trainer, steps).lr_lambdas
        # A new scheduler takes one step as it is constructed, which sets the optimizer's rates.
        stretched = LambdaLR(scheduler.optimizer, scheduler.lr_lambdas, scheduler.last_epoch - 1)
        scheduler.load_state_dict(stretched.state_dict())


def _estimate_total_steps(loader: TrainerStream, steps_served: int) -> int:
    """Estimate the steps of the whole run, given how many the loader has served in all epochs."""
    served_in_epoch, this_epoch = loader.estimate_steps()
    assert this_epoch is not None
    in_earlier_epochs = steps_served - served_in_epoch
    has_earlier_epochs = loader.epoch and in_earlier_epochs > 0
    each_later_epoch = in_earlier_epochs / loader.epoch if has_earlier_epochs else this_epoch
    epochs_left = loader.epoch_limit - loader.epoch  # This includes the current epoch.
    remaining = this_epoch * min(epochs_left, 1) + each_later_epoch * max(epochs_left - 1, 0)
    return max(in_earlier_epochs + math.ceil(remaining), steps_served)

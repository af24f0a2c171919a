"""Keeps a Trainer's epochs in line with the loader's.

Trainer finds its place in the data by dividing ``global_step`` by the length of an epoch, which
is wrong as soon as that length changes. So it is told to skip nothing and is given epochs to
spare, and the loader's saved state says where to go on. A stream's epoch ends where the stream
does.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import ProgressCallback, Trainer, TrainerCallback
from transformers.trainer_utils import seed_worker

from lockstep import PackedLoader
from lockstep._upstream.attributes import temporarily

_ENDLESS = 2**40  # steps, for an epoch that only the stream's end can end


class TrainerLoader(PackedLoader):
    """A loader that numbers the epochs itself, and whose length never changes."""

    def __init__(self, *args: Any, seed: int, **kwargs: Any) -> None:
        # With a generator of its own, the start of a pass leaves the model's random numbers alone.
        super().__init__(*args, seed=seed, generator=torch.Generator(), **kwargs)
        self._seed, self._length = seed, super().__len__()
        self._pass: Iterator[Any] = iter(())
        self._taken: int | None = None  # batches, in Trainer's latest epoch

    def __len__(self) -> int:
        return self._length

    @property
    def epoch_steps(self) -> int:
        return self._length // self.gradient_accumulation_steps

    @property
    def epochs_done(self) -> float:
        return self.epoch + max(1 - (self.steps_left or 0) / self.epoch_steps, 0)

    def set_epoch(self, epoch: int) -> None:
        """Pass over Trainer's number for the epoch."""

    def end_pass(self) -> None:
        """Let the workers go. The garbage collector would wait five seconds for each."""
        self._pass, self._taken = iter(()), None

    def start_at(self, epoch: int, state: Mapping[str, Any] | None) -> None:
        super().set_epoch(epoch)
        if state is not None:
            self.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # The replanned rest of an epoch can be longer than Trainer takes an epoch to be.
        if self._taken != len(self) or not self.steps_left:
            if self._taken is not None or not self.steps_left:
                super().set_epoch(self.epoch + 1)
            assert self.generator
            self.generator.manual_seed(self._seed + self.epoch)
            self._pass = super().__iter__()
        self._taken = 0
        for batch in self._pass:
            self._taken += 1
            yield batch


class TrainerStream(PackedLoader):
    """A loader that serves the next epoch of a stream in each of Trainer's epochs.

    Attributes:
        epochs: How many to serve, if Trainer's ``max_steps`` does not end the training.
    """

    def __init__(self, *args: Any, worker_init_fn: Any, **kwargs: Any) -> None:
        # Trainer's seeds depend on the rank, whereas a shard may resume on any rank.
        own = None if getattr(worker_init_fn, "func", None) is seed_worker else worker_init_fn
        super().__init__(*args, worker_init_fn=own, **kwargs)
        self.epochs = math.inf
        self._begun = self._resumed = False

    def __len__(self) -> int:
        """Without ``max_steps``, Trainer takes the length as a bound on an epoch's batches."""
        if self.epochs == math.inf:
            return super().__len__()
        return _ENDLESS * self.gradient_accumulation_steps

    @property
    def epochs_done(self) -> float:
        taken, total = self.estimate_steps()
        return self.epoch + taken / total if total else self.epoch

    def set_epoch(self, epoch: int) -> None:
        """Pass over Trainer's number for the epoch."""

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._resumed = True

    def start_after(self, epochs_done: float) -> None:
        """Go on from a checkpoint's count of epochs, unless its loader state says more."""
        if epochs_done >= self.epochs:
            self.epochs = 0
        elif not self._resumed:
            super().set_epoch(int(epochs_done))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Trainer stops at an epoch without batches, and a resumed epoch may have none left.
        for _ in range(2 if self._resumed and not self._begun else 1):
            epoch, self._begun, served = self.epoch + self._begun, True, False
            if epoch >= self.epochs:
                return
            super().set_epoch(epoch)
            for batch in super().__iter__():
                served = True
                yield batch
            if served:
                return


class StreamEpochs(TrainerCallback):
    """Trains for ``num_train_epochs`` on a stream that has a length, if ``max_steps`` is not set.

    The length counts rows, so the number of steps is known only once all rows have been read.
    Before each step the total is estimated anew, and the learning rate follows the schedule of that
    total. The estimate is exact in the last window, so the schedule ends with the last step.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._loader: TrainerStream | None = None

    def initial_values(self, loader: TrainerStream, usual: Callable[[], Any]) -> tuple[Any, ...]:
        """Return what ``set_initial_training_values`` should, given Trainer's ``usual`` way."""
        trainer, args = self._trainer, self._trainer.args
        self._loader, self._scheduled = None, 0
        if args.max_steps > 0 or (steps := loader.estimate_steps()[1]) is None:
            return tuple(usual())
        self._loader, loader.epochs = loader, args.num_train_epochs
        self._owns_schedule = trainer.lr_scheduler is None or trainer._created_lr_scheduler
        with temporarily(args, max_steps=max(math.ceil(steps * loader.epochs), 1)):
            _, epoch_steps, rows, _, *others = usual()
        return math.ceil(loader.epochs), epoch_steps, rows, rows * loader.epochs, *others

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loader is not None:
            self._loader.start_after(state.epoch or 0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (loader := self._loader) is None:
            return
        taken, total = loader.estimate_steps()  # the step that begins has been taken
        assert total is not None
        earlier, left = state.global_step + 1 - taken, loader.epochs - loader.epoch
        each_later = earlier / loader.epoch if loader.epoch and earlier > 0 else total
        steps = earlier + math.ceil(total * min(left, 1) + each_later * max(left - 1, 0))
        state.max_steps = max(steps, state.global_step + 1)
        if state.max_steps != self._scheduled:
            self._scheduled = state.max_steps
            state.compute_steps(args, state.max_steps)
            self._reschedule(state.max_steps)
            for callback in self._trainer.callback_handler.callbacks:
                if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                    callback.training_bar.total = state.max_steps

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loader is not None and self._loader.epoch + 1 >= self._loader.epochs:
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loader = None

    def _reschedule(self, steps: int) -> None:
        """Stretch the schedule that Trainer made, but not one that the user has given it."""
        trainer = self._trainer
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        if not self._owns_schedule or hasattr(scheduler, "patience"):  # which follows a metric
            return
        if not isinstance(scheduler, LambdaLR):
            raise ValueError(
                f"{type(scheduler).__name__} needs the number of steps in advance, which a "
                "stream's length does not give\nhint: set max_steps"
            )
        with temporarily(trainer, lr_scheduler=None, _created_lr_scheduler=False):
            trainer.create_scheduler(num_training_steps=steps)
            scheduler.lr_lambdas = trainer.lr_scheduler.lr_lambdas
        factors = (factor(scheduler.last_epoch) for factor in scheduler.lr_lambdas)
        rates = [base * factor for base, factor in zip(scheduler.base_lrs, factors, strict=True)]
        scheduler._last_lr = rates
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

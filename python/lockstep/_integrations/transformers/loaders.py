"""Loaders that keep their own count of epochs inside Trainer's training loop.

Trainer finds its position in the data by dividing ``global_step`` by the length of an epoch. That
is wrong as soon as the length changes, as it does when a run resumes on another number of ranks.
So Trainer is told to skip no batches, its numbers for the epochs are ignored, and the loader's
saved state decides where training goes on.

A *pass* is one of Trainer's iterations over the loader. It is usually one of the loader's epochs.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker

from lockstep import PackedLoader
from lockstep._integrations.transformers.checkpoints import RunPosition
from lockstep._upstream.trainer import TrainingValues

# The steps that a stream's epoch claims to have, so that only the stream's end can end the epoch.
_UNBOUNDED_STEPS = 2**40

# The passes that Trainer gets beyond max_steps // steps_per_epoch. A run may begin and end with a
# part of an epoch, and a replanned epoch may need a further pass. Trainer stops at max_steps.
_SPARE_PASSES = 3


class TrainerLoader(PackedLoader):
    """A loader of a map-style dataset, whose length stays that of a whole epoch after resuming."""

    def __init__(self, *args: Any, seed: int, **kwargs: Any) -> None:
        # With its own generator, starting an epoch does not draw from the model's random numbers.
        super().__init__(*args, seed=seed, generator=torch.Generator(), **kwargs)
        self._seed, self._batches_per_epoch = seed, super().__len__()
        self._epoch_iterator: Iterator[Any] = iter(())
        self._served_in_pass: int | None = None  # This is None before the first pass.

    def __len__(self) -> int:
        return self._batches_per_epoch

    @property
    def epochs_done(self) -> float:
        """The epochs that have been served, including the fraction of the current one."""
        steps_per_epoch = len(self) // self.gradient_accumulation_steps
        return self.epoch + max(1 - (self.steps_left or 0) / steps_per_epoch, 0)

    def set_epoch(self, epoch: int) -> None:
        """Ignore Trainer's number for the epoch."""

    def begin_run(
        self, position: RunPosition, usual: TrainingValues, args: TrainingArguments
    ) -> tuple[TrainingValues, int]:
        """Move to the position where a run starts, and work out how long the run is.

        Args:
            position: The position of the checkpoint that is resumed, or the start.
            usual: The values that Trainer computed for this loader.
            args: The trainer's arguments.

        Returns:
            The values that Trainer should use, and the number of epochs to report.
        """
        step, per_epoch = position.global_step, usual.steps_per_epoch
        super().set_epoch(step // per_epoch)
        if position.loader_state is not None:
            self.load_state_dict(position.loader_state)

        # The steps by which global_step is ahead of a run that always had the present settings.
        surplus = step + (self.steps_left or 0) - (self.epoch + 1) * per_epoch
        if args.max_steps > 0:
            max_steps, epochs = usual.max_steps, math.ceil((usual.max_steps - surplus) / per_epoch)
            samples: float = usual.rows * max_steps // per_epoch
        else:
            max_steps, epochs, samples = usual.max_steps + surplus, usual.epochs, usual.samples
        passes = max_steps // per_epoch + _SPARE_PASSES if step < max_steps else 0
        values = usual._replace(
            epochs=passes, samples=samples, batches_per_epoch=len(self), max_steps=max_steps
        )
        # Trainer's batch size comes from per_device_train_batch_size, which the loader ignores.
        return values.with_batch_size(round(usual.rows / per_epoch)), epochs

    def end_run(self) -> None:
        """End the workers now. If the garbage collector did it, each would take five seconds."""
        self._epoch_iterator, self._served_in_pass = iter(()), None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # The replanned rest of an epoch can be longer than a pass. The next pass then continues it.
        continues_epoch = self._served_in_pass == len(self) and self.steps_left
        if not continues_epoch:
            if self._served_in_pass is not None or not self.steps_left:
                super().set_epoch(self.epoch + 1)
            assert self.generator
            self.generator.manual_seed(self._seed + self.epoch)
            self._epoch_iterator = super().__iter__()
        self._served_in_pass = 0
        for batch in self._epoch_iterator:
            self._served_in_pass += 1
            yield batch


class TrainerStream(PackedLoader):
    """A loader of a stream, which serves the stream's next epoch in each pass.

    Attributes:
        epoch_limit: How many epochs to serve. It is infinite if ``max_steps`` ends the training.
    """

    def __init__(self, *args: Any, worker_init_fn: Any, **kwargs: Any) -> None:
        # Trainer's seeds for workers depend on the rank, but a shard may resume on any rank.
        if getattr(worker_init_fn, "func", None) is seed_worker:
            worker_init_fn = None
        super().__init__(*args, worker_init_fn=worker_init_fn, **kwargs)
        self.epoch_limit = math.inf
        self._has_begun = self._is_resumed = False

    def __len__(self) -> int:
        """Return a bound on an epoch's batches, which Trainer needs if ``max_steps`` is not set."""
        if self.epoch_limit == math.inf:
            return super().__len__()  # This raises TypeError, as Trainer expects of a stream.
        return _UNBOUNDED_STEPS * self.gradient_accumulation_steps

    @property
    def epochs_done(self) -> float:
        """The epochs that have been served, including an estimate for the current one."""
        served, total = self.estimate_steps()
        return self.epoch + served / total if total else self.epoch

    def set_epoch(self, epoch: int) -> None:
        """Ignore Trainer's number for the epoch."""

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved state."""
        super().load_state_dict(state_dict)
        self._is_resumed = True

    def start_after(self, epochs_done: float) -> None:
        """Skip the epochs that a checkpoint has done, unless a loaded state gives the position."""
        if epochs_done >= self.epoch_limit:
            self.epoch_limit = 0
        elif not self._is_resumed:
            super().set_epoch(int(epochs_done))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Trainer stops at a pass without batches. A resumed epoch may have none left, so the first
        # pass of a resumed run may go on to the next epoch.
        attempts = 2 if self._is_resumed and not self._has_begun else 1
        for _ in range(attempts):
            epoch = self.epoch + 1 if self._has_begun else self.epoch
            self._has_begun = True
            if epoch >= self.epoch_limit:
                return
            super().set_epoch(epoch)
            has_served = False
            for batch in super().__iter__():
                has_served = True
                yield batch
            if has_served:
                return

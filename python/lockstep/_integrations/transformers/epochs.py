"""Keeps a Trainer's epochs in line with the loader's.

Trainer finds its place in the data by dividing ``global_step`` by the length of an epoch, which
is wrong as soon as that length changes. So it is told to skip nothing and is given epochs to
spare, and the loader's saved state says where to go on.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.trainer_utils import seed_worker

from lockstep import PackedLoader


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
    """A loader that goes on into the next epoch, until Trainer has taken ``max_steps``."""

    def __init__(self, *args: Any, worker_init_fn: Any, **kwargs: Any) -> None:
        # Trainer's seeds differ by rank, so that a whole stream could look divided.
        own = None if getattr(worker_init_fn, "func", None) is seed_worker else worker_init_fn
        super().__init__(*args, worker_init_fn=own, **kwargs)

    @property
    def epochs_done(self) -> float:
        return self.epoch

    def set_epoch(self, epoch: int) -> None:
        """Pass over Trainer's number for the epoch."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        empty = 0
        while empty < 2:  # a resumed epoch may have nothing left
            empty += 1
            for batch in super().__iter__():
                empty = 0
                yield batch

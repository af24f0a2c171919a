"""Makes a copy of a trainer on which ``training_step`` can run without side effects."""

import copy
from typing import Any

import torch
from torch import Tensor

from lockstep._upstream.trainer import set_micro_batches_in_step

# The values that a switch gets when it is turned on. Any values that are far from zero would do.
_LATE_STEP = 100_000
_LATE_WEIGHT = 0.5


def dry_run_copy(trainer: Any, switches: set[str], switched_on: bool = False) -> Any:
    """Return a copy of a trainer that logs nothing, updates nothing, and keeps its own metrics.

    The copy runs no backward pass. ``accelerator.take_loss()`` returns the sum of the losses that
    it would have run one for.

    A *switch* is a value that may turn a term of the loss on later in the run. The run's progress
    is a switch, and so is any attribute of the trainer that is a number and is still zero.

    Args:
        trainer: The PackedTrainer to copy.
        switches: A set to which the copy adds the name of each switch that is read.
        switched_on: Whether the switches get values that they might have at the end of the run.
    """
    counters = trainer._support.counters

    def read_attribute(copied: Any, name: str) -> Any:
        value = super(subclass, copied).__getattribute__(name)
        if name in counters or not _is_zero(value):
            return value
        switches.add(name)
        if switched_on:
            return value + (_LATE_STEP if type(value) is int else _LATE_WEIGHT)
        return value

    members = {"__getattribute__": read_attribute, "__module__": __name__}
    subclass: Any = type(type(trainer).__name__, (type(trainer),), members)
    copied = object.__new__(subclass)
    vars(copied).update({name: _copy_if_mutable(value) for name, value in vars(trainer).items()})
    copied.state = _WatchedState(trainer, switches, switched_on)
    copied.accelerator = _LossKeepingAccelerator(trainer.accelerator)
    copied.log = lambda *_, **__: None
    copied.optimizer = copied._neftune_alpha = None
    set_micro_batches_in_step(copied, 1)
    return copied


def _is_zero(value: Any) -> bool:
    if type(value) is Tensor:
        return value.is_floating_point() and not value.any()
    return type(value) in (int, float) and value == 0


def _copy_if_mutable(value: Any) -> Any:
    """Copy the containers and tensors in which a loss may keep metrics or running means."""
    if isinstance(value, dict):
        copied = copy.copy(value)
        dict.update(copied, {name: _copy_if_mutable(item) for name, item in value.items()})
        return copied
    if type(value) is Tensor and not value.requires_grad:
        return value.clone()
    return copy.copy(value) if isinstance(value, list | set) else value


class _WatchedState:
    """A copy of a ``TrainerState`` that records whether the loss reads the run's progress."""

    def __init__(self, trainer: Any, switches: set[str], at_the_end: bool) -> None:
        self._state, self._switches = copy.deepcopy(trainer.state), switches
        self.max_steps = trainer.args.max_steps if trainer.args.max_steps > 0 else _LATE_STEP
        end = {"global_step": self.max_steps - 1, "epoch": trainer.args.num_train_epochs}
        self._progress = end if at_the_end else dict.fromkeys(end, 0)

    def __getattr__(self, name: str) -> Any:
        if name in self._progress:
            self._switches.add(f"state.{name}")
            return self._progress[name]
        return getattr(self._state, name)


class _LossKeepingAccelerator:
    """An accelerator whose ``backward`` keeps the loss and runs no backward pass."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._losses: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def backward(self, loss: Tensor, **_: Any) -> None:
        self._losses.append(loss.float().cpu())

    def take_loss(self) -> Tensor:
        """Return the sum of the losses since the last call of this method."""
        losses, self._losses = self._losses, []
        return sum(losses, torch.zeros(()))

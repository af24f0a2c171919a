"""A copy of a trainer on which a step can be taken without a trace."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

_LATE_STEP = 100_000  # stands for the end of a run whose length is not known yet


def silent_copy(trainer: Any, switches: set[str], switched_on: bool = False) -> Any:
    """Return a copy of a trainer that logs nothing, updates nothing, and keeps its own metrics.

    A *switch* is something that may turn a term of the loss on later: the run's progress, or an
    attribute of the trainer that is still zero.

    Args:
        switches: Gets the name of each switch that is read.
        switched_on: Whether switches have values as they might at the end of the run.
    """

    def read(silent: Any, name: str) -> Any:
        value = super(kind, silent).__getattribute__(name)
        if name == "_total_train_tokens" or not _is_zero(value):  # which only SFTTrainer logs
            return value
        switches.add(name)
        return value + (_LATE_STEP if type(value) is int else 0.5) if switched_on else value

    kind: Any = type(type(trainer).__name__, (type(trainer),), {"__getattribute__": read})
    kind.__module__ = __name__
    silent = object.__new__(kind)
    vars(silent).update({name: _copied(value) for name, value in vars(trainer).items()})
    silent.state = _Progress(trainer, switches, switched_on)
    silent.accelerator, silent.log = _KeepsLosses(trainer.accelerator), lambda *_, **__: None
    silent.optimizer = silent._noise_alpha = silent._own_batches = None
    silent.current_gradient_accumulation_steps = 1
    return silent


def _is_zero(value: Any) -> bool:
    if type(value) is Tensor:
        return value.is_floating_point() and not value.any()
    return type(value) in (int, float) and value == 0


def _copied(value: Any) -> Any:
    """Copy the containers and tensors in which a loss may keep metrics or running means."""
    if isinstance(value, dict):
        value = copy.copy(value)
        dict.update(value, {name: _copied(item) for name, item in value.items()})
    elif type(value) is Tensor and not value.requires_grad:
        return value.clone()
    return copy.copy(value) if isinstance(value, list | set) else value


def modules_of(trainer: Any) -> list[nn.Module]:
    """Return the model, and any teacher or reference, which a trainer keeps under any name."""
    return [*dict.fromkeys(v for v in vars(trainer).values() if isinstance(v, nn.Module))]


class _Progress:
    """A trainer's state, which notes whether a loss asks how far the run is."""

    def __init__(self, trainer: Any, switches: set[str], is_late: bool) -> None:
        self._state, self._switches = copy.deepcopy(trainer.state), switches
        self.max_steps = trainer.args.max_steps if trainer.args.max_steps > 0 else _LATE_STEP
        late = {"global_step": self.max_steps - 1, "epoch": trainer.args.num_train_epochs}
        self._progress = late if is_late else dict.fromkeys(late, 0)

    def __getattr__(self, name: str) -> Any:
        if name in self._progress:
            self._switches.add(f"state.{name}")
            return self._progress[name]
        return getattr(self._state, name)


class _KeepsLosses:
    """An accelerator that keeps each loss, in place of running its backward pass."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._losses: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def backward(self, loss: Tensor, **_: Any) -> None:
        self._losses.append(loss.float().cpu())

    def take_loss(self) -> Tensor:
        losses, self._losses = self._losses, []
        return sum(losses, torch.zeros(()))

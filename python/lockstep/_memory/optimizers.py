"""Finds the memory that an optimizer will need, before the optimizer has taken a step."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep._errors import in_one_line
from lockstep._memory.meters import is_in_memory, local, measuring
from lockstep._model.sandbox import fixed_random_state
from lockstep._upstream import bitsandbytes, deepspeed

# Each dimension of a trial's parameters has this size, which is large enough for optimizers that
# quantize or factor only large tensors.
_TRIAL_SIZE = 128
# An optimizer that cannot be tried is taken to be Adam in float32: two moments and one temporary.
_ADAM_STATE, _ADAM_SCRATCH = 8, 4

log = logging.getLogger("lockstep")


class _Rates(NamedTuple):
    """Bytes for each element: of all parameters, but ``largest`` of the largest parameter only."""

    state: float
    scratch: float
    largest: float = 0


class OptimizerMemory:
    """The memory of an optimizer on one device.

    Args:
        optimizer: The optimizer, or None. accelerate and DeepSpeed may have wrapped it.
        device: The device whose memory counts.

    Attributes:
        holds_gradients: Whether the optimizer takes the parameters' gradients away, as ZeRO does.
    """

    def __init__(self, optimizer: Any, device: torch.device) -> None:
        self._masters: list[Tensor] = []
        while (inner := getattr(optimizer, "optimizer", None)) is not None:
            self._masters += deepspeed.master_partitions(optimizer)
            optimizer = inner
        self._optimizer, self._device = optimizer, device
        self._rates: dict[tuple[object, ...], _Rates] = {}
        self.holds_gradients = bool(self._masters)

    def needs(self) -> tuple[int, int]:
        """Return the bytes of state that are yet to be created, and those of a step's scratch.

        The optimizer holds its scratch only during its step, when no batch holds any memory.
        """
        pending = scratch = 0.0
        for number, group in enumerate(self._groups()):
            in_group = 0.0
            for kind, parameters in self._by_kind(group).items():
                new = [p for p in parameters if not self._optimizer.state.get(p)]
                if bitsandbytes.is_optimizer(self._optimizer):  # Its kernels need no scratch.
                    rate = partial(bitsandbytes.state_bytes, self._optimizer)
                    pending += sum(local(p).numel() * rate(p) for p in new)
                    continue
                if (number, kind) not in self._rates:
                    self._rates[number, kind] = _rates(self._optimizer, group, parameters[0])
                rates, sizes = self._rates[number, kind], [local(p).numel() for p in parameters]
                pending += rates.state * sum(local(p).numel() for p in new)
                in_group += rates.scratch * sum(sizes) + rates.largest * max(sizes)
                if self._masters:  # ZeRO copies each gradient to the dtype of its master weights.
                    in_group += parameters[0].element_size() * max(sizes)
            scratch = max(scratch, in_group)
        return int(pending), int(scratch)

    def tensors(self) -> Iterator[Tensor]:
        """Yield the tensors that the optimizer holds already."""
        yield from (p for group in self._groups() for p in group["params"])
        for state in self._optimizer.state.values() if self._optimizer else ():
            values = state.values() if isinstance(state, dict) else [state]
            yield from (value for value in values if isinstance(value, Tensor))

    def _groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = self._optimizer.param_groups if self._optimizer else []
        return [groups[0] | {"params": self._masters}] if self._masters else groups

    def _by_kind(self, group: dict[str, Any]) -> dict[object, list[Tensor]]:
        """Sort a group's trained parameters by what may decide how an optimizer treats them."""
        kinds = defaultdict[object, list[Tensor]](list)
        for p in filter(is_in_memory, group["params"]):
            if p.device.type == self._device.type and (self._masters or p.requires_grad):
                kinds[p.dtype, p.ndim > 1].append(p)
        return kinds


def _rates(optimizer: Any, group: dict[str, Any], like: Tensor) -> _Rates:
    """Ask an optimizer what it needs, by letting tiny optimizers of its kind take a step."""
    try:
        with fixed_random_state([like.device.index] if like.is_cuda else []):
            (_, of_two), (state, of_four) = (_trial(optimizer, group, like, n) for n in (2, 4))
    except Exception as error:  # Any constructor or step of any library may be behind this.
        log.debug("%s is taken to need Adam's memory: %s", type(optimizer), in_one_line(error))
        return _Rates(_ADAM_STATE, _ADAM_SCRATCH)
    # An optimizer updates either all parameters at once, or one at a time.
    each = max(of_four - of_two, 0) / 2
    return _Rates(state / 4, each, max(of_two - 2 * each, 0))


def _trial(optimizer: Any, group: dict[str, Any], like: Tensor, count: int) -> tuple[float, float]:
    """Return the state and the scratch of some tiny parameters, for each element of one."""
    shape = [_TRIAL_SIZE] * 2 if like.ndim > 1 else [_TRIAL_SIZE**2]
    parameters = [
        nn.Parameter(torch.ones(shape, dtype=like.dtype, device=like.device)) for _ in range(count)
    ]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    accepted = inspect.signature(type(optimizer)).parameters
    options = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    settings = {name: value for name, value in group.items() if name != "param_names"}
    with measuring(like.device) as meter:
        start = meter.level
        trial = type(optimizer)([settings | {"params": parameters}], **options)
        trial.step()
        state = meter.level - start
        return state / _TRIAL_SIZE**2, (meter.peak - state) / _TRIAL_SIZE**2

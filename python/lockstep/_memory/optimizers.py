"""Finds the memory that an optimizer will need, before the optimizer has taken a step."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep._errors import in_one_line
from lockstep._memory.meters import TensorCounter, local
from lockstep._upstream import bitsandbytes, deepspeed

# Each dimension of a trial's parameters has this size, which is large enough for optimizers that
# quantize or factor only large tensors.
_TRIAL_SIZE = 128
# An optimizer that cannot be tried is taken to be Adam in float32: two moments and one temporary.
_ADAM_STATE, _ADAM_SCRATCH = 8, 4

log = logging.getLogger("lockstep")


class OptimizerMemory(NamedTuple):
    """The bytes that an optimizer needs on a device.

    Attributes:
        pending: The state that the optimizer has yet to create.
        scratch: What the optimizer holds only during its step, when no batch holds any memory.
    """

    pending: int = 0
    scratch: int = 0


class _Rates(NamedTuple):
    """Bytes for each element: of all parameters, but ``largest`` of the largest parameter only."""

    state: float
    scratch: float
    largest: float = 0


def optimizer_memory(optimizer: Any, device: torch.device) -> OptimizerMemory:
    """Ask an optimizer what it will need, by letting a tiny optimizer of its kind take a step."""
    if optimizer is None:
        return OptimizerMemory()
    wrappers = list(_unwrapped(optimizer))
    inner = wrappers[-1]
    masters = next(filter(None, map(deepspeed.master_partitions, wrappers)), None)
    groups = inner.param_groups
    if masters:
        groups = [{**groups[0], "params": masters}]

    pending = scratch = 0.0
    for group in groups:
        kinds = defaultdict[tuple[torch.dtype, int], list[Tensor]](list)
        for p in group["params"]:
            if p.device.type == device.type and (masters or p.requires_grad):
                kinds[p.dtype, min(p.ndim, 2)].append(p)
        in_group = 0.0
        for parameters in kinds.values():
            sizes = [local(p).numel() for p in parameters]
            new = [(p, n) for p, n in zip(parameters, sizes, strict=True) if not inner.state.get(p)]
            if bitsandbytes.is_optimizer(inner):  # Its kernels need no scratch memory.
                pending += sum(n * bitsandbytes.state_bytes(inner, p) for p, n in new)
                continue
            rates = _rates(inner, group, parameters[0])
            pending += rates.state * sum(n for _, n in new)
            in_group += rates.scratch * sum(sizes) + rates.largest * max(sizes)
            if masters:  # DeepSpeed copies the gradient to the dtype of the master weights.
                in_group += parameters[0].element_size() * max(sizes)
        scratch = max(scratch, in_group)
    return OptimizerMemory(int(pending), int(scratch))


def state_tensors(optimizer: Any) -> Iterator[Tensor]:
    """Yield the tensors that an optimizer holds already."""
    if optimizer is not None:
        *_, inner = _unwrapped(optimizer)
        yield from (p for group in inner.param_groups for p in group["params"])
        for state in inner.state.values():
            values = state.values() if isinstance(state, dict) else [state]
            yield from (value for value in values if isinstance(value, Tensor))


def holds_gradients(optimizer: Any) -> bool:
    """Report whether an optimizer takes the gradients away from the parameters, as ZeRO does."""
    return any(map(deepspeed.master_partitions, _unwrapped(optimizer)))


def _unwrapped(optimizer: Any) -> Iterator[Any]:
    """Yield an optimizer and those inside it. accelerate and DeepSpeed wrap in the same way."""
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)


def _rates(optimizer: Any, group: dict[str, Any], like: Tensor) -> _Rates:
    try:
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
    with TensorCounter(like.device) as counter:
        trial = type(optimizer)([settings | {"params": parameters}], **options)
        trial.step()
        return counter.level / _TRIAL_SIZE**2, (counter.peak - counter.level) / _TRIAL_SIZE**2

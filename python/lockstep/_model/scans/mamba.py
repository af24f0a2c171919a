"""Runs the scans of Mamba2 and Mamba over a packed row, with the model's own functions.

The kernels take one initial state for each row of a batch, so each piece gets a row. ``seq_idx``
would need no padding, but it separates samples by multiplying with zero, which lets a NaN through.

The time steps are made ready here and not in the kernel, so that padding has steps of zero.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep._model.attention.masks import PackedRow
from lockstep._model.scans.handover import Transition
from lockstep._model.scans.pieces import require_whole_row
from lockstep._model.scans.recurrence import Recurrence
from lockstep._model.scans.schedule import Call, Schedule
from lockstep._upstream.recurrent import Function

# The work of transformers' Mamba2 scan grows with its chunks. This size is an estimate for a CPU.
_CHUNK_ON_CPU = 64
# A time step so short that the state does not decay in it. A power of two adds no rounding error.
_INSTANT = 2.0**-40


def mamba2_scan(
    function: Function,
    row: PackedRow,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, None]:
    """Stand in for ``mamba_chunk_scan_combined``, whose ``x`` is [1, tokens, heads, head size]."""
    if initial_states is not None or options.get("z") is not None:
        raise NotImplementedError("the layer gives Mamba2's scan a state or a gate")
    require_whole_row(row, *x.shape[:2])
    steps = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    inputs = [tensor.squeeze(0) for tensor in (x, steps, b, c)]
    output = _Mamba2(function, a, options).over(row, inputs).unsqueeze(0)
    return (output, None) if return_final_states else output


def mamba_scan(
    function: Function,
    row: PackedRow,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, None]:
    """Stand in for ``selective_scan_fn``, whose ``x`` is [1, channels, tokens]."""
    if x.dtype == torch.float16 or b.dim() != 3 or c.dim() != 3:
        raise NotImplementedError("Mamba's scan cannot be given a state in float16 or in groups")
    require_whole_row(row, len(x), x.shape[-1])
    x, dt, b, c = (tensor.squeeze(0).T for tensor in (x, dt, b, c))
    steps = _time_steps(dt, delta_bias, delta_softplus)
    skip = options.pop("D", None)
    output = _Mamba(function, a, options).over(row, [x, steps, b, c])
    output = (output if skip is None else output + x * skip).T.unsqueeze(0)
    output = (output if z is None else output * F.silu(z)).to(x.dtype)
    return (output, None) if return_last_state else output


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    steps = dt.float() if bias is None else dt.float() + bias
    return F.softplus(steps) if softplus else steps


class _StateSpace(Recurrence):
    """A scan of inputs x, time steps, B and C, whose state decays by ``exp(A * step)``.

    A state has the shape of a token's x followed by that of its B's last dimension.
    """

    def __init__(self, function: Function, a: Tensor, options: dict[str, Any]) -> None:
        self._function, self._a, self._options = function, a, options

    def transitions(self, schedule: Schedule, inputs: Sequence[Tensor]) -> Transition:
        steps = torch.cat([steps.sum(1) for (steps,) in self.prepare(schedule, inputs[1:2])])
        factor = self._decay(schedule.final(steps))
        return Transition(factor, self.final_states(schedule, inputs), torch.mul)

    def no_transitions(self, inputs: Sequence[Tensor]) -> Transition:
        x, steps, b, _ = inputs
        factor = self._decay(steps[:0])
        return Transition(factor, factor.new_zeros(0, *x.shape[1:], b.shape[-1]), torch.mul)

    def _decay(self, steps: Tensor) -> Tensor:
        """Return the factor for each of some sums of time steps."""
        # Mamba2 has one rate for each head, and Mamba has one for each element of the state.
        rates = self._a.reshape(-1, 1, 1) if self._a.dim() == 1 else self._a
        return (steps.reshape(*steps.shape, *[1] * (rates.dim() - 1)) * rates).exp()


class _Mamba2(_StateSpace):
    def kernel(
        self, call: Call, inputs: Sequence[Tensor], initial: Tensor | None, needs_final: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, steps, b, c = inputs
        options = self._options | {"initial_states": initial, "return_final_states": needs_final}
        if x.device.type == "cpu":  # A GPU's kernel would be compiled again for each size.
            options["chunk_size"] = min(call.length, _CHUNK_ON_CPU)
        result = self._function(x, steps, self._a, b, c, **options)
        output, final = result if needs_final else (result, None)
        return output, final


class _Mamba(_StateSpace):
    """Mamba's kernel takes no initial state, and ignores the gradient of its final state.

    Extra tokens do that work. Each token before a piece writes one column of the state in an
    instant, and each token after the piece reads one column with a time step of zero.
    """

    def kernel(
        self, call: Call, inputs: Sequence[Tensor], initial: Tensor | None, needs_final: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, _, b, _ = inputs
        columns = torch.eye(b.shape[-1], device=b.device).expand(call.rows, -1, -1)
        zeros = x.new_zeros(call.rows, b.shape[-1], x.shape[-1])
        parts = [inputs]
        if initial is not None:
            parts.insert(0, [initial.mT / _INSTANT, zeros + _INSTANT, columns, 0 * columns])
        if needs_final:
            parts.append([zeros, zeros, 0 * columns, columns])
        # The kernel wants x and the time steps in one type, and B and C in that type too.
        x, steps, b, c = (
            torch.cat([part.to(x.dtype).mT for part in tensors], dim=-1)
            for tensors in zip(*parts, strict=True)
        )
        output = self._function(x, steps, self._a, b, c, **self._options)
        start = 0 if initial is None else b.shape[1]
        stop = start + call.length
        return output[..., start:stop].mT, output[..., stop:] if needs_final else None

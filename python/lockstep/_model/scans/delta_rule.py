"""Runs the gated delta rule, or Kimi's variant with a decay for each channel, over a packed row."""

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
from lockstep._model.scans.schedule import Batching, Call, Schedule
from lockstep._upstream.recurrent import Function, implementation

# The chunk size of transformers and flash-linear-attention, and an estimate for small heads
# on a CPU, where the work within a chunk outweighs the calls.
_LARGEST_CHUNK = 64
_SMALLEST_CHUNK = 32
# What transformers and flash-linear-attention add to the squared length of a query or key.
_NORM_EPSILON = 1e-6
# A smaller decay counts as zero. float32 cannot add so small a term to the others, and its products
# would be subnormal numbers, on which a CPU is many times slower.
_LEAST_DECAY = 1e-12
# The options of flash-linear-attention that change the layout or the meaning of the inputs.
_UNSUPPORTED = "head_first", "state_v_first", "transpose_state_layout", "use_gate_in_kernel"

# Whether each implementation takes ``cu_seqlens`` on each type of device.
_takes_offsets: dict[tuple[object, str], bool] = {}


def delta_rule_scan(
    function: Function,
    row: PackedRow,
    *tensors: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> tuple[Tensor, None]:
    """Stand in for ``chunk_gated_delta_rule`` or ``chunk_kda``.

    Args:
        tensors: The queries, keys, values, logarithms of the decays, and betas, each in the shape
            [1, tokens, heads, ...].
    """
    if initial_state is not None or any(options.get(name) for name in _UNSUPPORTED):
        raise NotImplementedError("the layer gives the delta rule a state or an unknown layout")
    _, key, _, log_decay, _ = tensors
    require_whole_row(row, *key.shape[:2])
    rule: _DeltaRule
    if _is_fast_kernel(function, tensors, options):
        rule = _ModelsRule(function, options, Batching.END_TO_END)
    elif log_decay.dim() == 3 and options.get("use_qk_l2norm_in_kernel"):
        rule = _ChunkedRule(key)
    else:
        rule = _ModelsRule(function, options, Batching.PADDED)
    return rule.over(row, [tensor.squeeze(0) for tensor in tensors]).unsqueeze(0), None


def _is_fast_kernel(function: Function, tensors: Sequence[Tensor], options: dict[str, Any]) -> bool:
    """Return whether a function keeps a state for each sequence that ``cu_seqlens`` marks.

    transformers' own function refuses or ignores that argument. The function is tried once, on a
    real call's inputs, because a Triton kernel is compiled and tuned for the first that it gets.
    """
    query, key, value, g, beta = tensors
    tokens, case = query.shape[1], (implementation(function), query.device.type)
    if case not in _takes_offsets and tokens > 1:
        offsets = torch.tensor([0, tokens // 2, tokens], device=query.device)
        options = options | {"cu_seqlens": offsets, "output_final_state": True}
        try:
            with torch.no_grad():
                _, states = function(query, key, value, g=g, beta=beta, **options)
            _takes_offsets[case] = len(states) == 2
        except (TypeError, ValueError):
            _takes_offsets[case] = False
    return _takes_offsets.get(case, False)


class _DeltaRule(Recurrence):
    """A state has the shape [value heads, key size, value size], and a factor is a matrix."""

    def transitions(self, schedule: Schedule, inputs: Sequence[Tensor]) -> Transition:
        # The columns of a state do not mix. Further columns that start as the identity, and that
        # get values of zero, therefore end as the factor.
        query, key, value, g, beta = inputs
        key_size, (heads, value_size) = key.shape[-1], value.shape[1:]
        identity = F.pad(torch.eye(key_size, device=key.device), (value_size, 0))
        initial = identity.expand(schedule.pieces, heads, -1, -1).contiguous()
        widened = [query.detach(), key, F.pad(value, (0, key_size)), g, beta]
        added, factor = self.final_states(schedule, widened, initial).split(
            [value_size, key_size], -1
        )
        return Transition(factor, added, torch.matmul)

    def no_transitions(self, inputs: Sequence[Tensor]) -> Transition:
        _, key, value, _, _ = inputs
        key_size, (heads, value_size) = key.shape[-1], value.shape[1:]
        factor, added = (
            key.new_zeros(0, heads, key_size, size, dtype=torch.float32)
            for size in (key_size, value_size)
        )
        return Transition(factor, added, torch.matmul)


class _ModelsRule(_DeltaRule):
    """Calls the model's own function."""

    def __init__(self, function: Function, options: dict[str, Any], batching: Batching) -> None:
        self._function, self._options, self.batching = function, options, batching

    def kernel(
        self, call: Call, inputs: Sequence[Tensor], initial: Tensor | None, needs_final: bool
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value, g, beta = inputs
        options = self._options | {"initial_state": initial, "output_final_state": needs_final}
        if call.offsets is None:
            options["chunk_size"] = min(call.length, _LARGEST_CHUNK)
        else:
            options["cu_seqlens"] = call.offsets
        output, final = self._function(query, key, value, g=g, beta=beta, **options)
        return output, final


class _ChunkedRule(_DeltaRule):
    """The chunked algorithm of "Gated Delta Networks" (Yang et al., 2024), for a tree of chunks.

    It serves where no fast kernel is installed. All that does not depend on a state is computed for
    all chunks at once, so each level of the tree takes only a few matrix products. transformers'
    function would need a call for each level and length, and its backward pass is quadratic in the
    number of chunks.
    """

    def __init__(self, key: Tensor) -> None:
        small = key.device.type == "cpu" and key.shape[-1] <= _LARGEST_CHUNK
        self.batching = self._size = _SMALLEST_CHUNK if small else _LARGEST_CHUNK

    def over(self, row: PackedRow, inputs: Sequence[Tensor]) -> Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            return super().over(row, inputs).to(inputs[0].dtype)

    def prepare(self, schedule: Schedule, inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        # The shapes are [chunks, heads, tokens, size].
        query, key, value, g, beta = (
            schedule.from_row(tensor).unflatten(0, (-1, self._size)).transpose(1, 2).float()
            for tensor in inputs
        )
        query = _normalized(query.contiguous(), query.shape[-1] ** -0.5)
        key = _normalized(key.contiguous(), 1.0)
        if (repeats := value.shape[1] // key.shape[1]) > 1:
            query, key = (tensor.repeat_interleave(repeats, dim=1) for tensor in (query, key))
        total, beta = g.cumsum(-1).unsqueeze(-1), beta.unsqueeze(-1)
        from_start, to_end = _decay(total), _decay(total[..., -1:, :] - total)
        between = _decay(total - total.mT).tril()

        # The decays only scale the rows and columns of the triangular system, so they are applied
        # to its inverse. The solver reads nothing on or above the diagonal.
        identity = torch.eye(self._size, device=key.device)
        inverse = torch.linalg.solve_triangular(
            (key * beta) @ key.mT, identity, upper=False, unitriangular=True
        )
        inverse = inverse * beta.mT
        tensors = [
            (inverse * between) @ value,  # What each token writes if the chunk's state is empty.
            (inverse @ key) * from_start,  # What reads the correction to that from the state.
            (query @ key.mT) * between,
            query * from_start,
            key * to_end,
            from_start[..., -1:, :],
        ]
        chunks = [calls[0].rows for calls in schedule.levels]
        return list(zip(*(tensor.split(chunks) for tensor in tensors), strict=True))

    def kernel(
        self, call: Call, inputs: Sequence[Tensor], initial: Tensor | None, needs_final: bool
    ) -> tuple[Tensor, Tensor | None]:
        written, correction, attention, query, key, decay = inputs
        if initial is None:
            return (attention @ written).transpose(1, 2), key.mT @ written
        written = written - correction @ initial
        output = attention @ written + query @ initial
        final = torch.addcmul(key.mT @ written, decay, initial) if needs_final else None
        return output.transpose(1, 2), final


def _normalized(vectors: Tensor, length: float) -> Tensor:
    squares = vectors.square().sum(-1, keepdim=True)
    return vectors * (length * torch.rsqrt(squares + _NORM_EPSILON))


def _decay(logarithm: Tensor) -> Tensor:
    decay = logarithm.clamp(math.log(_LEAST_DECAY) - 1, 1).exp()
    return F.threshold(decay, _LEAST_DECAY, 0.0)

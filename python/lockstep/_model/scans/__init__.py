"""Makes the convolutions and scans of a recurrent layer follow the samples of a packed row.

A *scan* carries a *state* from each token to the next, as the gated delta rule and Mamba do. Inside
``following``, a layer runs once on the whole row. Each sample starts from an empty state, and each
segment starts from the state after the token that precedes the segment in its sample. A shared
prefix is therefore computed once, and a sample may continue on another rank.

Tokens of different samples or branches never meet in a matrix product, even with a weight of zero,
so a NaN stays where it arose.

- ``pieces`` cuts the row where it branches, and ``schedule`` groups the pieces into kernel calls.
- ``recurrence`` runs a scan over the pieces. ``handover`` finds the state before each piece without
  waiting for the outputs of earlier pieces, which serves deep trees and split samples.
- ``delta_rule``, ``mamba`` and ``convolution`` stand in for the model's functions.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from lockstep._model.attention.masks import PackedRow
from lockstep._model.call_state import CallState
from lockstep._model.compiling import not_compiled
from lockstep._model.scans.convolution import causal_conv, conv_module
from lockstep._model.scans.delta_rule import delta_rule_scan
from lockstep._model.scans.mamba import mamba2_scan, mamba_scan
from lockstep._upstream.recurrent import Function, Operation, Site, diverted

# The arguments by which a model tells its kernels of the packing. They know nothing of segments.
_PACKING_ARGUMENTS = frozenset(
    ["seq_idx", "cu_seqlens", "cu_seqlens_cpu", "cu_seq_lens_q", "cu_seq_lens_k"]
)

_row: CallState[PackedRow | None] = CallState()


@contextlib.contextmanager
def following(module: nn.Module, row: PackedRow) -> Iterator[None]:
    """Make a layer's convolutions and scans follow a row's samples, in this block and thread.

    The layer must be called on the whole row, without a cache. A way of mixing tokens that is not
    recognized stays as it is, so the caller must check the layer's outputs.

    Raises:
        NotImplementedError: In the layer's call, if a recognized function cannot follow the row.
    """
    with diverted(module, _StandIn), _row.holding(row):
        yield


@dataclass(frozen=True)
class _StandIn:
    """Takes the place of a model's function, and passes on the calls of other threads."""

    site: Site
    function: Function

    @not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (row := _row.get()) is None:
            return self.function(*args, **kwargs)
        names = self.site.parameters
        given = dict(zip(names, args, strict=False)) | kwargs
        options = {name: value for name, value in given.items() if name not in _PACKING_ARGUMENTS}
        # The libraries differ in the names of the leading arguments, but not in their order.
        run, leading = _OPERATIONS[self.site.operation]
        tensors = [options.pop(name, None) for name in names[:leading]]
        if self.site.operation is Operation.CONV_MODULE:
            tensors.insert(0, self.site.owner)
        with _row.holding(None):  # The model's function may call another one that was replaced.
            return run(self.function, row, *tensors, **options)


def _skip_fused_layer(*_: Any, **__: Any) -> None:
    """Return None, after which the layer calls its convolution and its scan one by one."""


def _refuse_fused_layer(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("the layer runs as one fused kernel, which cannot follow segments")


# For each operation, the function that runs it and how many arguments that takes by position.
_OPERATIONS: dict[Operation, tuple[Function, int]] = {
    Operation.CONV_MODULE: (conv_module, 3),
    Operation.CAUSAL_CONV: (causal_conv, 3),
    Operation.DELTA_RULE: (delta_rule_scan, 5),
    Operation.MAMBA2_SCAN: (mamba2_scan, 5),
    Operation.MAMBA_SCAN: (mamba_scan, 5),
    Operation.OPTIONAL_FUSED_LAYER: (_skip_fused_layer, 0),
    Operation.FUSED_LAYER: (_refuse_fused_layer, 0),
}

"""Offloads layers that bitsandbytes has quantized to four bits.

The kernels of bitsandbytes are registered operators, so they work on offloaded tensors unchanged.
Each kernel reads two of them: the packed weight, and its ``absmax``, which holds the scales.

On a CPU with AVX-512 BF16, bitsandbytes repacks a weight in place for inference, which takes dozens
of times as long as a product with it. Lockstep repacks each weight once into a scratch file, and
then offloads the repacked weight like any other. Training still reads the checkpoint's weight.
"""

import copy
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from lockstep._offload.checkpoint.file import PAGE
from lockstep._offload.checkpoint.scratch import ScratchFile
from lockstep._offload.checkpoint.stored import Extent, StoredTensor
from lockstep._offload.tensor.offloaded import OffloadedTensor
from lockstep._offload.weight import Weight
from lockstep._upstream import bitsandbytes
from lockstep._upstream.bitsandbytes import ABSMAX

StateFields = dict[str, StoredTensor]
"""The tensors of one weight's quantization state, by their names after ``.weight.``."""


@dataclass
class FourBitState:
    """What a 4-bit layer needs beside its packed weight.

    Attributes:
        quantization: The ``QuantState`` of bitsandbytes.
        absmax: The scales, which are offloaded as a weight.
        repacked: The repacked weight with its scales, if a scratch file has room for that.
        is_written: Whether the repacked weight is in the scratch file yet.
    """

    quantization: Any
    absmax: Weight
    repacked: Weight | None = None
    is_written: bool = False


class Params4bit(OffloadedTensor):
    """An offloaded 4-bit weight. The class has this name because PEFT recognizes one by it."""

    quant_state: Any
    _state: FourBitState

    def _ordinary_copy(self) -> torch.Tensor:
        state = copy.copy(self.quant_state)
        state.absmax = state.absmax.clone()
        return bitsandbytes.make_weight(self.detach().clone(), state)

    def _infer(self, layer: Any, x: torch.Tensor) -> Any:
        """Call this weight's layer with the repacked weight."""
        state = self._state
        if not state.is_written:
            packed, absmax = map(self._streamer.read_copy, (self._weight, state.absmax))
            repacked = bitsandbytes.repack(packed, absmax, state.quantization)
            state.is_written = _write(state.repacked, repacked)
            if not state.is_written:
                return bitsandbytes.forward_repacked(layer, x, repacked)
        assert state.repacked
        return self._streamer.run(
            (state.repacked,), lambda loaded: bitsandbytes.forward_repacked(layer, x, *loaded)
        )


def pop_states(checkpoint: dict[str, StoredTensor]) -> dict[StoredTensor, StateFields]:
    """Remove the quantization states from a checkpoint, and return each under its packed weight."""
    states: dict[StoredTensor, StateFields] = {}
    taken = []
    for name, stored in checkpoint.items():
        module, is_field, field = name.partition(".weight.")
        weight = f"{module}.weight"
        if is_field and weight in checkpoint and f"{weight}.{ABSMAX}" in checkpoint:
            states.setdefault(checkpoint[weight], {})[field] = stored
            taken.append(name)
    for name in taken:
        del checkpoint[name]
    return states


def read_state(fields: Mapping[str, StoredTensor], device: torch.device) -> Any:
    """Read a weight's quantization state, except for the large ``absmax``, which is offloaded."""
    small = {name: field.read(field.dtype) for name, field in fields.items() if name != ABSMAX}
    return bitsandbytes.state_without_absmax(small, device)


def reserve_repacked(states: list[FourBitState]) -> list[StoredTensor]:
    """Return each repacked weight's place in a new scratch file, or [] if no disk has room."""
    sizes = [bitsandbytes.repacked_size(state.quantization) for state in states]
    *starts, total = accumulate((-(-size // PAGE) * PAGE for size in sizes), initial=0)
    checkpoint = states[0].absmax.stored.extents[0].file.path
    if (file := ScratchFile.beside(checkpoint, total)) is None:
        return []
    return [
        StoredTensor((size,), [Extent(file, start, size, torch.uint8)])
        for start, size in zip(starts, sizes, strict=True)
    ]


def finish_layer(layer: Any, state: FourBitState) -> None:
    """Give its quantization state to a layer whose weight is already an offloaded tensor."""
    layer.weight.__class__ = Params4bit
    layer.weight._state = state
    state.quantization.absmax = OffloadedTensor.for_weight(layer.weight._streamer, state.absmax)
    bitsandbytes.attach_state(layer, state.quantization)
    if layer.weight.is_cpu and bitsandbytes.may_repack(layer):
        layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, x: torch.Tensor) -> Any:
    """Keep bitsandbytes from repacking an offloaded weight in place."""
    if bitsandbytes.will_repack(layer, x) and isinstance(layer.weight, Params4bit):
        # An input that is an offloaded weight could not be loaded while the layer's weight is read.
        return layer.weight._infer(layer, x.clone() if isinstance(x, OffloadedTensor) else x)
    return type(layer).forward(layer, x)


def _write(weight: Weight | None, repacked: torch.Tensor) -> bool:
    """Write a repacked weight to its place in the scratch file, and return whether that worked."""
    cause = "no disk has twice their size free"
    if weight is not None:
        file, start, *_ = weight.stored.extents[0]
        assert isinstance(file, ScratchFile)
        try:
            file.write(start, repacked.numpy().data)
            return True
        except OSError as error:
            cause = f"writing to {file.path} failed: {error.strerror}"
    warnings.warn(
        f"4-bit weights are repacked at every read, which is slow, because {cause}\n"
        "hint: make room in the checkpoint's directory or in /var/tmp, and offload the model again",
        stacklevel=1,
    )
    return False

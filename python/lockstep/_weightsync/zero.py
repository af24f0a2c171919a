"""Works out which boxes of a DeepSpeed ZeRO-3 parameter this rank holds.

A rank's partition is a range of the flattened parameter. Such a range consists of a few boxes of
the parameter, so a rank can send its partition as it is, and nothing has to be gathered.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from lockstep._upstream.deepspeed import is_partitioned, partition, whole_shape
from lockstep._weightsync.layout import Box, Index
from lockstep._weightsync.slices import Slice


def with_parameters(state: Mapping[str, Any], model: Module) -> Mapping[str, Any]:
    """Replace the empty tensors in a ZeRO-3 model's state dict by the partitioned parameters."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {**state, **{name: p for name, p in parameters if is_partitioned(p) and name in state}}


def slices_of(parameter: Any) -> list[Slice]:
    """Return views of this rank's partition, without its padding."""
    shape, (first, values) = whole_shape(parameter), partition(parameter)
    boxes = list(_boxes(shape, first, first + len(values)))
    runs = values.split([math.prod(box.size) for box in boxes])
    return [Slice(run.view(b.size), shape, b.start) for b, run in zip(boxes, runs, strict=True)]


def _boxes(shape: Index, low: int, high: int) -> Iterator[Box]:
    """Yield, in order, the boxes that make up a range of a flattened tensor."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while low < high:
        start = [low // stride % n for n, stride in zip(shape, strides, strict=True)]
        size = [1] * len(shape)
        for dim, stride in enumerate(strides):  # The outermost fit gives the largest box.
            if low % stride == 0 and low + stride <= high:
                size[dim:] = min((high - low) // stride, shape[dim] - start[dim]), *shape[dim + 1 :]
                break
        yield Box.of(start, size)
        low += math.prod(size)

"""Arranges the samples of a packed row in *rectangles*, which are batches padded on the right.

A mixer is causal, so the padding after a sample does not change the sample's outputs.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lockstep._model.attention.masks import PackedRow
from lockstep._model.segments import Indices, Segments, join_ranges

# A rectangle's padding may be this fraction of its real tokens, or else this many tokens.
_MOST_PADDING, _FREE_PADDING = 0.25, 128
# About so many tokens take as long as another call of a mixer, on a CPU and on a GPU.
_CPU_CALL, _GPU_CALL = 32, 512
# A CPU is slower on a rectangle of more tokens, whose scores no longer fit its caches.
_MOST_ON_A_CPU = 512
# The number of rectangles if all ranks must call a mixer equally often.
_FIXED_COUNT = 4


@dataclass(frozen=True)
class Rectangles:
    """The rectangles of one packed row.

    Attributes:
        indices: For each rectangle, the index in the packed row of each of its tokens, with a row
            for each sample. A sample is padded by repeating its last token.
        order: For each token of the packed row, its index among the tokens of all rectangles.
        kept: How many of the rectangles keep their activations. The others are recomputed in the
            backward pass, so that memory does not grow with how much of the row is shared.
    """

    indices: list[Tensor]
    order: Tensor
    kept: int

    @classmethod
    def of(cls, row: PackedRow, device: torch.device, is_fixed: bool) -> "Rectangles":
        """Return a row's rectangles, which are planned once for all layers.

        Args:
            is_fixed: Whether the mixer must be called equally often whatever the row holds.
        """
        key = "mixers", row.padding, device, is_fixed
        return row.bounds.cached(key, partial(_plan, row, device, is_fixed))


def _plan(row: PackedRow, device: torch.device, is_fixed: bool) -> Rectangles:
    samples = sorted(_samples(row), key=len, reverse=True)
    tokens = max(int(sample.max()) for sample in samples) + 1
    groups = _by_halves(samples) if is_fixed else _by_length(samples, tokens, device)
    order, indices, ends = np.zeros(tokens + row.padding, np.int64), [], [0]
    for group in groups:
        columns = np.arange(len(group[0]))
        for number, sample in enumerate(group):
            order[sample] = ends[-1] + number * len(columns) + columns[: len(sample)]
        indices.append(np.stack([sample.take(columns, mode="clip") for sample in group]))
        ends.append(ends[-1] + indices[-1].size)
    room = max(tokens, row.samples.affordable_tokens if isinstance(row.samples, Segments) else 0)
    room += max(int(_MOST_PADDING * room), _FREE_PADDING)
    kept = len(groups) if is_fixed else sum(end <= room for end in ends[1:])
    on_device = [torch.from_numpy(each).to(device, non_blocking=True) for each in (order, *indices)]
    return Rectangles(on_device[1:], on_device[0], kept)


def _samples(row: PackedRow) -> list[Indices]:
    """Return the indices of each sample's tokens, but for a sample that another one continues."""
    if not isinstance(row.samples, Segments):
        lengths = row.samples.lengths
        return np.split(np.arange(sum(lengths)), np.cumsum(lengths[:-1], dtype=np.int64))
    if row.samples.exchanges:
        raise NotImplementedError("a layer that runs on each sample apart needs whole samples")
    segments = row.samples.keys(None, torch.device("cpu")).spans
    is_continued = np.zeros(sum(row.samples.bounds.lengths), bool)
    for start, size in {ancestor for spans in segments for ancestor in spans[:-1]}:
        is_continued[start : start + size] = True
    return [join_ranges(spans) for spans in segments if not is_continued[sum(spans[-1]) - 1]]


def _by_length(samples: list[Indices], tokens: int, device: torch.device) -> list[list[Indices]]:
    """Group samples, which are sorted from the longest, so that a rectangle has little padding."""
    on_cpu = device.type == "cpu"
    most, call = (min(tokens, _MOST_ON_A_CPU), _CPU_CALL) if on_cpu else (tokens, _GPU_CALL)
    groups, real = [[samples[0]]], len(samples[0])
    for sample in samples[1:]:
        real += len(sample)
        width = len(groups[-1][0])
        padded = (len(groups[-1]) + 1) * width
        fits = padded <= most and padded - real <= max(_MOST_PADDING * real, _FREE_PADDING)
        if fits and width - len(sample) <= call:
            groups[-1].append(sample)
        else:
            groups.append([sample])
            real = len(sample)
    return groups


def _by_halves(samples: list[Indices]) -> list[list[Indices]]:
    """Make a fixed number of groups, each for samples half as long as those of the one before."""
    groups: list[list[Indices]] = [[] for _ in range(_FIXED_COUNT)]
    for sample in samples:
        halvings = (len(samples[0]) // len(sample)).bit_length() - 1
        groups[min(halvings, _FIXED_COUNT - 1)].append(sample)
    # An empty group repeats the first two tokens. One token would take a mixer's path for decoding.
    return [group or [samples[0][:2]] for group in groups]

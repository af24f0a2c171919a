"""Keeps the memory of the kernels that rely on autograd linear in the row's length.

Autograd would hold two things that grow faster: the scores of a model's eager attention, and a copy
of a shared prefix's keys for each segment. The functions here compute those again in the backward
pass instead.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lockstep._model.attention.call import MOST_KEYS_PER_TOKEN, AttentionCall, Kernel
from lockstep._model.bounds import Ranges, SampleBounds
from lockstep._model.segments import SegmentKeys


def recomputed(kernel: Kernel, call: AttentionCall) -> Tensor:
    """Return a kernel's output, and keep only the call's states for the backward pass."""
    if not torch.is_grad_enabled():
        return kernel(call)
    attend = partial(_with_states, kernel, call.without_states())
    output: Tensor = checkpoint(attend, call.query, call.key, call.value, use_reentrant=False)
    return output


def _with_states(kernel: Kernel, call: AttentionCall, *states: Tensor) -> Tensor:
    return kernel(replace(call, query=states[0], key=states[1], value=states[2]))


class _Run(NamedTuple):
    """The layout of some consecutive segments, as if their queries were a row of their own."""

    query_bounds: SampleBounds
    segment_keys: SegmentKeys
    bidirectional: Ranges


def in_runs_of_segments(kernel: Kernel, call: AttentionCall) -> Tensor:
    """Compute a call that copies many keys, with few enough segments at a time."""
    runs = call.key_bounds.cached(("runs", call.bidirectional), partial(_plan_runs, call))
    queries = call.query.split([sum(run.query_bounds.lengths) for run in runs], dim=2)
    calls = (
        replace(call, query=query, wanted_queries=None, whole_row=call.key_bounds, **run._asdict())
        for query, run in zip(queries, runs, strict=True)
    )
    return torch.cat([recomputed(kernel, each) for each in calls], dim=1)


def _plan_runs(call: AttentionCall) -> list[_Run]:
    assert call.segment_keys
    firsts, keys = [0], 0
    for number, more in enumerate(call.key_bounds.lengths):
        if keys + more > MOST_KEYS_PER_TOKEN * call.key.shape[2]:
            firsts, keys = [*firsts, number], 0
        keys += more
    lengths, runs, start = call.query_bounds.lengths, [], 0
    for first, end in zip(firsts, [*firsts[1:], len(lengths)], strict=True):
        stop = start + sum(lengths[first:end])
        ranges = tuple((a - start, b - start) for a, b in call.bidirectional if start <= a < stop)
        segment_keys = SegmentKeys(call.segment_keys.spans[first:end], call.key.device)
        runs.append(_Run(SampleBounds.from_lengths(lengths[first:end]), segment_keys, ranges))
        start = stop
    return runs

"""The arguments of one layer's attention, as every kernel receives them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._model.bounds import AttentionWindow, Ranges, SampleBounds
from lockstep._model.compiling.opaque import autocast_dtype
from lockstep._model.segments import Indices, SegmentKeys

# No kernel holds more copies of keys at one time than this many for each key of the row.
MOST_KEYS_PER_TOKEN = 2


@dataclass(frozen=True)
class AttentionCall:
    """One layer's attention on a packed row.

    The queries, keys and values have the shape [1, heads, tokens, size]. A kernel returns a tensor
    of the shape [1, tokens, heads, size], as transformers' attention functions do.

    Attributes:
        implementation: The name of the attention that the model was loaded with.
        query_bounds: Where the queries of each sample or segment begin and end.
        segment_keys: The keys that each segment attends to, or None if all samples are whole.
        window: The layer's window, or None if each query sees all earlier tokens of its sample.
        options: The other keyword arguments that the layer passed to its attention function.
        wanted_queries: The ascending indices of the only queries whose outputs are read, or None.
            A kernel may give the other queries any finite output.
        bidirectional: The ranges of the row in which a query also sees the range's later keys. A
            sliding window still hides the range's earlier keys, and no query sees beyond its chunk.
        whole_row: If the call has only some of a row's segments, the bounds of all segments' keys.
        is_test: Whether this call tests a kernel, which must then work as it does on a large call.
    """

    layer: nn.Module
    implementation: str
    query: Tensor
    key: Tensor
    value: Tensor
    query_bounds: SampleBounds
    segment_keys: SegmentKeys | None
    window: AttentionWindow | None
    options: dict[str, Any]
    wanted_queries: Indices | None = None
    bidirectional: Ranges = ()
    whole_row: SampleBounds | None = None
    is_test: bool = False

    @property
    def key_bounds(self) -> SampleBounds:
        """Where the keys of each sample or segment begin and end in ``keys_and_values``."""
        return self.segment_keys.bounds if self.segment_keys else self.query_bounds

    @property
    def masks(self) -> SampleBounds:
        """The bounds that make and hold the masks, which all calls on one row share."""
        return self.whole_row or self.key_bounds

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.query)

    @property
    def dropout(self) -> float:
        return self.options.get("dropout") or 0.0

    @property
    def scale(self) -> float | None:
        return self.options.get("scaling")

    @property
    def is_causal(self) -> bool:
        """Whether the layer is causal, by the same rule that transformers' ``sdpa`` uses."""
        passed = self.options.get("is_causal")
        return bool(getattr(self.layer, "is_causal", True) if passed is None else passed)

    @property
    def needs_eager(self) -> bool:
        """Whether ``sdpa`` might give another result, since it has neither soft caps nor sinks."""
        if self.implementation in ("sdpa", "eager"):
            return self.implementation == "eager"
        return any(self.options.get(name) is not None for name in ("softcap", "s_aux"))

    @property
    def has_caps_or_sinks(self) -> bool:
        """Whether the layer has a soft cap, or belongs to a model that has sinks in any layer."""
        return self.needs_eager and (self.is_capped or "s_aux" in self.options)

    @property
    def is_capped(self) -> bool:
        return self.needs_eager and self.options.get("softcap") is not None

    @property
    def sinks(self) -> Tensor | None:
        """The logit of each head's attention sink, or None if the layer has no sinks."""
        return self.options.get("s_aux") if self.needs_eager else None

    @property
    def copies_many_keys(self) -> bool:
        """Whether ``keys_and_values`` would return too many copies to hold at one time."""
        if self.segment_keys is None:
            return False
        return int(self.key_bounds.offsets[-1]) > MOST_KEYS_PER_TOKEN * self.key.shape[2]

    def without_states(self) -> "AttentionCall":
        """Return a copy that a backward pass can hold, while a checkpoint frees the states."""
        nothing = self.query.new_empty(0)
        return replace(self, query=nothing, key=nothing, value=nothing)

    def visible_keys(self) -> tuple[Indices, Indices]:
        """Return the first key that each query sees, and the key after the last that it sees.

        Both are counted among the keys of the query's own sample or segment.
        """
        queries, keys = np.array(self.query_bounds.lengths), np.array(self.key_bounds.lengths)
        own = np.arange(queries.sum()) + np.repeat(keys - queries.cumsum(), queries)
        stop = own + 1
        for start, end in self.bidirectional:
            stop[start:end] = stop[end - 1]
        if self.window is None:
            return np.zeros_like(own), stop
        if not self.window.chunked:
            return np.maximum(own + 1 - self.window.size, 0), stop
        first = own - own % self.window.size  # A segment's visible keys begin with a chunk.
        return first, np.minimum(stop, first + self.window.size)

    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        """Return the keys and values of each sample or segment, one after the other.

        A segment's keys begin with a copy of its ancestors' keys.
        """
        if self.segment_keys is None:
            return self.key, self.value
        indices = self.segment_keys.indices
        key, value = (
            states.to(self.dtype).transpose(1, 2).index_select(1, indices).transpose(1, 2)
            for states in (self.key, self.value)
        )
        return key, value


Kernel = Callable[[AttentionCall], Tensor]


def compute_dtype(states: Tensor) -> torch.dtype:
    """Return the dtype in which attention on a tensor is computed, under any autocast."""
    return autocast_dtype(states) or states.dtype


def group_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give the states the shape [key heads, queries for each key head, tokens, size].

    A kernel then needs no support for grouped-query attention, and no key is copied.
    """
    query = query[0].unflatten(0, (key.shape[1], -1))
    key, value = (s.transpose(0, 1).expand(-1, query.shape[1], -1, -1) for s in (key, value))
    return query, key, value


def ungroup_heads(output: Tensor) -> Tensor:
    """Give the output for the states of ``group_heads`` the shape [1, tokens, heads, size]."""
    return output.flatten(0, 1).transpose(0, 1)[None]

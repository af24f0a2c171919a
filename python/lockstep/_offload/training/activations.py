"""Keeps the activations that autograd saves in chunks of the training state.

The activations are appended to pages of a fixed size. The pages therefore have the same names and
sizes in every optimizer step, whatever the shapes of the batches are, and one plan serves them all.
"""

import heapq
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep._offload.placement.plan import Access
from lockstep._offload.training.arena import StateChunk
from lockstep._offload.training.layout import Layer
from lockstep._offload.training.state import ShardedState
from lockstep._upstream.torch.tensors import write_count


@dataclass(eq=False)
class _Page:
    """A chunk that holds activations. The chunk is free again when this object is collected."""

    chunk: StateChunk
    used: int = 0


@dataclass(eq=False)
class _Copy:
    """The bytes of a storage, as spans of pages. Views of one storage share this object."""

    spans: list[tuple[_Page, slice]]
    writes: int


class _Saved(NamedTuple):
    """What autograd keeps in place of a tensor."""

    copy: _Copy
    dtype: torch.dtype
    layout: tuple[Any, ...]


class Activations:
    """Offloads the tensors that the repeated layers of a model save for the backward pass.

    Args:
        changing: Returns the context for a change to the state.
        open_layers: Returns the layers that must stay in the arena beside a page.
    """

    def __init__(
        self,
        state: ShardedState,
        device: torch.device,
        changing: Callable[[], AbstractContextManager[None]],
        open_layers: Callable[[], Sequence[Layer]],
    ) -> None:
        self._state, self._device = state, device
        self._changing, self._open_layers = changing, open_layers
        self._chunks: list[StateChunk] = []
        self._free: list[int] = []  # A heap of the numbers of the chunks that no page uses.
        self._last_page: Callable[[], _Page | None] = lambda: None
        self._copies = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_Copy]]()

    def saving(self) -> AbstractContextManager[Any]:
        """Return a context in which the tensors that autograd saves are offloaded."""
        return torch.autograd.graph.saved_tensors_hooks(self._save, self._restore)

    def _save(self, tensor: Tensor) -> Any:
        # What the head and the loss save is needed again at once, so only the layers count.
        is_in_layer = any(layer.is_repeated for layer in self._open_layers())
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel() > 0
        if not (is_in_layer and is_plain and tensor.grad_fn and tensor.device == self._device):
            return tensor.detach()
        storage = tensor.untyped_storage()
        copy = self._copies[storage]() if storage in self._copies else None
        if copy is None or copy.writes != write_count(tensor):
            with self._changing():
                values = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
                copy = _Copy(self._append(values), write_count(tensor))
            self._copies[storage] = weakref.ref(copy)
        return _Saved(copy, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def _restore(self, saved: Any) -> Tensor:
        if not isinstance(saved, _Saved):
            return saved  # type: ignore[no-any-return]
        sizes = [span.stop - span.start for _, span in saved.copy.spans]
        values = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        with self._changing():
            for part, (page, span) in zip(values.split(sizes), saved.copy.spans, strict=True):
                part.copy_(self._use(page.chunk)[span])
        return values.new_empty(0, dtype=saved.dtype).set_(values.untyped_storage(), *saved.layout)

    def _append(self, values: Tensor) -> list[tuple[_Page, slice]]:
        spans = []
        while len(values):
            page = self._last_page()
            if page is None or page.used == page.chunk.slot_size:
                page = self._new_page()
            count, written = min(len(values), page.chunk.slot_size - page.used), (page.chunk,)
            span = slice(page.used, page.used + count)
            memory = self._use(page.chunk, writes=written, overwrites=written * (not page.used))
            memory[span], values = values[:count], values[count:]
            page.used, page.chunk.is_changed = span.stop, True
            spans.append((page, span))
        return spans

    def _new_page(self) -> _Page:
        if not self._free:
            self._free.append(len(self._chunks))
            sizes = {f"activations[{len(self._chunks)}]": self._state.piece_bytes}
            self._chunks += self._state.cache.new_chunks(sizes, "activations")
        number = heapq.heappop(self._free)
        page = _Page(self._chunks[number])
        weakref.finalize(page, self._release, number).atexit = False
        self._last_page = weakref.ref(page)
        return page

    def _release(self, number: int) -> None:
        self._chunks[number].discard()
        heapq.heappush(self._free, number)

    def _use(self, chunk: StateChunk, **changes: Any) -> Tensor:
        chunks = (*(layer.weights for layer in self._open_layers()), chunk)
        return self._state.cache.use(Access(chunks, **changes))[-1]

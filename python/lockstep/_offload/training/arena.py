"""An arena whose chunks can change, and are then written back before their slots are reused."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from lockstep._offload.memory.arena import Arena
from lockstep._offload.memory.devices import Fetch, Loaded
from lockstep._offload.training.stores import Store, host_bytes
from lockstep._offload.weight import OffloadStats, SlotRequest


@dataclass(eq=False)
class StateChunk:
    """A part of the training state that moves as one.

    Attributes:
        address: Where the chunk lies in the store.
        is_stored: Whether the store has contents for the chunk, or will have once the queued
            transfers have run. If not, placing the chunk loads nothing.
        is_changed: Whether the arena has newer contents than the store.
    """

    name: str
    slot_size: int
    address: int
    is_stored: bool = False
    is_changed: bool = False

    @property
    def bytes_to_load(self) -> int:
        """How many bytes a load of the chunk would fetch now."""
        return self.slot_size if self.is_stored else 0

    def discard(self) -> None:
        """Declare the contents unneeded, so that they are neither written back nor loaded."""
        self.is_stored = self.is_changed = False


def tensor_at(memory: torch.Tensor, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Return elements from the byte ``start`` on, as a tensor at offset 0 of a storage of its own.

    A plain view would not do, because ``as_strided`` counts from the start of the storage.
    """
    storage = memory.untyped_storage()[start : start + count * dtype.itemsize]
    return torch.empty(0, dtype=dtype, device=memory.device).set_(storage, 0, (count,), (1,))


class StateMemory:
    """The bytes of the arena, and the transfers between them and the store."""

    def __init__(self, size: int, device: torch.device, store: Store) -> None:
        self._store = store
        self._failure: Exception | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
            self._bytes.record_stream(self._stream)
        else:
            self._bytes = host_bytes(size, device)

    def prepare(self, placement: SlotRequest[StateChunk]) -> Fetch:
        """Return the function that loads a chunk into its slot."""
        chunk = placement.chunk
        return self._prepare(self._store.read if chunk.is_stored else None, chunk, placement.offset)

    def prepare_store(self, chunk: StateChunk, offset: int) -> Fetch:
        """Return the function that writes a chunk back from its slot."""
        return self._prepare(self._store.write, chunk, offset)

    def _prepare(
        self, move: Callable[[int, torch.Tensor], None] | None, chunk: StateChunk, offset: int
    ) -> Fetch:
        # The kernels that use the slot are queued by now, but may not have run.
        queued = None
        if self._stream and move:
            queued = torch.cuda.current_stream(self._bytes.device).record_event()
        return partial(self._transfer, move, chunk, offset, queued)

    def _transfer(
        self,
        move: Callable[[int, torch.Tensor], None] | None,
        chunk: StateChunk,
        offset: int,
        queued: torch.cuda.Event | None,
    ) -> Loaded:
        # Nobody waits for a write, so its error is raised by every transfer after it.
        if self._failure:
            raise self._failure
        slot = tensor_at(self._bytes, offset, chunk.slot_size, torch.uint8)
        try:
            if move and self._stream and queued:
                with torch.cuda.device(slot.device), torch.cuda.stream(self._stream):
                    self._stream.wait_event(queued)
                    move(chunk.address, slot)  # A blocking copy waits for this stream alone.
            elif move:
                move(chunk.address, slot)
        except Exception as error:
            self._failure = error
            raise
        return Loaded(slot)


class WriteBackArena(Arena[StateChunk]):
    """Writes a changed chunk back before the next chunk is loaded into the same slot.

    One thread runs all transfers in order, which is all the synchronization that this needs.
    """

    def __init__(self, memory: StateMemory, size: int, stats: OffloadStats) -> None:
        super().__init__(memory, size, stats)
        self._prepare_store = memory.prepare_store

    def write_back(self, chunk: StateChunk) -> None:
        """Start to store a chunk if it has changed. ``get`` waits until that is done."""
        if chunk.is_changed:
            held = self._held[chunk]
            store = self._reader.submit(self._prepare_store(chunk, held.start))
            self._held[chunk] = held._replace(load=store)
            chunk.is_stored, chunk.is_changed = True, False
            self._stats.bytes_written += chunk.slot_size

    def _drop(self, chunk: StateChunk) -> None:
        self.write_back(chunk)
        super()._drop(chunk)

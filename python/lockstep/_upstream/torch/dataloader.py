"""Finds out how many of a sampler's batches a DataLoader with workers has passed on.

Such a DataLoader takes batches from its sampler long before it yields them, and tells the sampler
nothing. Only its iterator has the count, so a patch shows the sampler which iterator is calling.
"""

import functools
from contextvars import ContextVar
from typing import Any

from torch.utils.data import dataloader

from lockstep._upstream import require

_starting: ContextVar[Any] = ContextVar("the iterator that is starting a pass", default=None)


class WorkerIterator:
    """The iterator of a DataLoader with workers."""

    def __init__(self, iterator: Any) -> None:
        require(iterator, "_num_yielded", "_in_order")
        self._fields = vars(iterator)  # Holding the iterator itself would keep its workers alive.

    @property
    def batches_yielded(self) -> int:
        if not self._fields["_in_order"]:
            raise RuntimeError(
                "this DataLoader does not tell which batches it yielded\n"
                "hint: use lockstep.PackedLoader, or torchdata's StatefulDataLoader"
            )
        return int(self._fields["_num_yielded"])


def calling_prefetcher() -> WorkerIterator | None:
    """Return the DataLoader with workers that is asking for a pass's first batch, if any."""
    iterator = _starting.get()
    return None if iterator is None else WorkerIterator(iterator)


@functools.cache
def watch_prefetchers() -> None:
    """Patch the method in which an iterator takes a pass's first batches. Its work is unchanged."""
    require(dataloader, "_MultiProcessingDataLoaderIter")
    kind: Any = dataloader._MultiProcessingDataLoaderIter
    require(kind, "_reset")
    reset = kind._reset

    @functools.wraps(reset)
    def watched_reset(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        token = _starting.set(iterator)
        try:
            return reset(iterator, *args, **kwargs)
        finally:
            _starting.reset(token)

    kind._reset = watched_reset

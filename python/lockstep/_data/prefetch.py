"""Finds out how many of a sampler's batches a plain DataLoader with workers has passed on.

Such a loader takes batches from its sampler long before it yields them, and tells the sampler
nothing. The count is in its iterator, which is the sampler's caller.
"""

import inspect
from typing import Any

from torch.utils.data import dataloader

_HINT = "hint: use lockstep.PackedLoader, or torchdata's StatefulDataLoader"


class Prefetcher:
    def __init__(self, iterator: Any) -> None:
        self._fields = vars(iterator)  # the iterator itself would keep its workers alive

    @classmethod
    def calling(cls) -> "Prefetcher | None":
        """Return the prefetching loader that is asking for a batch, if it is one."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_globals is vars(dataloader):
                caller = frame.f_locals.get("self")
                if isinstance(caller, dataloader._MultiProcessingDataLoaderIter):
                    return cls(caller)
        return None

    @property
    def yielded(self) -> int:
        count: int | None = self._fields.get("_num_yielded")
        if count is None or not self._fields.get("_in_order", True):
            raise RuntimeError(f"this DataLoader does not tell which batches it yielded\n{_HINT}")
        return count

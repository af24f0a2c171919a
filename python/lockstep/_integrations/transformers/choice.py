"""The record of which batches a trainer trains on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any


@dataclass
class BatchChoice:
    """Whether a trainer trains on the loader's batches or on Trainer's own micro-batches.

    Attributes:
        own_batches: None if the loader's batches were chosen. Otherwise it takes one of
            Trainer's micro-batches, and returns the context in which its passes must run.
        loss_is_checked: Whether a custom loss was shown to mean the same on both kinds of batches.
        loader: The loader that was made to check that loss, until it is taken.
        model: The model that this loader was made for.
    """

    own_batches: Callable[[Any], AbstractContextManager[Any]] | None = None
    loss_is_checked: bool = False
    loader: Any = None
    model: Any = None

    def take_loader(self, model: Any) -> Any:
        """Return the loader that was already made, or None if it is taken or for another model."""
        loader, self.loader = self.loader, None
        return loader if model is self.model else None

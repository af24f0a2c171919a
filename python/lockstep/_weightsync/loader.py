"""The interface of a receiver that decides for itself where a checkpoint's weights go."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch

from lockstep._weightsync.layout import Entry
from lockstep._weightsync.slices import Slice


class WeightUse(NamedTuple):
    """How a loader uses one weight.

    Attributes:
        dtype: The dtype in which the model keeps the weight.
        elements: How many of the weight's elements this rank loads.
    """

    dtype: torch.dtype
    elements: int


class Loader(ABC):
    """A session calls ``dry_run`` once. Each run then calls ``begin``, ``load`` and ``finish``."""

    @abstractmethod
    def dry_run(self, offered: Mapping[str, Entry]) -> dict[str, WeightUse]:
        """Return which of the senders' weights this rank would load, without changing the model.

        Raises:
            ValueError: If the weights cannot be loaded, or the model needs others too.
        """

    @abstractmethod
    def begin(self) -> Mapping[str, list[Slice]]:
        """Return views of the weights that can be written in place. The others go to ``load``."""

    @abstractmethod
    def load(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Copy one wave of whole weights into the model."""

    @abstractmethod
    def finish(self) -> None:
        """Make the model ready to compute again."""

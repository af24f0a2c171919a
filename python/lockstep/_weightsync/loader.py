"""A receiver that knows where a checkpoint's weights go, once it is told what they are."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch

from lockstep._weightsync.layout import Entry
from lockstep.layouts import Slice


class Use(NamedTuple):
    """What a loader makes of a weight."""

    dtype: torch.dtype  # that it ends up in
    elements: int  # that this rank takes


class Loader(ABC):
    @abstractmethod
    def rehearse(self, offered: Mapping[str, Entry]) -> dict[str, Use]:
        """Return the weights that this rank takes.

        It changes nothing, and raises a ValueError if the offer cannot be loaded or is incomplete.
        """

    @abstractmethod
    def begin(self) -> Mapping[str, list[Slice]]:
        """Return views to write in place. Any other weight that it takes goes to ``load``."""

    @abstractmethod
    def load(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Take a wave of whole weights."""

    @abstractmethod
    def finish(self) -> None:
        """Make the model ready to compute again."""

"""The sources, each of which turns one kind of input into windows.

``whole`` has the sources whose rows are all known in advance, and so make one window an epoch:
bare lengths, and the rows of one step. ``indexed`` adds a map-style dataset. The source of a stream
has a package of its own, ``streams``.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from lockstep._data.position import Position
from lockstep._data.rows.dataset import PackedDataset
from lockstep._data.rows.row import Row
from lockstep._data.settings import Settings
from lockstep._data.window import Window


class Source(ABC):
    """Yields windows, and saves and loads positions among them. A source holds no position.

    Attributes:
        has_length: Whether the rows of ``preview`` are all that there will ever be. The number of
            steps in an epoch is then known in advance, and must never change.
        dataset: What a loader shows as its ``dataset``.
        rows: The rows of ``preview``. Every window reads its rows in the format of these.
        some_rows: A few rows from all over ``rows``, among which every column occurs.
    """

    has_length: bool
    dataset: Any
    rows: PackedDataset
    some_rows: list[Row]

    @abstractmethod
    def preview(self, settings: Settings) -> Window:
        """Return the rows that are known before the first pass, to choose the layout by."""

    @abstractmethod
    def start_of(self, epoch: int, settings: Settings) -> Position:
        """Return the position before an epoch's first step."""

    @abstractmethod
    def windows(self, start: Position, settings: Settings) -> Iterator[Position]:
        """Yield the position at which to enter each window, from ``start`` to the epoch's end."""

    @abstractmethod
    def save(self, position: Position) -> dict[str, Any]:
        """Return a position in a stored format that docs/formats.md describes."""

    @abstractmethod
    def load(self, saved: Mapping[str, Any], settings: Settings) -> Position:
        """Return the position that ``save`` stored, or raise if it is that of other data."""

    @abstractmethod
    def facts(self, start: Position) -> dict[str, Any]:
        """Return what ranks must agree on before a pass, apart from the settings."""

    @abstractmethod
    def estimate_steps(self, reached: Position, settings: Settings) -> tuple[int, int | None]:
        """Return the steps of the epoch before a position, and about how many it has in all."""

"""A point in an epoch."""

from dataclasses import dataclass
from typing import Any

from lockstep._data.window import Window


@dataclass(frozen=True)
class Position:
    """The point after some steps of a window.

    Attributes:
        window: The window that the point is in. It is None if the source has yet to read it.
        step: How many steps of the window's plan come before the point.
        bookmark: Whatever the source needs to find the window again. Only the source reads it.
        has_ended: Whether the source has found that the epoch has no further window.
    """

    epoch: int
    window: Window | None = None
    step: int = 0
    bookmark: Any = None
    has_ended: bool = False

    @property
    def is_finished(self) -> bool:
        """Whether the epoch is known to have no step after this point."""
        window = self.window
        return self.has_ended or bool(window and window.is_last and self.step == window.steps)

    def at(self, step: int) -> "Position":
        """Return the point before a step of the same window."""
        return Position(self.epoch, self.window, step, self.bookmark)

"""Errors that keep their rows and options as data, so that no caller has to parse a message.

The text of an error is its problem, followed by a line that starts with ``hint:`` and gives a fix.
A caller that knows the rows or the options by other names makes a new error from the data.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Error = TypeVar("Error", bound="HintedError")


@dataclass(frozen=True)
class RowNumber:
    """A place in a message where a row is named."""

    number: int

    def __str__(self) -> str:
        return f"row {self.number}"


Message = Sequence[str | RowNumber]


def text_of(message: Message) -> str:
    return "".join(map(str, message))


def with_row_names(message: Message, name: Callable[[int], str | RowNumber]) -> Message:
    """Return a message in which each row has the name, or the number, that the caller gives it."""
    return [name(part.number) if isinstance(part, RowNumber) else part for part in message]


class HintedError(Exception):
    """An error that says what is wrong and how to fix it.

    Attributes:
        hint: The fix, or an empty string.
        options: The keyword arguments that the fix asks the user to change.
    """

    def __init__(self, problem: str | Message, hint: str = "", options: Iterable[str] = ()) -> None:
        self._message = [problem] if isinstance(problem, str) else list(problem)
        self.hint, self.options = hint, frozenset(options)
        super().__init__(self.problem + (f"\nhint: {hint}" if hint else ""))

    @property
    def problem(self) -> str:
        """What is wrong, without the hint."""
        return text_of(self._message)

    @property
    def rows(self) -> list[int]:
        """The numbers of the rows that the problem names."""
        return [part.number for part in self._message if isinstance(part, RowNumber)]

    def with_row_names(self: Error, name: Callable[[int], str | RowNumber]) -> Error:
        """Return the same error, with other names or numbers for its rows."""
        return self._reworded(with_row_names(self._message, name), self.hint)

    def with_context(self: Error, context: str) -> Error:
        """Return the same error, with some words before its problem."""
        return self._reworded([context, *self._message], self.hint)

    def with_hint(self: Error, hint: str) -> Error:
        """Return the same error, with another fix."""
        return self._reworded(self._message, hint)

    def _reworded(self: Error, message: Message, hint: str) -> Error:
        error = copy.copy(self)
        HintedError.__init__(error, message, hint, self.options)
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep the data when the error is copied, or sent to another process."""
        return type(self), (self._message, self.hint, self.options), vars(self)


class InputError(HintedError, ValueError):
    """The data or an argument cannot be used."""


class TooLongError(InputError):
    """A sample, or a group of samples that must share a batch, exceeds a limit.

    Attributes:
        tokens: The size of the first such sample or group.
        limit: The most tokens that it may have.
        option: The argument that sets the limit: "max_tokens" or "max_length".
        is_group: Whether a group as a whole is too long.
    """

    tokens: int
    limit: int
    option: str
    is_group: bool


class InexactError(HintedError, RuntimeError):
    """No layout of batches that is allowed would train the model exactly."""


def in_one_line(error: BaseException) -> str:
    """Describe any exception in a line that can be part of another message."""
    if isinstance(error, HintedError):
        return error.problem
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"

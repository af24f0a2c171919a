"""Runs a function on every rank so that, if it raises on any rank, all ranks raise.

A rank that raised on its own would leave the other ranks waiting in their next collective until a
timeout. So after the function every rank reports a result or an error, and gets an answer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, TypeVar

T = TypeVar("T")

_ERROR_TYPES = {
    kind.__name__: kind for kind in (ValueError, TypeError, ConnectionError, RuntimeError)
}
"""The types that an error keeps on other ranks. A subclass arrives as its base in this table, and
any other error arrives as a RuntimeError whose text names the original type."""


class Outcome(TypedDict, total=False):
    """A value, or the type and text of an error. An empty message stands for the value None."""

    value: Any
    error: str
    text: str


class Communicator(ABC):
    """Numbered ranks that succeed or fail together. All ranks must make the same calls.

    The rank on which an error was raised raises that very error. The other ranks raise an error of
    the same kind and text that names the rank. The communicator stays usable afterwards.

    A subclass only says how messages travel. Either every rank collects the reports and works out
    its own answer, or only the first rank does and sends the other ranks their answers.
    """

    rank: int
    size: int

    shared_errors: type[BaseException] = Exception
    """The errors that other ranks are told of. By default Ctrl-C ends a rank without waiting."""

    @property
    def name(self) -> str:
        """What the errors of other ranks call this rank."""
        return f"rank {self.rank}"

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run a function on every rank, and return the results of all ranks in rank order."""
        results: list[T] = self.coordinate(work, lambda values: [values] * self.size)
        return results

    def together(self, work: Callable[[], T]) -> T:
        """Run a function on every rank, and return this rank's result, which does not travel."""
        results: list[T] = []
        self.coordinate(lambda: results.append(work()), lambda values: values)
        return results[0]

    def coordinate(
        self, work: Callable[[], Any], answer: Callable[[list[Any]], Sequence[Any]]
    ) -> Any:
        """Run a function on every rank, and turn the results into one answer for each rank.

        Args:
            work: Returns this rank's result.
            answer: Takes the results of all ranks, and returns the answers for all ranks. It runs
                on each rank that collects the reports, and only if ``work`` failed nowhere. If it
                raises, all ranks raise.

        Returns:
            The answer for this rank.
        """
        try:
            report = _success(work())
        except self.shared_errors as error:
            self.report_failure(error)
            raise
        reply = self._exchange(report, answer)
        if "error" in reply:
            raise _ERROR_TYPES[reply["error"]](reply["text"])
        return reply.get("value")

    def report_failure(self, error: BaseException) -> None:
        """Make the other ranks raise in their current call. The caller raises the error itself."""
        self._exchange(_failure(error, f"on {self.name}: "), lambda values: values)

    def _exchange(self, report: Outcome, answer: Callable[[list[Any]], Sequence[Any]]) -> Outcome:
        reports = self._collect(report)
        if reports is None:
            return self._distribute(None)
        if failures := [each for each in reports if "error" in each]:
            return self._distribute([failures[0]] * self.size)
        try:
            replies = [_success(value) for value in answer([each.get("value") for each in reports])]
        except self.shared_errors as error:
            # An error about the results concerns all ranks. An interrupt concerns only this rank.
            prefix = "" if isinstance(error, Exception) else f"on {self.name}: "
            self._distribute([_failure(error, prefix)] * self.size)
            raise
        return self._distribute(replies)

    @abstractmethod
    def _collect(self, report: Outcome) -> list[Outcome] | None:
        """Send this rank's report. Return the reports of all ranks, if this rank collects them."""

    def _distribute(self, replies: list[Outcome] | None) -> Outcome:
        """Return this rank's reply. Override this unless every rank collects the reports."""
        assert replies is not None
        return replies[self.rank]


def _success(value: Any) -> Outcome:
    return {} if value is None else {"value": value}


def _failure(error: BaseException, prefix: str) -> Outcome:
    if isinstance(error, KeyboardInterrupt):
        return {"error": "RuntimeError", "text": f"{prefix}Ctrl-C ended the call"}
    for name, kind in _ERROR_TYPES.items():
        if isinstance(error, kind):
            return {"error": name, "text": f"{prefix}{error}"}
    return {"error": "RuntimeError", "text": f"{prefix}{type(error).__name__}: {error}"}

"""Takes several calls through a model together, so that they share each step's load.

Each call has a thread, but only one runs at a time. It stops before every step. The call that is
furthest behind then goes on, and after it all that wait for the same step.
"""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, Protocol

from lockstep._offload.weight import Step


class Shared(Protocol):
    """What the calls have in common."""

    def is_settled(self) -> bool:
        """Report whether the running call has left no state that another call would read."""

    def settle(self) -> None:
        """Accept what a call has left behind at its end."""


_current = threading.local()


class _Abandoned(BaseException):
    """Unwinds a call when another has failed."""


class _Member:
    def __init__(self, call: Callable[[], Any], shared: Shared) -> None:
        self.step: Step | None = None  # that it waits for
        self.result: Any = None
        self.error: BaseException | None = None
        self.steps = 0
        self._shared = shared
        self._orders: SimpleQueue[bool | None] = SimpleQueue()
        self._stops: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(call,), name="lockstep-score")

    def start(self) -> None:
        self._thread.start()
        self._wait()

    def advance(self, again: bool) -> None:
        self._orders.put(again)
        self._wait()

    def end(self) -> None:
        self._orders.put(None)
        if self._thread.ident is not None:
            self._thread.join()

    def stop_before(self, step: Step) -> bool:
        self.steps += 1
        again: bool | None = False
        if self._shared.is_settled():
            self.step = step
            self._stops.put(None)
            again = self._orders.get()
        if again is None:
            self._orders.put(None)  # for any step on its way out
            raise _Abandoned
        return again

    def _wait(self) -> None:
        self._stops.get()
        if self.error:
            raise self.error

    def _run(self, call: Callable[[], Any]) -> None:
        _current.member = self
        try:
            self.result = call()
            self._shared.settle()
        except BaseException as error:
            self.error = error
        self.step = None
        self._stops.put(None)


def wait_for_turn(step: Step) -> bool:
    """Let a convoy's other calls catch up. Return whether one of them has just run this step."""
    member: _Member | None = getattr(_current, "member", None)
    return member is not None and member.stop_before(step)


def run(calls: Sequence[Callable[[], Any]], shared: Shared) -> list[Any]:
    """Return each call's result, or raise the first error."""
    members = [_Member(call, shared) for call in calls]
    try:
        for member in members:
            member.start()
        while waiting := [member for member in members if member.step is not None]:
            waiting.sort(key=lambda member: member.steps)
            step = waiting[0].step
            for member in [member for member in waiting if member.step == step]:
                member.advance(again=member is not waiting[0])
    finally:
        for member in members:
            member.end()
    return [member.result for member in members]

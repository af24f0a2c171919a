"""Runs several calls of a model in an interleaved order, so that they share each step's load.

Each call has its own thread, which is used as a coroutine: only one thread runs at a time. A call
pauses before a step that needs a load. The call that has taken the fewest steps is resumed first,
and after it every other call that waits for the same step, while that step's weights are still in
memory.

On a CPU, each thread has its own team of OpenMP threads, which makes small operators slower.
Releasing a paused call's team with ``omp_pause_resource_all`` costs more time than it saves.
"""

import contextvars
import enum
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

import torch

from lockstep._offload.scoring.model_state import ModelState
from lockstep._offload.scoring.progress import Progress, Rounds

_this_thread = threading.local()  # On the thread of an interleaved call, "call" is that call.


def run_interleaved(functions: Sequence[Callable[[], Any]], state: ModelState) -> list[Any]:
    """Return the result of each function, or raise the first error after ending all the others.

    Args:
        functions: Each calls the model.
        state: Tells whether a call has changed the model, in which case the call must not pause.
    """
    rounds = Rounds()
    calls = [
        _InterleavedCall(_with_thread_settings(function), state, Progress(rounds))
        for function in functions
    ]
    try:
        for call in calls:
            call.start()
        while paused := [call for call in calls if call.next_step is not None]:
            paused.sort(key=lambda call: (call.progress.steps_run, call.steps_reached))
            first, *others = [call for call in paused if call.next_step == paused[0].next_step]
            first.resume(_Command.RUN_STEP)
            for call in others:
                call.resume(_Command.REPEAT_STEP)
    finally:
        for call in calls:
            call.close()
    for finish in rounds.at_end:
        finish()
    return [call.result for call in calls]


def current_progress() -> Progress | None:
    """Return the progress of the current call if it is interleaved with others."""
    call: _InterleavedCall | None = getattr(_this_thread, "call", None)
    return None if call is None else call.progress


def wait_for_turn(step: Hashable) -> bool:
    """Pause before a step if the current call is interleaved with others.

    Returns:
        Whether another call has just run the same step.
    """
    call: _InterleavedCall | None = getattr(_this_thread, "call", None)
    return call is not None and call.pause_before(step)


class _Command(enum.Enum):
    """What a paused call is told to do."""

    RUN_STEP = enum.auto()  # This call is the first to run the step.
    REPEAT_STEP = enum.auto()  # Another call has just run the step.
    CANCEL = enum.auto()


class _Cancelled(BaseException):
    """Unwinds a call when another call has failed. ``except Exception`` does not catch it."""


class _InterleavedCall:
    """One call and its thread. Only ``pause_before`` is called from that thread.

    Attributes:
        next_step: The step before which the call is paused. None once the call has ended.
        steps_reached: How many times the call has waited for its turn.
        progress: The steps that the call has run, if the model records them.
        result: What the function returned.
    """

    def __init__(self, function: Callable[[], Any], state: ModelState, progress: Progress) -> None:
        self.progress = progress
        self.next_step: Hashable | None = None
        self.steps_reached = 0
        self.result: Any = None
        self._error: BaseException | None = None
        self._state = state
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        self._pauses: SimpleQueue[None] = SimpleQueue()  # Gets an item at each pause and the end.
        self._thread = threading.Thread(target=self._run, args=(function,), name="lockstep-score")

    def start(self) -> None:
        """Run the call until its first pause."""
        self._thread.start()
        self._wait_for_pause()

    def resume(self, command: _Command) -> None:
        """Run the call until its next pause."""
        self._commands.put(command)
        self._wait_for_pause()

    def close(self) -> None:
        """Cancel the call unless it has ended, and wait for its thread to end."""
        self._commands.put(_Command.CANCEL)
        if self._thread.ident is not None:
            self._thread.join()

    def pause_before(self, step: Hashable) -> bool:
        """Let the other calls run. Return whether one of them has just run this step."""
        self.steps_reached += 1
        if not self._state.is_unchanged():  # The other calls must not see what this call changed.
            return False
        self.next_step = step
        self._pauses.put(None)
        command = self._commands.get()
        if command is _Command.CANCEL:
            self._commands.put(command)  # A finally block may reach another step while it unwinds.
            raise _Cancelled
        return command is _Command.REPEAT_STEP

    def _wait_for_pause(self) -> None:
        self._pauses.get()
        if self._error:
            raise self._error

    def _run(self, function: Callable[[], Any]) -> None:
        _this_thread.call = self
        try:
            self.result = function()
            # A change that outlasts its call, such as a hook that is installed once, is for all.
            self._state.take_snapshot()
        except BaseException as error:
            self._error = error
        self.next_step = None
        self._pauses.put(None)


def _with_thread_settings(call: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a call so that it has this thread's PyTorch settings and context on any thread."""
    is_inference, threads = torch.is_inference_mode_enabled(), torch.get_num_threads()
    records = torch.is_grad_enabled()
    autocast_dtypes = {
        device: torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    }
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run() -> Any:
        torch.set_num_threads(threads)
        if stream:
            torch.cuda.set_stream(stream)  # This also sets the current device.
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(records))
            for device, dtype in autocast_dtypes.items():
                stack.enter_context(torch.autocast(device, dtype))
            return call()

    return functools.partial(contextvars.copy_context().run, run)

"""Finds out whether a rank is waiting, or only has operations under way while it works.

A flight recorder cannot tell the two apart. Over gloo, for example, an isend counts as unfinished
until its wait is called. So the observer also looks at whether the rank's threads are moving.
"""

from __future__ import annotations

import dis
import functools
import re
import sys
import threading
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Position = list[tuple[CodeType, int]]  # the code and the line of each frame

# These bound the size of a report. The launcher shows only a few frames of a stack.
MAX_FRAMES = 40
MAX_EXCEPTION_CHARACTERS = 2000

C10D_FILE = "torch/distributed/distributed_c10d.py"
# The files of PyTorch that call native code which waits for other ranks.
WAITING_FILES = re.compile(r"/torch/(distributed/|autograd/|nn/parallel/|futures/|_ops\.py)")
# The methods by which the user's own code waits for an asynchronous operation.
WAITING_METHODS = {"wait", "is_completed"}


@dataclass
class ThreadState:
    """Where a thread is now. This object keeps the thread's local variables alive.

    Attributes:
        ident: The thread's id.
        stack: Each frame with its line, innermost first.
        c10d_frame: The outermost frame that is in a function of torch.distributed, if there is one.
        still_ticks: For how many of the observer's ticks the thread has not moved.
    """

    ident: int
    stack: list[tuple[FrameType, int]]
    c10d_frame: FrameType | None
    still_ticks: int

    def is_in_waiting_code(self) -> bool:
        """Return whether the thread is in code that waits for other ranks."""
        frame = self.stack[0][0]
        if self.c10d_frame or WAITING_FILES.search(frame.f_code.co_filename):
            return True
        methods, _ = names_in_statement(frame.f_code, frame.f_lasti)
        return bool(WAITING_METHODS & methods)

    def is_waiting_for_a_thread(self) -> bool:
        return self.stack[0][0].f_code.co_filename == threading.__file__

    def is_sleeping(self) -> bool:
        frame = self.stack[0][0]
        _, names = names_in_statement(frame.f_code, frame.f_lasti)
        return "sleep" in names


class ThreadTracker:
    """Follows the rank's threads from one tick of the observer to the next."""

    def __init__(self) -> None:
        self.main_ident = threading.main_thread().ident or 0
        # By thread, its position at the last tick and its still_ticks then.
        self.positions: dict[int, tuple[Position, int]] = {}
        self.last_exception_id = 0  # of the exception that was being handled at the last tick

    def sample(self) -> tuple[ThreadState, ThreadState]:
        """Return the main thread, and the thread whose state is reported for the rank.

        The second is the main thread too, unless the main thread stands still while another thread
        waits for other ranks.
        """
        frames, previous, self.positions = sys._current_frames(), self.positions, {}
        # This frame and the dictionary would otherwise form a cycle, which keeps all frames alive.
        del frames[threading.get_ident()]
        main = self.update(self.main_ident, frames.pop(self.main_ident), previous)
        if main.still_ticks and not main.is_in_waiting_code():
            others = [self.update(ident, frame, previous) for ident, frame in frames.items()]
            waiting = [
                other for other in others if other.still_ticks and other.is_in_waiting_code()
            ]
            return main, max(waiting, key=lambda thread: thread.still_ticks, default=main)
        return main, main

    def update(
        self, ident: int, frame: FrameType, previous: dict[int, tuple[Position, int]]
    ) -> ThreadState:
        """Record a thread's position. Movement inside one torch.distributed call does not count."""
        stack = list(traceback.walk_stack(frame))
        in_c10d = [i for i, (f, _) in enumerate(stack) if f.f_code.co_filename.endswith(C10D_FILE)]
        outer_stack = stack[in_c10d[-1] if in_c10d else 0 :]
        call_frame = outer_stack[0][0]
        position = [(f.f_code, line) for f, line in outer_stack]
        last_position, still_ticks = previous.get(ident, (None, 0))
        still_ticks = still_ticks + 1 if mark_frame(call_frame) and position == last_position else 0
        self.positions[ident] = position, still_ticks
        return ThreadState(ident, stack, call_frame if in_c10d else None, still_ticks)

    def describe_handled_exception(self, thread: ThreadState) -> dict[str, Any] | None:
        """Describe the exception that a thread has been handling since the last tick, if any.

        Python prints an exception only after all finally blocks have run, and one of those blocks
        may wait for ever.
        """
        if sys.version_info < (3, 10):  # noqa: UP036 (a rank's Python can be of any version)
            return None
        error: Any = sys._current_exceptions().get(thread.ident)
        error = error[1] if isinstance(error, tuple) else error  # It is a tuple up to Python 3.11.
        last_id, self.last_exception_id = self.last_exception_id, id(error)
        if error is None or id(error) != last_id:
            return None
        text = "".join(traceback.format_exception_only(type(error), error))
        stack = describe_traceback(error.__traceback__)
        return {"text": text[:MAX_EXCEPTION_CHARACTERS], "stack": stack}


def mark_frame(frame: FrameType) -> bool:
    """Leave a mark on a frame, and return whether the frame had one already.

    The mark tells one long call from many short calls on the same line. Keeping a reference to the
    frame would keep its tensors alive, and the frame's id is soon reused. So the mark is a trace
    function, which Python calls only under a debugger. A debugger's own trace function is kept.
    """
    if frame.f_trace is not None:
        return True
    frame.f_trace = lambda *_: None
    return False


@functools.lru_cache(maxsize=64)
def names_in_statement(code: CodeType, offset: int) -> tuple[set[str], set[str]]:
    """Return the methods, and all names, that the statement at an offset has looked up so far.

    A native function has no frame, so only its caller's bytecode shows which function is running.
    The condition of a loop counts as part of the loop's first statement.
    """
    methods: set[str] = set()
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if instruction.offset >= offset:
            break
        if operation == "POP_TOP" or operation.startswith("STORE_"):  # A statement ends here.
            methods, names = set(), set()
        elif operation in ("LOAD_METHOD", "LOAD_ATTR", "LOAD_GLOBAL", "LOAD_NAME"):
            names.add(instruction.argval)
            if operation == "LOAD_METHOD" or "NULL|self" in instruction.argrepr:
                methods.add(instruction.argval)
    return methods, names


def describe_stack(stack: Iterable[tuple[FrameType, int]]) -> list[dict[str, Any]]:
    """Convert a stack for a report, and leave out the middle of a long one."""
    frames = [
        {"file": frame.f_code.co_filename, "line": line, "function": frame.f_code.co_name}
        for frame, line in stack
    ]
    half = MAX_FRAMES // 2
    return frames[:half] + frames[half:][-half:]


def describe_traceback(trace: TracebackType | None) -> list[dict[str, Any]]:
    """Convert a traceback for a report, with the innermost frame first."""
    return describe_stack(traceback.walk_tb(trace))[::-1]

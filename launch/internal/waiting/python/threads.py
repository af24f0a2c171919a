"""Finds out whether a rank is waiting, or only has operations under way while it works.

A recorder cannot tell the two apart: over gloo, an isend is unfinished until its wait is called.
"""

from __future__ import annotations

import dis
import functools
import re
import sys
import threading
import traceback
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

MAX_FRAMES = 40
MAX_EXCEPTION = 2000  # characters
C10D_FILE = "torch/distributed/distributed_c10d.py"
# The parts of PyTorch that wait for operations in native code.
WAITING_CODE = re.compile(r"/torch/(distributed/|autograd/|nn/parallel/|futures/|_ops\.py)")
WAITING_METHODS = {"wait", "is_completed"}


@dataclass
class Thread:
    """Where a thread is. Holding one keeps the thread's local variables alive."""

    ident: int
    stack: list[tuple[FrameType, int]]  # innermost first
    c10d: FrameType | None  # the outermost function of torch.distributed that it is in
    beats: int  # for which it has not moved

    def waits(self) -> bool:
        """Return whether the thread's code says that it waits for other ranks."""
        frame = self.stack[0][0]
        if self.c10d or WAITING_CODE.search(frame.f_code.co_filename):
            return True
        return bool(WAITING_METHODS & statement_at(frame.f_code, frame.f_lasti)[0])

    def waits_for_a_thread(self) -> bool:
        return self.stack[0][0].f_code.co_filename == threading.__file__

    def sleeps(self) -> bool:
        frame = self.stack[0][0]
        return "sleep" in statement_at(frame.f_code, frame.f_lasti)[1]


class Threads:
    """Follows the threads from beat to beat."""

    def __init__(self) -> None:
        self.main = threading.main_thread().ident or 0
        self.positions: dict[int, tuple[Any, int]] = {}  # with their beats, by thread
        self.exception = 0  # the id of the one that was being handled at the last beat

    def look(self) -> tuple[Thread, Thread]:
        """Return the main thread, and the thread that speaks for the rank.

        That is the main thread too, unless it stands still while another thread waits for ranks.
        """
        frames, before, self.positions = sys._current_frames(), self.positions, {}
        del frames[threading.get_ident()]  # or this frame and the dictionary would hold each other
        main = self.follow(self.main, frames.pop(self.main), before)
        if main.beats and not main.waits():
            others = [self.follow(ident, frame, before) for ident, frame in frames.items()]
            waiting = [thread for thread in others if thread.beats and thread.waits()]
            return main, max(waiting, key=lambda thread: thread.beats, default=main)
        return main, main

    def follow(self, ident: int, frame: FrameType, before: dict[int, tuple[Any, int]]) -> Thread:
        stack = list(traceback.walk_stack(frame))
        inside = [i for i, (f, _) in enumerate(stack) if f.f_code.co_filename.endswith(C10D_FILE)]
        outer = stack[inside[-1] if inside else 0 :]
        position = [(f.f_code, line) for f, line in outer]
        last, beats = before.get(ident, (None, 0))
        beats = beats + 1 if seen_before(outer[0][0]) and position == last else 0
        self.positions[ident] = position, beats
        return Thread(ident, stack, outer[0][0] if inside else None, beats)

    def handled(self, thread: Thread) -> dict[str, Any] | None:
        """Describe the exception that a thread has been handling since the last beat, if any.

        Python prints an exception only once all finally blocks have run, and one may wait for ever.
        """
        errors: dict[int, Any] = getattr(sys, "_current_exceptions", dict)()
        error = errors.get(thread.ident)
        error = error[1] if isinstance(error, tuple) else error  # until Python 3.11
        last, self.exception = self.exception, id(error)
        if error is None or id(error) != last:
            return None
        text = "".join(traceback.format_exception_only(type(error), error))
        return {"text": text[:MAX_EXCEPTION], "stack": raised_at(error.__traceback__)}


def seen_before(frame: FrameType) -> bool:
    """Tell one long call from many short ones at the same line, by leaving a mark on the frame.

    A reference to the frame would keep its tensors alive, and its id is soon used again. The mark
    is a trace function, which Python calls only under a debugger. A debugger's own is left alone.
    """
    if frame.f_trace is not None:
        return True
    frame.f_trace = lambda *_: None
    return False


@functools.lru_cache(maxsize=64)
def statement_at(code: CodeType, offset: int) -> tuple[set[str], set[str]]:
    """Return the methods and all the names that the statement at an offset has looked up so far.

    A native function has no frame, so only the caller's code tells which one is running. The
    condition of a loop counts as part of the loop's first statement.
    """
    methods: set[str] = set()
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if instruction.offset >= offset:
            break
        if operation == "POP_TOP" or operation.startswith("STORE_"):
            methods, names = set(), set()
        elif operation in ("LOAD_METHOD", "LOAD_ATTR", "LOAD_GLOBAL", "LOAD_NAME"):
            names.add(instruction.argval)
            if operation == "LOAD_METHOD" or "NULL|self" in instruction.argrepr:
                methods.add(instruction.argval)
    return methods, names


def frames_of(walk: Any) -> list[dict[str, Any]]:
    """Describe a stack, and leave out the middle of a long one."""
    frames = [
        {"file": frame.f_code.co_filename, "line": line, "function": frame.f_code.co_name}
        for frame, line in walk
    ]
    return frames[: MAX_FRAMES // 2] + frames[MAX_FRAMES // 2 :][-MAX_FRAMES // 2 :]


def raised_at(trace: Any) -> list[dict[str, Any]]:
    return frames_of(traceback.walk_tb(trace))[::-1]

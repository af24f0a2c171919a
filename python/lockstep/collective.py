"""Orders blocking transfers so that they cannot hang, and runs them. It does not import torch.

A task is an object with these attributes, or a mapping with these keys:

actors
    What it holds while it runs, as a list of hashable values: ranks, names, Ray handles.
cost
    Optional: how long it takes, in any unit, such as 34 or 0.35. The default is 1.
after
    Optional: the tasks, or the ids of the tasks, that must end before it starts.
id
    Optional: its name in errors.

Processes that plan the same list get the same plan, so each rank can plan for itself::

    for task in collective.plan(tasks).tasks_of(rank):
        dist.broadcast(task.tensor, task.actors[0], group=task.group)
"""

import inspect
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import Any, Generic, TypeVar

from lockstep._planner import solve
from lockstep._tasks import TaskList, plain

__all__ = [
    "Plan",
    "TaskError",
    "collective_task_scheduler",
    "parallel_execute_collective_tasks",
    "plan",
]

T = TypeVar("T")
R = TypeVar("R")


class TaskError(RuntimeError):
    """The function failed for ``task``. What it raised is the ``__cause__``."""

    task: Any


class Plan(Generic[T]):
    """An order of tasks, made by :func:`plan`. Its times are modelled from the costs.

    Attributes:
        order: Each task once. If each actor runs its own in this order, nothing can deadlock.
        waves: The order cut into lists of tasks that share no actor, if they were asked for.
        makespan: When the last task ends.
        lower_bound: A time before which no plan ends.
    """

    def __init__(self, tasks: TaskList[T], planned: dict[str, Any]) -> None:
        self._tasks = tasks
        self._stages = [
            [tasks.index[name] for name in stage]
            for stage in planned.get("waves", [planned["order"]])
        ]
        stages = [[tasks.items[t] for t in stage] for stage in self._stages]
        self.order: list[T] = [task for stage in stages for task in stage]
        self.waves: list[list[T]] | None = stages if "waves" in planned else None
        self.makespan: float = planned["summary"]["makespan"]
        self.lower_bound: float = planned["summary"]["lower_bound"]

    def __repr__(self) -> str:
        times = f"makespan {self.makespan}, lower bound {self.lower_bound}"
        return f"<Plan of {len(self.order)} tasks: {times}>"

    def tasks_of(self, actor: Hashable) -> list[T]:
        """Return the tasks that hold an actor, in the order in which it must run them.

        That keeps a dependency between two tasks only if they share an actor; for any other,
        the later task must wait by itself.
        """
        tasks = self._tasks
        name = tasks.actor_names.get(plain(actor))
        return [tasks.items[t] for stage in self._stages for t in stage if name in tasks.actors[t]]

    def run(self, function: Callable[[T], R], *, cancel: Event | None = None) -> list[R]:
        """Call a function for each task in a thread, and return its results in the given order.

        A task starts as soon as its actors have finished their earlier tasks and all that it
        follows have ended, so no two run on one actor. Each wave also waits for the one before.

        After a failure, an interrupt or ``cancel.set()`` no task starts. Threads cannot be
        stopped, so the calls that are running end before anything is raised.

        Raises:
            TaskError: for the first call that raised.
            concurrent.futures.CancelledError: if ``cancel`` kept a task from running.
        """
        if inspect.iscoroutinefunction(function):
            raise TypeError(
                "the function is async, so a call would return before its task has run\n"
                "hint: pass one that blocks, such as lambda task: asyncio.run(function(task))"
            )
        waits, results = self._waits(), {}
        ended: SimpleQueue[Future[R]] = SimpleQueue()
        running: dict[Future[R], int] = {}
        failed = Event()

        def note(future: Future[R]) -> None:
            if future.exception() is not None:
                failed.set()
            ended.put(future)

        def start(ready: Iterable[int]) -> None:
            for t in ready:
                if not failed.is_set() and not (cancel and cancel.is_set()):
                    future = pool.submit(function, self._tasks.items[t])
                    running[future] = t
                    future.add_done_callback(note)

        with ThreadPoolExecutor(max(1, len(self._tasks.actor_names)), "lockstep") as pool:
            for stage in self._stages:
                start(waits.release(stage))
                while running:
                    future = ended.get()
                    t = running.pop(future)
                    if (cause := future.exception()) is not None:
                        error = TaskError(f'task "{self._tasks.ids[t]}": {cause!r}')
                        error.task = self._tasks.items[t]
                        raise error from cause
                    results[t] = future.result()
                    start(waits.release(waits.followers[t]))
        if len(results) < len(self.order):
            raise CancelledError(f"cancelled after {len(results)} of {len(self.order)} tasks")
        return [results[t] for t in range(len(results))]

    def _waits(self) -> "_Waits":
        waits = _Waits(len(self.order))
        last: dict[str, int] = {}
        for stage in self._stages:
            for t in stage:
                actors = self._tasks.actors[t]
                earlier = [last[actor] for actor in actors if actor in last]
                waits.add(t, earlier + [self._tasks.index[name] for name in self._tasks.after[t]])
                last.update(dict.fromkeys(actors, t))
        return waits


class _Waits:
    """Counts what each task still waits for: other tasks, and the start of its wave."""

    def __init__(self, count: int) -> None:
        self.followers: list[list[int]] = [[] for _ in range(count)]
        self._awaited = [1] * count

    def add(self, task: int, others: list[int]) -> None:
        self._awaited[task] += len(others)
        for other in others:
            self.followers[other].append(task)

    def release(self, tasks: Iterable[int]) -> Iterator[int]:
        """Take one wait from each task, and yield those that have none left."""
        for task in tasks:
            self._awaited[task] -= 1
            if self._awaited[task] == 0:
                yield task


def plan(tasks: Iterable[T], *, waves: bool = False, effort: int = 5) -> Plan[T]:
    """Order tasks so that they cannot deadlock, and end soon.

    Args:
        tasks: Objects or mappings, as this module's documentation describes.
        waves: Plan waves with a barrier after each, for frameworks that need them.
        effort: From 1 to 9. Each level searches up to three times as long as the one below.

    Raises:
        ValueError: for a duplicate id, a repeated actor, a bad cost or a dependency cycle.
    """
    if not (isinstance(effort, numbers.Integral) and 1 <= int(effort) <= 9):
        raise ValueError(f"effort must be from 1 to 9, not {effort!r}")
    listed, options = TaskList(tasks), {"Effort": int(effort), "Waves": bool(waves)}
    return Plan(listed, solve("schedule", options, listed.to_json()))


def collective_task_scheduler(tasks: Iterable[T]) -> Iterator[list[T]]:
    """Yield waves of tasks that share no actor. It replaces ChatLearn's function of this name."""
    return iter(plan(tasks, waves=True).waves or [])


def parallel_execute_collective_tasks(
    tasks: Iterable[T], submit_func: Callable[[T], object]
) -> None:
    """Plan tasks and run them, with no barriers. It replaces ChatLearn's function of this name."""
    plan(tasks).run(submit_func)

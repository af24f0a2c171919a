"""Puts blocking transfers into an order in which they cannot deadlock, and runs them.

A *task* is one transfer or collective. An *actor* is something that takes part in one task at a
time, such as a rank. Describe a task by an object with these attributes, or a dict with these keys:

actors
    The task's actors, as a list of hashable values, such as ranks, names or Ray handles.
cost
    How long the task takes, in any unit. It may have a fraction. The default is 1.
after
    The tasks, or the ids of the tasks, that must end before this task starts. It is optional.
id
    The task's name in errors and in ``after``. It is optional.

Processes that plan the same list get the same plan, so each rank can plan for itself::

    for task in collective.plan(tasks).tasks_of(rank):
        dist.broadcast(task.tensor, task.actors[0], group=task.group)

This module does not import torch.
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
    """The function that was given to :meth:`Plan.run` has raised. Its error is the ``__cause__``.

    Attributes:
        task: The task for which the function raised.
    """

    task: Any


class Plan(Generic[T]):
    """An order of tasks. Use :func:`plan` to make one.

    Attributes:
        order: All tasks. If each actor runs its own tasks in this order, nothing can deadlock.
        waves: With ``waves=True``, the order split into lists of tasks that share no actor.
            Otherwise None.
        makespan: The time at which the last task ends, if each task takes as long as its cost.
        lower_bound: A time before which no order of these tasks can end.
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
        """Return one actor's tasks.

        Following this order satisfies ``after`` only between tasks that share an actor. For any
        other dependency, you must make the later task wait yourself.

        Args:
            actor: One of the values in the tasks' ``actors``.

        Returns:
            The tasks that have this actor, in the order in which the actor must run them.
        """
        tasks = self._tasks
        name = tasks.actor_names.get(plain(actor))
        return [tasks.items[t] for stage in self._stages for t in stage if name in tasks.actors[t]]

    def run(self, function: Callable[[T], R], *, cancel: Event | None = None) -> list[R]:
        """Call a function for each task, in threads.

        A task starts as soon as its actors have finished their earlier tasks, and the tasks in its
        ``after`` have ended. So an actor never has two tasks running. In a plan with waves, each
        wave also waits for the wave before it.

        After a failure, a Ctrl-C or ``cancel.set()``, no further task starts. Threads cannot be
        stopped, so the calls that are already running end before anything is raised.

        Args:
            function: Takes a task, and must block until the task's transfer has ended.
            cancel: An event that another thread can set to stop the run.

        Returns:
            The function's results, in the order in which the tasks were given to :func:`plan`.

        Raises:
            TaskError: If a call raised. The error describes the first such call.
            concurrent.futures.CancelledError: If ``cancel`` kept a task from running.
        """
        if inspect.iscoroutinefunction(function):
            raise TypeError(
                "the function is async, so a call would return before its task has run\n"
                "hint: pass one that blocks, such as lambda task: asyncio.run(function(task))"
            )
        dependencies, results = self._dependencies(), {}
        ended: SimpleQueue[Future[R]] = SimpleQueue()
        running: dict[Future[R], int] = {}
        failed = Event()

        def on_done(future: Future[R]) -> None:
            if future.exception() is not None:
                failed.set()
            ended.put(future)

        def start(ready: Iterable[int]) -> None:
            for t in ready:
                if not failed.is_set() and not (cancel and cancel.is_set()):
                    future = pool.submit(function, self._tasks.items[t])
                    running[future] = t
                    future.add_done_callback(on_done)

        with ThreadPoolExecutor(max(1, len(self._tasks.actor_names)), "lockstep") as pool:
            for stage in self._stages:
                start(dependencies.satisfy(stage))
                while running:
                    future = ended.get()
                    t = running.pop(future)
                    if (cause := future.exception()) is not None:
                        error = TaskError(f'task "{self._tasks.ids[t]}": {cause!r}')
                        error.task = self._tasks.items[t]
                        raise error from cause
                    results[t] = future.result()
                    start(dependencies.satisfy(dependencies.followers[t]))
        if len(results) < len(self.order):
            raise CancelledError(f"cancelled after {len(results)} of {len(self.order)} tasks")
        return [results[t] for t in range(len(results))]

    def _dependencies(self) -> "_Dependencies":
        dependencies = _Dependencies(len(self.order))
        last: dict[str, int] = {}
        for stage in self._stages:
            for t in stage:
                actors = self._tasks.actors[t]
                earlier = [last[actor] for actor in actors if actor in last]
                dependencies.add(
                    t, earlier + [self._tasks.index[name] for name in self._tasks.after[t]]
                )
                last.update(dict.fromkeys(actors, t))
        return dependencies


class _Dependencies:
    """Counts each task's unmet conditions: other tasks must end, and its wave must start."""

    def __init__(self, count: int) -> None:
        self.followers: list[list[int]] = [[] for _ in range(count)]
        self._unmet = [1] * count

    def add(self, task: int, others: list[int]) -> None:
        self._unmet[task] += len(others)
        for other in others:
            self.followers[other].append(task)

    def satisfy(self, tasks: Iterable[int]) -> Iterator[int]:
        """Count one condition of each task as met, and yield the tasks that can now start."""
        for task in tasks:
            self._unmet[task] -= 1
            if self._unmet[task] == 0:
                yield task


def plan(tasks: Iterable[T], *, waves: bool = False, effort: int = 5) -> Plan[T]:
    """Find an order in which tasks cannot deadlock, and which ends as early as possible.

    Args:
        tasks: A list of objects or dicts, as this module's documentation describes.
        waves: Whether to plan waves with a barrier after each, for frameworks that need barriers.
        effort: From 1 to 9. Each level searches up to three times as long as the level below.

    Returns:
        The best order that the search found.

    Raises:
        ValueError: If two tasks have the same id, a task lists an actor twice or has an invalid
            cost, or the dependencies form a cycle.
    """
    if not (isinstance(effort, numbers.Integral) and 1 <= int(effort) <= 9):
        raise ValueError(f"effort must be from 1 to 9, not {effort!r}")
    listed, options = TaskList(tasks), {"Effort": int(effort), "Waves": bool(waves)}
    return Plan(listed, solve("schedule", options, listed.to_json()))


def collective_task_scheduler(tasks: Iterable[T]) -> Iterator[list[T]]:
    """Split tasks into waves. This replaces ChatLearn's function of the same name.

    Args:
        tasks: As for :func:`plan`.

    Returns:
        An iterator over lists of tasks. The tasks of one list share no actor.
    """
    return iter(plan(tasks, waves=True).waves or [])


def parallel_execute_collective_tasks(
    tasks: Iterable[T], submit_func: Callable[[T], object]
) -> None:
    """Plan and run tasks without barriers. This replaces ChatLearn's function of the same name.

    Args:
        tasks: As for :func:`plan`.
        submit_func: Takes a task, and must block until the task's transfer has ended.

    Raises:
        TaskError: If a call raised.
    """
    plan(tasks).run(submit_func)

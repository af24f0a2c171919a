import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import CancelledError
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.distributed as dist

from forked import error_of
from lockstep import collective


@dataclass
class ChatLearnTask:
    actors: list
    group: str


class Handle:
    """Like Ray's handles of one actor class, these all print alike."""

    def __repr__(self):
        return "Actor"


def all_to_all(count):
    senders, receivers = ([Handle() for _ in range(count)] for _ in range(2))
    return [ChatLearnTask([s, r], "sync") for s in senders for r in receivers]


def test_importing_it_does_not_import_torch():
    script = "import sys, lockstep.collective; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_plan_returns_the_callers_own_tasks():
    first = {"actors": np.array([0, 1]), "cost": np.int64(3)}
    second = {"id": 7, "actors": torch.tensor([1, 2]), "cost": 2.0, "after": [first]}
    third = {"actors": (2,), "after": [7]}
    plan = collective.plan(iter([third, second, first]))
    assert list(map(id, plan.order)) == [id(first), id(second), id(third)]
    assert list(map(id, plan.tasks_of(2))) == [id(second), id(third)]
    assert plan.tasks_of("idle") == []
    assert (plan.makespan, plan.lower_bound, plan.waves) == (6, 6, None)


def test_costs_may_be_fractions():
    costs = [0.1, 0.2, np.float32(0.5), torch.tensor(0.25), Fraction(1, 8)]
    assert collective.plan([{"actors": [0], "cost": cost} for cost in costs]).makespan == 1.175


def test_equal_elements_of_tensors_are_one_actor():
    tasks = [{"actors": list(pair)} for pair in torch.tensor([[0, 1], [1, 2]])]
    plan = collective.plan(tasks)
    assert plan.makespan == len(plan.tasks_of(1)) == len(plan.tasks_of(torch.tensor(1))) == 2


def test_an_async_function_is_refused():
    async def transfer(task):
        pass

    with pytest.raises(TypeError, match="async"):
        collective.plan([{"actors": [0]}]).run(transfer)


def test_waves_replace_chatlearns():
    tasks = all_to_all(6)
    waves = list(collective.collective_task_scheduler(tasks))
    assert len(waves) == 6  # ChatLearn's has 8
    assert Counter(id(task) for wave in waves for task in wave) == Counter(map(id, tasks))
    assert all(len({actor for task in wave for actor in task.actors}) == 12 for wave in waves)
    assert list(collective.collective_task_scheduler([])) == []


@pytest.mark.parametrize(
    ("tasks", "error", "message"),
    [
        ([{"id": "a", "actors": [0]}] * 2, ValueError, '^task "a": an earlier task has the same'),
        ([{"actors": [4, 4]}], ValueError, '^task "#0": it lists the actor "4" twice\nhint: '),
        ([{"actors": [0], "cost": -1}], ValueError, "negative"),
        ([{"actors": [0], "cost": np.nan}], ValueError, '^task "#0": its cost must be finite'),
        ([{"actors": [0], "cost": "3"}], TypeError, "its cost must be a number"),
        ([{"id": "a", "actors": [0], "after": ["a"]}], ValueError, "cycle"),
        ([{"actors": [0], "after": "ab"}], TypeError, "after must be a list"),
        ([{"actors": "ab"}], TypeError, "actors must be a list"),
        ([{"actors": {"a", "b"}}], TypeError, "actors must be a list"),
        ([(0, 1)], TypeError, "it has no actors"),
        ({Handle()}, TypeError, "tasks must be a list"),
    ],
)
def test_bad_tasks(tasks, error, message, temporary):
    with pytest.raises(error, match=message):
        collective.plan(tasks)
    assert list(temporary.iterdir()) == []


def test_bad_effort():
    with pytest.raises(ValueError, match=r"^effort must be from 1 to 9, not 10$"):
        collective.plan([], effort=10)


def test_each_actor_runs_its_tasks_alone_and_in_order():
    tasks, log = all_to_all(5), []

    def transfer(task):
        log.append(task)
        time.sleep(0.002)
        log.append(task)
        return id(task)

    plan, threads = collective.plan(tasks), threading.active_count()
    assert plan.run(transfer) == list(map(id, tasks))
    assert threading.active_count() == threads
    for actor in {actor for task in tasks for actor in task.actors}:
        expected = [task for task in plan.tasks_of(actor) for _ in range(2)]
        assert [task for task in log if actor in task.actors] == expected


@pytest.mark.parametrize("waves", [False, True])
def test_a_task_passes_a_slow_one_unless_there_are_waves(waves):
    slow = {"id": "slow", "actors": [0], "cost": 9}
    tasks = [slow, {"id": "a", "actors": [1]}, {"id": "b", "actors": [2], "after": ["a"]}]
    passed = threading.Event()

    def transfer(task):
        if task["id"] == "b":
            passed.set()
        return task is slow and passed.wait(0.2 if waves else 60)

    assert collective.plan(tasks, waves=waves, effort=1).run(transfer)[0] is not waves


def test_the_first_failure_stops_the_run_and_names_its_task():
    tasks = [{"id": "bad", "actors": [0]}, {"id": "next", "actors": [0], "after": ["bad"]}]
    ran = []

    def transfer(task):
        ran.append(task["id"])
        raise OSError("refused")

    with pytest.raises(collective.TaskError, match=r"""task "bad": OSError\('refused""") as raised:
        collective.parallel_execute_collective_tasks(tasks, transfer)
    assert ran == ["bad"]
    assert raised.value.task is tasks[0]
    assert isinstance(raised.value.__cause__, OSError)


def test_cancel():
    cancel = threading.Event()
    with pytest.raises(CancelledError, match="after 1 of 3 tasks"):
        collective.plan([{"actors": [0]}] * 3).run(lambda _: cancel.set(), cancel=cancel)


def ring_of_groups(_directory):
    """Rank r broadcasts to the next rank in their own group: in planned order, then naively."""
    rank = dist.get_rank()
    tasks = [{"actors": [r, (r + 1) % 4]} for r in range(4)]
    for task in tasks:
        task["group"] = dist.new_group(task["actors"])
    dist.barrier()

    def broadcast(task):
        tensor = torch.full((1 << 16,), rank)
        work = dist.broadcast(tensor, task["actors"][0], group=task["group"], async_op=True)
        return tensor, work

    received = []
    for tensor, work in map(broadcast, collective.plan(tasks).tasks_of(rank)):
        work.wait(timedelta(seconds=60))
        received += tensor.unique().tolist()
    dist.barrier()

    # Naively, each rank sends first. It is stuck until it gives up on that order and receives.
    _, sending = broadcast(tasks[rank])
    hang = error_of(lambda: sending.wait(timedelta(seconds=1.5)))
    dist.barrier()
    broadcast(tasks[rank - 1])[1].wait()
    sending.wait()
    return sorted(received), hang


def test_overlapping_groups_hang_in_naive_order_and_finish_in_planned_order(on_ranks):
    for rank, (received, hang) in enumerate(on_ranks(4, ring_of_groups)):
        assert received == sorted([rank, (rank - 1) % 4])
        assert "timed out" in hang

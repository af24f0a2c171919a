"""Translates the tasks given to ``lockstep.collective`` into the planner's JSON."""

import json
import math
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any, Generic, SupportsFloat, TypeVar

T = TypeVar("T")


class TaskList(Generic[T]):
    """The caller's tasks, with a text as the name of each task and each actor.

    Attributes:
        items: The caller's own objects. ``ids``, ``actors``, ``costs`` and ``after`` have one entry
            for each.
        index: The position of each task in ``items``, by its id.
        actor_names: The name of each of the caller's actors. Different actors get different names.
    """

    def __init__(self, tasks: Iterable[T]) -> None:
        if isinstance(tasks, Set | Mapping):
            raise TypeError(f"tasks must be a list, not a {type(tasks).__name__}")
        self.items = list(tasks)
        fields = [_fields(task) for task in self.items]
        self.ids = [
            f"#{t}" if name is None else str(plain(name)) for t, (name, *_) in enumerate(fields)
        ]
        self.index = {name: t for t, name in enumerate(self.ids)}
        self.actor_names: dict[Hashable, str] = {}
        self.actors: list[list[str]] = []
        self.costs: list[float] = []
        self.after: list[list[str]] = []
        self._taken: set[str] = set()
        self._ids_of_objects = dict(zip(map(id, self.items), self.ids, strict=True))
        for name, (_, actors, cost, after) in zip(self.ids, fields, strict=True):
            try:
                self.actors.append(self._name_actors(actors))
                self.costs.append(_cost(cost))
                self.after.append([] if after is None else self._name_tasks(after))
            except (TypeError, ValueError) as error:
                raise type(error)(f'task "{name}": {error}') from None

    def to_json(self) -> str:
        rows = zip(self.ids, self.actors, self.costs, self.after, strict=True)
        tasks = [{"id": i, "actors": a, "cost": c, "after": f} for i, a, c, f in rows]
        return json.dumps({"tasks": tasks}, check_circular=False, separators=(",", ":"))

    def _name_actors(self, actors: Any) -> list[str]:
        if actors is None:
            raise TypeError('it has no actors\nhint: a task looks like {"actors": [0, 1]}')
        # A set's order differs between processes, so their plans could differ too.
        if isinstance(actors, str | bytes | Set) or not isinstance(actors, Iterable):
            raise TypeError(f"actors must be a list, not {actors!r}")
        return [self.actor_names.get(actor) or self._name_actor(plain(actor)) for actor in actors]

    def _name_actor(self, actor: Hashable) -> str:
        if actor in self.actor_names:
            return self.actor_names[actor]
        name = str(actor)
        while not name or name in self._taken:
            name += f"#{len(self._taken)}"
        self._taken.add(name)
        self.actor_names[actor] = name
        return name

    def _name_tasks(self, after: Any) -> list[str]:
        if isinstance(after, str | bytes | Mapping) or not isinstance(after, Iterable):
            raise TypeError(f"after must be a list of tasks or ids, not {after!r}")
        return sorted(self._ids_of_objects.get(id(other)) or str(plain(other)) for other in after)


def _fields(task: Any) -> tuple[Any, ...]:
    names = ("id", "actors", "cost", "after")
    if isinstance(task, Mapping):
        return tuple(map(task.get, names))
    return tuple(getattr(task, name, None) for name in names)


def plain(value: Any) -> Any:
    """Convert an array, a tensor or one of their elements to Python values, which hash by value."""
    return value.tolist() if hasattr(type(value), "tolist") else value


def _cost(cost: Any) -> float:
    cost = 1 if cost is None else plain(cost)
    if isinstance(cost, int):
        return int(cost)
    if not isinstance(cost, SupportsFloat):
        raise TypeError(f"its cost must be a number, not {cost!r}")
    if not math.isfinite(cost):
        raise ValueError(f"its cost must be finite, not {cost!r}")
    return float(cost)

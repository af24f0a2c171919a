"""Finds the values that a function reaches by an import in its body or through ``functools.cache``.

Neither kind of value is among the function's global or enclosed variables.
"""

import dis
import gc
import importlib.util
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_CONTAINER_NAMES = {"set", "dict", "list", "int", "collections", "defaultdict", "Counter", "deque"}


def imported_variables(
    steps: Sequence[dis.Instruction], scope: dict[str, Any], follows: Callable[[str], bool]
) -> Iterator[tuple[str, Any]]:
    """Yield each variable that an import statement among the instructions sets, with its value.

    A module is imported now if ``follows`` accepts its name. Otherwise the values would differ
    before and after the function's first call, and between ranks that have and have not called it.
    """
    module: Any = None
    value: Any = None
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[index - 2].argval, steps[index - 1].argval
            try:
                name = importlib.util.resolve_name(
                    "." * level + step.argval, scope.get("__package__")
                )
                module = value = __import__(name, fromlist=members) if follows(name) else None
            except (Exception, SystemExit):  # the function reports this, if it reaches the import
                module = value = None
        elif step.opname == "IMPORT_FROM" and module is not None:
            # Without members, the statement is ``import package.module as alias``.
            value = vars(module).get(step.argval) if members else sys.modules.get(name)
        elif step.opname.startswith("STORE_") and value is not None:
            yield step.argval[0] if isinstance(step.argval, tuple) else step.argval, value
            value = None


def cached_results(function: Any, count: int) -> list[tuple[Any, Any]]:
    """Return the oldest keys and results of a function from ``functools.cache`` or ``lru_cache``.

    The cache has no public interface, but the garbage collector lists what the function holds.
    """
    held = gc.get_referents(function)
    tables = [each for each in held if type(each) is dict and each is not vars(function)]
    table = tables[-1] if tables else {}
    oldest = list(itertools.islice(table.items(), count))
    if function.cache_info().maxsize is None:
        return oldest
    # The table of a bounded cache holds opaque links, but each key is listed before its result.
    keys, results, listed = set(map(id, table)), {}, iter(held)
    for each in listed:
        if id(each) in keys:
            results[id(each)] = next(listed, None)
    return [(key, results.get(id(key))) for key, _ in oldest]


def returns_empty_container(function: Any) -> bool:
    """Report whether a function can do nothing but make an empty container, such as ``set()``."""
    if not isinstance(function, types.FunctionType):
        return function is set or function is dict or function is list
    return all(
        step.argval in _CONTAINER_NAMES if "LOAD_" in step.opname else "CONST" not in step.opname
        for step in dis.get_instructions(function)
    )

"""Reads a function's instructions, to find which names it uses and what it imports."""

import dis
import functools
import importlib.util
import itertools
import re
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

_LONGEST_CALL = 64  # instructions that are searched for the end of one method call

_RANK_NAMES = {"get_rank", "get_node_local_rank", "process_index", "global_rank", "is_main_process"}
_RANK_VARIABLE = re.compile(r"(\w+_)?RANK|SLURM_(PROC|LOCAL|NODE)ID")
# Calling one of these methods only writes to an object.
_WRITING_METHODS = {"append", "extend", "write", "flush", "put"}
# These only write if their result is unused. A Bloom filter's ``add`` says whether it had the item.
_ADDING_METHODS = {"add", "update"}
_CONTAINER_NAMES = {"set", "dict", "list", "int", "collections", "defaultdict", "Counter", "deque"}
_ARRAY_MAKERS = {"array", "bytearray", "empty", "full", "ones", "tensor", "zeros"}
_CONTAINER_BUILDERS = "BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP"
_CHANGING_METHODS = _WRITING_METHODS | _ADDING_METHODS
_CHANGING_METHODS |= {"appendleft", "clear", "discard", "insert", "pop", "popleft", "remove"}

Instructions = Sequence[dis.Instruction]


class Names(NamedTuple):
    """The names in some code.

    Attributes:
        read: The variables and attributes whose values the code uses.
        rank_lookups: The functions, attributes and environment variables that give it the rank.
    """

    read: set[str]
    rank_lookups: set[str]


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    """Return the names that some code reads.

    Statistics cannot change any row, so ``log.append(x)``, ``count += 1`` and ``counts[key] += 1``
    do not count as reading. Any pattern that is not recognized does count.
    """
    reads: Counter[str] = Counter()
    rank_lookups = set()
    for steps in map(_instructions, _with_nested(code)):
        for index, step in enumerate(steps):
            if step.opname == "LOAD_CONST":
                if isinstance(step.argval, str) and _RANK_VARIABLE.fullmatch(step.argval):
                    rank_lookups.add(step.argval)
                elif isinstance(step.argval, str) and step.argval.isidentifier():
                    reads[step.argval] += 1  # as in ``getattr(self, "seen")``
            elif step.opname.startswith("STORE_"):
                if _ends_update(steps[max(index - 2, 0) : index]):
                    reads[step.argval] -= 1  # which cancels the load that began the update
            elif "LOAD_" in step.opname and step.opname != "LOAD_CLOSURE":
                # Since Python 3.13, one instruction can load two variables.
                loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                only_writes = _only_writes(steps[index + 1 : index + _LONGEST_CALL])
                reads.update(loaded[:-1] if only_writes else loaded)
    read = {name for name, count in reads.items() if count > 0 and isinstance(name, str)}
    return Names(read, rank_lookups | (read & _RANK_NAMES))


def _ends_update(before: Instructions) -> bool:
    """Report whether the instructions before a store are the end of ``+=`` or a similar update."""
    steps = [step for step in before if step.opname not in ("SWAP", "ROT_TWO")]
    return any(
        step.opname.startswith("INPLACE_") or (step.opname == "BINARY_OP" and "=" in step.argrepr)
        for step in steps[-1:]
    )


def _only_writes(after: Instructions) -> bool:
    """Report whether the instructions after a load only add to the value that was loaded."""
    names = [step.opname for step in after[:3]]
    if names[:1] in (["LOAD_METHOD"], ["LOAD_ATTR"]):
        method = after[0].argval
        return method in _WRITING_METHODS or (method in _ADDING_METHODS and _is_statement(after))
    # An update of an item loads the key, and then duplicates both the container and the key.
    duplicates = names[1:] == ["COPY", "COPY"] or names[1:2] == ["DUP_TOP_TWO"]
    return duplicates and names[0].startswith("LOAD_")


def _is_statement(call: Instructions) -> bool:
    """Report whether the instructions begin with a method call whose result is unused."""
    depth = 0
    for step, following in itertools.pairwise(call):
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname.startswith("CALL") and depth <= 0:
            return following.opname == "POP_TOP"
    return False


def global_names(code: types.CodeType) -> set[str]:
    """Return the global variables that some code loads."""
    steps = (step for each in _with_nested(code) for step in _instructions(each))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def imported_variables(
    function: types.FunctionType, is_users: Callable[[str], bool]
) -> Iterator[tuple[str, Any]]:
    """Yield each variable that the function's body imports from a module of the user's.

    The module is imported now. Otherwise its values would differ before and after the function's
    first call, and between a rank that has called the function and a rank that has not.
    """
    package = function.__globals__.get("__package__")
    for steps in map(_instructions, _with_nested(function.__code__)):
        module: Any = None
        value: Any = None
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, members = steps[index - 2].argval, steps[index - 1].argval
                try:
                    name = importlib.util.resolve_name("." * level + step.argval, package)
                    module = value = __import__(name, fromlist=members) if is_users(name) else None
                except (Exception, SystemExit):  # the function reports this if it runs the import
                    module = value = None
            elif step.opname == "IMPORT_FROM" and module is not None:
                # Without members, the statement is ``import package.module as alias``.
                value = vars(module).get(step.argval) if members else sys.modules.get(name)
            elif step.opname.startswith("STORE_") and value is not None:
                yield step.argval[0] if isinstance(step.argval, tuple) else step.argval, value
                value = None


def returns_empty_container(function: Any) -> bool:
    """Report whether a function can do nothing but make an empty container, such as ``set()``."""
    if not isinstance(function, types.FunctionType):
        return function is set or function is dict or function is list
    return all(
        step.argval in _CONTAINER_NAMES if "LOAD_" in step.opname else "CONST" not in step.opname
        for step in dis.get_instructions(function)
    )


def builds_container(code: types.CodeType) -> bool:
    """Report whether some code makes a list, set, dict or array, which its caller could change."""
    names = _CONTAINER_NAMES | _ARRAY_MAKERS
    steps = (step for each in _with_nested(code) for step in _instructions(each))
    return any(step.opname in _CONTAINER_BUILDERS for step in steps) or bool(
        names & {*code.co_names}
    )


@functools.lru_cache(maxsize=1024)
def changes_objects(code: types.CodeType) -> bool:
    """Report whether some code may change an object, other than by setting a column of its row."""
    for each in _with_nested(code):
        steps, parameters = _instructions(each), each.co_varnames[: each.co_argcount]
        for index, step in enumerate(steps):
            if step.opname == "STORE_SUBSCR":
                container, key = steps[index - 2 : index]
                if not (key.opname == "LOAD_CONST" and container.argval in parameters):
                    return True
            elif step.opname in ("STORE_ATTR", "DELETE_SUBSCR") or _ends_update([step]):
                return True
        if _CHANGING_METHODS.intersection(each.co_names):
            return True
    return False


def comparable_code(constant: Any) -> Any:
    """Return what some code does, without its file's path or the order of its sets."""
    if isinstance(constant, types.CodeType):
        constants = [comparable_code(each) for each in constant.co_consts]
        return constant.co_code, constant.co_names, constants
    return sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield some code, and the code of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]

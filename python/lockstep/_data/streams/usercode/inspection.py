"""Searches the values that some functions can reach, following only the names that code reads."""

import functools
import inspect
import io
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import xxhash

from lockstep._data.streams.usercode import bytecode, values
from lockstep._data.streams.usercode.modules import UserModules
from lockstep._data.streams.usercode.snapshot import Snapshot

# These limits keep a snapshot quick, because one is taken after every window.
_MAX_VALUES = 20_000  # values in one snapshot, the nearest first
_MAX_RESULT_VALUES = 2_000  # values in one cached result

_CACHED_FUNCTION = type(functools.cache(print))
# Python calls these methods although no code names them.
_SPECIAL_METHODS = {"__call__", "__contains__", "__getitem__", "__iter__", "__next__", "__len__"}
# Code remembers what it has seen by calling these methods of a set, a dict or a Bloom filter.
_REMEMBERING_METHODS = {"add", "setdefault"}


class Inspection:
    """A breadth-first search. Each value is hashed under the name by which the search found it.

    Args:
        roots: The values to start from, each with its name.
        modules: Says which code is the user's.
        summarize: As in ``UserCode``.
        across_ranks: As in ``UserCode.snapshot``.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        modules: UserModules,
        summarize: Callable[[Any], Any] | None,
        across_ranks: bool,
    ) -> None:
        self._modules, self._summarize, self._across_ranks = modules, summarize, across_ranks
        self._queue = list(roots)
        self._visited: dict[int, Any] = {}  # by id; holding a value keeps its id from being reused
        self._names_read = set(_SPECIAL_METHODS)
        # The objects whose attributes code may read, each with the attributes already followed.
        self._objects: list[tuple[Any, set[str]]] = []
        self._caches: list[Any] = []  # functions from ``functools.cache`` or ``lru_cache``
        self._results: dict[tuple[str, int], Any] = {}  # by the keys of ``Snapshot.cached``
        self._hashes: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        self._iterators: set[str] = set()
        self._rank_lookups: set[str] = set()
        self._changes_objects = False  # whether any function of the user's may change an object

    def snapshot(self) -> Snapshot:
        self._search(_MAX_VALUES)
        for number, function in enumerate(self._caches):
            self._inspect_cache(number, function)
        cached = {key: self._hash_result(result) for key, result in self._results.items()}
        return Snapshot(self._digests(), self._iterators, self._rank_lookups, cached)

    def _digests(self) -> dict[str, int]:
        return {name: hashed.intdigest() for name, hashed in self._hashes.items()}

    def _search(self, budget: int) -> None:
        while self._queue and budget > 0:
            level, self._queue = self._queue[:budget], []
            budget -= len(level)
            for name, value in level:
                self._visit(name, value)
            # Attributes go first, so that a large container cannot use up the budget before them.
            self._queue[:0] = self._new_attributes()

    def _visit(self, name: str, value: Any) -> None:
        if values.is_ignored(value):
            return
        if values.is_scalar(value):
            self._record(name, value)
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            self._queue.extend((name, child) for child in self._inspect(name, value))

    def _record(self, name: str, value: Any) -> None:
        self._hashes[name].update(values.as_bytes(value))

    def _inspect(self, name: str, value: Any) -> Sequence[Any]:
        """Record what can be said of an object itself, and return the values that it holds."""
        if self._summarize and (summary := self._summarize(value)) is not None:
            return [summary]
        if self._modules.only_caches(value):
            return []
        if self._across_ranks and isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            code = bytecode.comparable_code(getattr(value, "__code__", None))
            self._record(f"the code of {value.__qualname__}", code)
        match value:
            case types.FunctionType():
                self._inspect_function(value)
                return []
            case _ if isinstance(value, _CACHED_FUNCTION):
                self._caches.append(value)
                return [vars(value)]
            case types.MethodType():
                return [value.__self__, value.__func__]
            case types.BuiltinMethodType() | types.MethodWrapperType():
                return [value.__self__]
            case functools.partial():
                self._queue.extend(value.keywords.items())
                return [value.func, *value.args]
        if (contents := values.contents_of(value)) is None:
            return self._inspect_object(name, value)
        if contents.data:
            self._hashes[name].update(contents.data)
        return contents.children

    def _inspect_function(self, function: types.FunctionType) -> None:
        """Queue the defaults, enclosed variables, globals and imports that a function reads."""
        code = function.__code__
        names = bytecode.names_in(code)
        self._names_read |= names.read
        self._rank_lookups |= names.rank_lookups
        self._changes_objects |= self._modules.defines(function) and bytecode.changes_objects(code)
        positional = reversed(code.co_varnames[: code.co_argcount])
        variables = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        variables |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():  # an empty cell is a variable that has no value yet
                variables[name] = cell.cell_contents
        if self._modules.defines(function):
            scope = function.__globals__
            for name in bytecode.global_names(code) & scope.keys():
                variables.setdefault(name, scope[name])
            imported = bytecode.imported_variables(function, self._modules.includes)
            self._queue.extend((name, value) for name, value in imported if name in names.read)
        self._queue.extend(
            (name, variables[name]) for name in sorted(names.read & variables.keys())
        )
        if vars(function):  # a function's own attributes can hold state, as in ``function.seen``
            self._objects.append((function, set()))

    def _inspect_object(self, name: str, value: Any) -> Sequence[Any]:
        if isinstance(value, io.IOBase):
            if not value.closed and value.readable() and not value.writable():
                self._iterators.add(name)
            return []
        if isinstance(value, Iterator):
            self._iterators.add(name)
        if isinstance(value, type | types.ModuleType):
            if self._modules.defines(value):
                self._objects.append((value, set()))
            return []
        self._objects.append((value, set()))
        # The code of a library's methods is not read, so those methods may use any attribute.
        if self._modules.library_may_keep_state(value):
            return [getattr(value, "__dict__", None) or None]
        return []

    def _new_attributes(self) -> list[tuple[str, Any]]:
        """Return the attributes that some code names, of all objects that have been found.

        The type of an object is not known when code is read, so any object may be the one meant.
        """
        found: list[tuple[str, Any]] = []
        for owner, followed in self._objects:
            for name in sorted(self._names_read - followed):
                followed.add(name)
                found += [(name, value) for value in self._attribute_values(owner, name)]
        return found

    def _attribute_values(self, owner: Any, name: str) -> Iterator[Any]:
        """Yield an attribute, and the attributes of that name which ``super()`` could reach."""
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        inherited = [vars(each)[name] for each in classes if name in vars(each)]
        for value in inherited:
            if isinstance(value, functools.cached_property):
                yield from self._inspect_cached_property(owner, name, value.func)
                return
        for value in inspect.getattr_static(owner, name, None), *inherited:
            if isinstance(value, types.MemberDescriptorType) and not isinstance(owner, type):
                value = getattr(owner, name, None)  # a slot, which may be unset
            elif isinstance(value, property):
                value = value.fget
            elif isinstance(value, staticmethod | classmethod):
                value = value.__func__
            is_method = isinstance(value, types.FunctionType | types.WrapperDescriptorType)
            if not is_method or self._modules.defines(value):
                yield value

    def _inspect_cached_property(self, owner: Any, name: str, function: Any) -> Iterator[Any]:
        """Note the property's result, or yield the result if it is known to have been changed."""
        if isinstance(owner, type) or name not in getattr(owner, "__dict__", ()):
            return
        result = vars(owner)[name]
        if not bytecode.returns_empty_container(function):
            self._results[name, id(owner)] = result
        elif result:
            yield result

    def _inspect_cache(self, number: int, function: Any) -> None:
        """Watch the results of a cached function, which its callers may change.

        A cache cannot be listed. A function without parameters has one result, which a call gives
        without running any code. Any other results cannot be seen. If they look as if they are
        there to be changed, then every use of the cache counts as a change.
        """
        name = f"the result of {getattr(function, '__qualname__', 'a cached function')}"
        info, is_users = function.cache_info(), self._modules.defines(function)
        starts_empty = bytecode.returns_empty_container(function.__wrapped__)
        may_be_changed = starts_empty or (is_users and self._may_change(function.__wrapped__))
        if is_users and not starts_empty and _takes_no_arguments(function.__wrapped__):
            if info.currsize:
                self._results[name, number] = function()
        elif may_be_changed and not self._across_ranks:  # ranks need not have made as many calls
            self._record(name, info.hits + info.misses)

    def _may_change(self, cached: Any) -> bool:
        """Report whether user code might change what a cached function of the user returns."""
        if self._names_read & _REMEMBERING_METHODS:
            return True
        if not (self._changes_objects and isinstance(cached, types.FunctionType)):
            return self._changes_objects
        variables = inspect.getclosurevars(cached)
        used = *variables.nonlocals.values(), *variables.globals.values()
        uses_own_code = any(callable(value) and self._modules.defines(value) for value in used)
        return uses_own_code or bytecode.builds_container(cached.__code__)

    def _hash_result(self, result: Any) -> int:
        """Hash a cached result in a search of its own, which leaves the other hashes alone."""
        inspection = Inspection([("", result)], self._modules, self._summarize, across_ranks=False)
        inspection._names_read = set(self._names_read)
        inspection._search(_MAX_RESULT_VALUES)
        return xxhash.xxh3_64_intdigest(values.as_bytes(sorted(inspection._digests().items())))


def _takes_no_arguments(function: Any) -> bool:
    try:
        return not inspect.signature(function, follow_wrapped=False).parameters
    except (TypeError, ValueError):  # a compiled function may have no signature
        return False

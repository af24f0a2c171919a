"""Inspects the values that the user's functions can reach, without calling the functions.

Two facts decide who may read a stream. A function that changes a value which it also reads has
state, so one process must give it all rows. A function that reaches different values on different
ranks may be dividing the stream itself.
"""

import array
import datetime
import decimal
import dis
import functools
import importlib.util
import inspect
import io
import itertools
import os
import random
import re
import sys
import sysconfig
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from lockstep._data.streams import indirect

_MOST_VALUES = 20_000  # visited in one inspection, the nearest first
_MOST_ITEMS = 500  # visited in one container; a larger one is sampled and summed
_MOST_RESULTS = 16  # visited in one cache, the oldest first
_MOST_RESULT_VALUES = 2_000  # visited in one cached result
_LONGEST_CALL = 64  # in instructions

_SCALARS = (bool, int, float, complex, str, bytes, range, slice, os.PathLike, np.generic)
_QUANTITIES = (datetime.date, datetime.timedelta, decimal.Decimal)
_CACHED_FUNCTION = type(functools.cache(print))
_COLLECTIONS = (list, tuple, deque, set, frozenset, dict)
# The model draws from these too, so a change in them says nothing about the stream.
_GLOBAL_GENERATORS = {id(vars(random)["_inst"]), id(vars(np.random.mtrand)["_rand"])}

# Objects from these modules change as they are used, but what they return does not.
_CACHING = re.compile(
    r"(tokenizers|tiktoken|sentencepiece|mistral_common|jinja2|logging|tqdm|threading|datasets"
    r"|torch\.nn|transformers\.(models|tokenization|processing|image|feature|pipelines))"
)
# Classes from these modules keep no state, so only the attributes that are read matter.
_SETTINGS = re.compile(
    r"(builtins|abc|typing|types|argparse|collections\.abc|enum|torch\.utils\.data\.dataset"
    r"|transformers|accelerate|trl|lightning|pytorch_lightning)\b"
)

_RANK_NAMES = {"get_rank", "get_node_local_rank", "process_index", "global_rank", "is_main_process"}
_RANK_VARIABLE = re.compile(r"(\w+_)?RANK|SLURM_(PROC|LOCAL|NODE)ID")
_RECORDING_METHODS = {"append", "extend", "write", "flush", "put"}
_ADDING_METHODS = {"add", "update"}  # a Bloom filter's add tells whether it had the item
_SPECIAL_METHODS = {"__call__", "__contains__", "__getitem__", "__iter__", "__next__", "__len__"}


class Snapshot(NamedTuple):
    """What some functions can reach at one moment. Equal values give equal hashes in any process.

    Attributes:
        hashes: For each variable or attribute that the functions read, a hash of its value.
        iterators: The variables that hold an iterator, such as a database cursor.
        rank_lookups: The names by which the functions ask for their rank.
        cached: For the name and the key of each cached result, a hash of the result. A new result
            is no difference, but a result that has been changed since it was cached is one.
    """

    hashes: dict[str, int]
    iterators: set[str]
    rank_lookups: set[str]
    cached: dict[tuple[str, int], int]

    def differences(self, other: "Snapshot") -> set[str]:
        names = {name for name, _ in self.hashes.items() ^ other.hashes.items()}
        shared = self.cached.keys() & other.cached.keys()
        return names | {key[0] for key in shared if self.cached[key] != other.cached[key]}

    def with_results_of(self, later: "Snapshot") -> "Snapshot":
        """Add the results that have been cached since, so that a change in them can be found."""
        return self._replace(cached={k: self.cached.get(k, v) for k, v in later.cached.items()})


@dataclass(frozen=True)
class UserCode:
    """Some of the user's functions, with the arguments that the stream gives them.

    Attributes:
        contents: Returns what to inspect in place of a dataset that a function refers to, and
            None for any other object.
    """

    functions: Sequence[tuple[Any, dict[str, Any]]] = ()
    contents: Callable[[Any], Any] | None = None

    def snapshot(self, with_code: bool = False) -> Snapshot:
        """Inspect the functions. ``with_code`` also hashes their code, which ranks compare."""
        return _Inspection(self, with_code).run()


class _Inspection:
    """A breadth-first search that follows only the variables and attributes that code reads."""

    def __init__(self, code: UserCode, with_code: bool = False) -> None:
        self._contents, self._with_code = code.contents, with_code
        self._caches = 0  # a count that tells apart cached functions with the same name
        self._results: dict[tuple[str, int], Any] = {}
        self._queue: list[tuple[str, Any]] = []
        for function, arguments in code.functions:
            self._queue.extend([("the function", function), *arguments.items()])
        self._packages = {_package_of(function) for function, _ in code.functions} - {"datasets"}
        self._visited: dict[int, Any] = {}
        self._names = set(_SPECIAL_METHODS)
        self._owners: list[tuple[Any, set[str]]] = []  # each with the attributes already followed
        self._hashes: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        self._iterators: set[str] = set()
        self._rank_lookups: set[str] = set()

    def run(self) -> Snapshot:
        hashes = self._search(_MOST_VALUES)
        cached = {key: self._hash_apart(result) for key, result in self._results.items()}
        return Snapshot(hashes, self._iterators, self._rank_lookups, cached)

    def _hash_apart(self, result: Any) -> int:
        """Hash a cached result in a search of its own, which leaves the other hashes alone."""
        inspection = _Inspection(UserCode(contents=self._contents))
        inspection._packages, inspection._names = self._packages, set(self._names)
        inspection._queue.append(("", result))
        return _hash(sorted(inspection._search(_MOST_RESULT_VALUES).items()))

    def _search(self, room: int) -> dict[str, int]:
        while self._queue and room > 0:
            level, self._queue = self._queue[:room], []
            room -= len(level)
            for name, value in level:
                self._visit(name, value)
            items, self._queue = self._queue, []
            self._follow_attributes()
            self._queue += items
        return {name: hashed.intdigest() for name, hashed in self._hashes.items()}

    def _record(self, name: str, value: Any) -> None:
        self._hashes[name].update(ascii(value).encode())

    def _visit(self, name: str, value: Any) -> None:
        # None leaves no trace, so that loading a tokenizer on first use is not taken for state.
        if value is None or id(value) in _GLOBAL_GENERATORS:
            return
        if isinstance(value, _SCALARS + _QUANTITIES):
            self._record(name, hex(value) if isinstance(value, int) else value)
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            self._queue.extend((name, part) for part in self._parts(name, value))

    def _parts(self, name: str, value: Any) -> Sequence[Any]:
        """Record what can be said of an object itself, and return the values that it holds."""
        if self._contents and (contents := self._contents(value)) is not None:
            return [contents]
        if _CACHING.match(_module_of(type(value))) and not self._is_users(type(value)):
            return []
        if self._with_code and isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            code = getattr(value, "__code__", None)
            self._record(f"the code of {value.__qualname__}", code and _text_of(code))
        match value:
            case types.FunctionType():
                self._read_function(value)
            case _ if isinstance(value, _CACHED_FUNCTION):
                return self._read_cache(value)
            case itertools.count():
                self._record(name, value)
            case re.Pattern():
                # Alternatives that were joined from a set have another order in each process.
                self._record(name, sorted(value.pattern))
            case types.MethodType():
                return [value.__self__, value.__func__]
            case types.BuiltinMethodType() | types.MethodWrapperType():
                return [value.__self__]
            case functools.partial():
                self._queue.extend(value.keywords.items())
                return [value.func, *value.args]
            case random.SystemRandom():
                pass
            case random.Random():
                self._record(name, value.getstate())
            case np.random.Generator():
                return [value.bit_generator.state]
            case np.random.RandomState():
                return [value.get_state()]
            case torch.Generator():
                return [value.get_state()]
            case torch.Tensor():
                plain = (
                    type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
                )
                return (
                    [value.detach().contiguous().flatten().view(torch.uint8).numpy()]
                    if plain
                    else []
                )
            case np.memmap():
                self._record(name, value.shape)
            case np.ndarray() if value.dtype.hasobject:
                return [value.tolist()]
            case np.ndarray() | bytearray() | array.array():
                self._hashes[name].update(
                    np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
                )
            case _ if isinstance(value, _COLLECTIONS):
                return self._items(name, value)
            case _:
                return self._attributes(name, value)
        return []

    def _items(self, name: str, collection: Any) -> Sequence[Any]:
        # Copying is atomic, whereas iterating would fail if another thread added an item.
        items: list[Any] = list(
            dict.items(collection) if isinstance(collection, dict) else collection
        )
        self._record(name, len(items))
        if len(items) > _MOST_ITEMS:
            values = [value for _, value in items] if isinstance(collection, dict) else items
            self._record(name, hex(sum(value for value in values if isinstance(value, int))))
            self._record(name, min((v for v in values if isinstance(v, str)), default=""))
            items = (
                items[:: -(-len(items) // _MOST_ITEMS)] if isinstance(collection, Sequence) else []
            )
        elif isinstance(collection, dict):
            items = list(itertools.chain(*sorted(items, key=lambda pair: ascii(pair[0]))))
        elif not isinstance(collection, Sequence):
            items.sort(key=ascii)
        if set(map(type, items)) <= {int, float, str}:
            self._record(name, items)
            return []
        return items

    def _attributes(self, name: str, value: Any) -> Sequence[Any]:
        if isinstance(value, io.IOBase):
            if not value.closed and value.readable() and not value.writable():
                self._iterators.add(name)
            return []
        if isinstance(value, Iterator):
            self._iterators.add(name)
        if isinstance(value, type | types.ModuleType):
            if self._is_users(value):
                self._owners.append((value, set()))
            return []
        self._owners.append((value, set()))
        # A library's methods are not read, so any attribute may matter to them.
        modules = (_module_of(each) for each in type(value).__mro__ if not self._is_users(each))
        if all(_SETTINGS.match(module) or _CACHING.match(module) for module in modules):
            return []
        return [getattr(value, "__dict__", None) or None]

    def _read_cache(self, function: Any) -> Sequence[Any]:
        """Note the results of a cached function, which its callers may change."""
        if self._is_users(function) or indirect.returns_empty_container(function.__wrapped__):
            name = f"the result of {getattr(function, '__qualname__', 'a cached function')}"
            self._caches += 1
            for key, result in indirect.cached_results(function, _MOST_RESULTS):
                self._note_result((name, _hash((self._caches, key))), result, function.__wrapped__)
        return [vars(function)]

    def _note_result(self, key: tuple[str, int], result: Any, function: Any) -> None:
        if not indirect.returns_empty_container(function):
            self._results[key] = result
        elif result:  # so the result has been changed, even if this is the first look at it
            self._queue.append((key[0], result))

    def _read_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        names, rank_lookups = _names_read(code)
        self._names |= names
        self._rank_lookups |= rank_lookups
        positional = reversed(code.co_varnames[: code.co_argcount])
        variables = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        variables |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():  # which is a variable that has no value yet
                variables[name] = cell.cell_contents
        if self._is_users(function):
            scope = function.__globals__
            variables = {
                name: scope[name] for name in _globals_of(code) if name in scope
            } | variables
            for each in _with_nested(code):
                imported = indirect.imported_variables(_instructions(each), scope, self._follows)
                self._queue.extend((name, value) for name, value in imported if name in names)
        self._queue.extend((name, variables[name]) for name in sorted(names & variables.keys()))
        if vars(function):  # which can hold state, as in ``function.seen``
            self._owners.append((function, set()))

    def _follow_attributes(self) -> None:
        for owner, followed in self._owners:
            for name in sorted(self._names - followed):
                followed.add(name)
                self._queue.extend((name, value) for value in self._definitions(owner, name))

    def _definitions(self, owner: Any, name: str) -> Iterator[Any]:
        """Yield an attribute, and those of the classes that ``super()`` could reach."""
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        inherited = [vars(each)[name] for each in classes if name in vars(each)]
        for value in inherited:
            if isinstance(value, functools.cached_property):
                if not isinstance(owner, type) and name in getattr(owner, "__dict__", ()):
                    self._note_result((name, id(owner)), vars(owner)[name], value.func)
                return
        for value in inspect.getattr_static(owner, name, None), *inherited:
            if isinstance(value, types.MemberDescriptorType) and not isinstance(owner, type):
                value = getattr(owner, name, None)
            elif isinstance(value, property):
                value = value.fget
            elif isinstance(value, staticmethod | classmethod):
                value = value.__func__
            is_method = isinstance(value, types.FunctionType | types.WrapperDescriptorType)
            if not is_method or self._is_users(value):
                yield value

    def _follows(self, module: str) -> bool:
        """Report whether a module that a function imports is the user's, without importing it."""
        package = module.partition(".")[0]
        if _CACHING.match(module) or _SETTINGS.match(module):
            return False
        return package in self._packages or not _is_installed(package)

    def _is_users(self, definition: Any) -> bool:
        """Report whether a function, class or module is the user's, rather than a library's."""
        module = _module_of(definition)
        if _CACHING.match(module) and _is_installed(module):
            return False
        return module.partition(".")[0] in self._packages or not _is_installed(module)


def _hash(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())


def _text_of(constant: Any) -> Any:
    """Return what code does, without its file's path or the order of its sets."""
    if isinstance(constant, types.CodeType):
        return constant.co_code, constant.co_names, [_text_of(c) for c in constant.co_consts]
    return sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant


def _module_of(definition: Any) -> str:
    if isinstance(definition, types.ModuleType):
        return definition.__name__
    return str(getattr(definition, "__module__", None) or type(definition).__module__)


def _package_of(function: Any) -> str:
    """Return the package of a stream's function, which is the user's even if it is installed."""
    while isinstance(function, functools.partial):
        function = function.func
    package = _module_of(function).partition(".")[0]
    return "" if package in sys.stdlib_module_names else package


@functools.cache
def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "__main__":
        return False
    loaded = sys.modules.get(package)
    spec = getattr(loaded, "__spec__", None)
    if loaded is None and package.isidentifier():
        spec = importlib.util.find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or [])] if spec else []
    file = str(next(filter(None, [getattr(loaded, "__file__", None), *places]), ""))
    libraries = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
    return package in sys.stdlib_module_names or file.startswith(libraries) or "-packages" in file


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _globals_of(code: types.CodeType) -> set[str]:
    steps = (step for each in _with_nested(code) for step in _instructions(each))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=1024)
def _names_read(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Return the names whose values the code uses, and those of them that ask for the rank.

    Statistics cannot change any row, so ``log.append(x)``, ``count += 1`` and
    ``counts[key] += 1`` do not count as uses. Any pattern that is not recognized does.
    """
    uses: Counter[str] = Counter()
    rank_lookups = set()
    for each in _with_nested(code):
        steps = _instructions(each)
        for index, step in enumerate(steps):
            if step.opname == "LOAD_CONST":
                if isinstance(step.argval, str) and _RANK_VARIABLE.fullmatch(step.argval):
                    rank_lookups.add(step.argval)
                elif isinstance(step.argval, str) and step.argval.isidentifier():
                    uses[step.argval] += 1  # as in ``getattr(self, "seen")``
            elif step.opname.startswith("STORE_") and _ends_update(
                steps[max(index - 2, 0) : index]
            ):
                uses[step.argval] -= 1
            elif "LOAD_" in step.opname and step.opname != "LOAD_CLOSURE":
                *earlier, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
                uses.update(
                    earlier
                    if _only_records(steps[index + 1 : index + _LONGEST_CALL])
                    else [*earlier, last]
                )
    names = {name for name, count in uses.items() if count > 0 and isinstance(name, str)}
    return names, rank_lookups | (names & _RANK_NAMES)


def _ends_update(before: list[dis.Instruction]) -> bool:
    """Report whether the instructions before a store are the end of ``+=`` or its like."""
    steps = [step for step in before if step.opname not in ("SWAP", "ROT_TWO")]
    return any(
        step.opname.startswith("INPLACE_") or (step.opname == "BINARY_OP" and "=" in step.argrepr)
        for step in steps[-1:]
    )


def _only_records(after: list[dis.Instruction]) -> bool:
    """Report whether the instructions after a load only add to the value that was loaded."""
    names = [step.opname for step in after[:3]]
    if names[:1] in (["LOAD_METHOD"], ["LOAD_ATTR"]):
        method = after[0].argval
        return method in _RECORDING_METHODS or (method in _ADDING_METHODS and _is_statement(after))
    # An update of an item loads the key, and then duplicates both the container and the key.
    duplicates = names[1:] == ["COPY", "COPY"] or names[1:2] == ["DUP_TOP_TWO"]
    return duplicates and names[0].startswith("LOAD_")


def _is_statement(call: list[dis.Instruction]) -> bool:
    """Report whether the result of the method call that the instructions begin with is unused."""
    depth = 0
    for step, following in itertools.pairwise(call):
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname.startswith("CALL") and depth <= 0:
            return following.opname == "POP_TOP"
    return False

"""Takes a Hugging Face ``IterableDataset`` apart into sources, shards and functions.

Its own ``shard`` and ``state_dict`` will not do. The first changes which rows ``skip``, ``take``
and a mixture yield, and the second loses the shuffle buffer. So this reads the tree of iterables
behind it, which is private. Any subtree that is not known to divide exactly is one shard.
"""

import copy
import itertools
import math
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import datasets
import datasets.iterable_dataset as hf
import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import pyarrow as pa
from datasets.packaged_modules.generator.generator import Generator

from lockstep._data.rows.read import UNDERSTOOD
from lockstep._data.streams.definition import builder_of, describe_step, options_of
from lockstep._data.streams.identity import Identity, identify
from lockstep._data.streams.shards import (
    NO_ROW,
    Block,
    Definition,
    Functions,
    Iterated,
    Mark,
    Shard,
    Source,
    Store,
    Stream,
    copy_row,
)
from lockstep._data.streams.usercode import UserCode

Node = Any

_BLOCK = 1000  # at least; each costs about a millisecond to set up

_LEAVES = {"ExamplesIterable", "ArrowExamplesIterable"}
_MIXTURES = {
    "CyclingMultiSourcesExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
}
_MAPS = {"MappedExamplesIterable", "FilteredExamplesIterable"}
_CASTS = {"FormattedExamplesIterable", "RebatchedArrowExamplesIterable", "SelectColumnsIterable"}
_CONCATENATION = "VerticallyConcatenatedMultiSourcesExamplesIterable"
_SHUFFLE, _SHUFFLE_OF_SHARDS = "BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"
_REPEAT = "RepeatExamplesIterable"


def take_apart(dataset: Any, ranks: int, alone: bool) -> Stream:
    """Return the whole stream, even if ``split_dataset_by_node`` divided it among ``ranks``."""
    if dataset._starting_state_dict:
        raise ValueError(
            "the stream was given a state of its own, but the loader keeps the position\n"
            "hint: save and load the loader's state_dict in its place"
        )
    root = dataset._ex_iterable
    nodes = list(_walk(root))
    stream = _divide(dataset, ranks, alone)
    code = _code_of(nodes)
    selectors = replace(code, functions=[*code.functions, *_readers_of(nodes)])
    return replace(stream, code=code, selectors=selectors, definition=_definition(nodes))


def _divide(dataset: Any, ranks: int, alone: bool) -> Stream:
    root, split = dataset._ex_iterable, dataset._distributed
    above, node, repeats = _descend(root)
    seeded = [each for each in _walk(root) if hasattr(each, "generator")]
    by_node = any(not getattr(each, "split_when_sharding", True) for each in _walk(root))
    split = split if split and (split.world_size != ranks or by_node) else None
    if split and alone:
        raise ValueError(
            "the stream is already divided, and the other ranks cannot be reached\n"
            "hint: pass the whole stream, or process_group in place of num_replicas and rank"
        )
    if split or _depends_on_reader(root):
        how = {"info": dataset.info, "formatting": dataset._formatting, "distributed": split}
        store = _Subtree("the stream", root, token_per_repo_id=dataset._token_per_repo_id, **how)
        shard = Shard("the stream", store, Functions(), _BLOCK, _identity_of_all(root))
        source = Source([shard], code=_code_of(_walk(root)))
        share = (split.rank, split.world_size) if split else None
        return Stream([source], seeds=tuple(map(_seed, seeded)), share=share)

    if _kind(node) not in _MIXTURES or _depends_on_reader(node):
        source = _source(dataset, above, node, [], "", repeats)
        return Stream([source], seeds=tuple(map(_seed, seeded)))
    seeds = tuple(_seed(each) for each in seeded if each is not node)  # the mixer draws none
    weights = getattr(node, "probabilities", None)
    weights = [1] * len(node.ex_iterables) if weights is None else weights
    sources, total = [], sum(weights)
    for number, (child, weight) in enumerate(zip(node.ex_iterables, weights, strict=True)):
        below, base, laps = _descend(child)
        source = _source(dataset, below, base, above, f" of source {number}", laps)
        sources.append(replace(source, weight=float(weight / total)))
    return Stream(sources, node.stopping_strategy, repeats, seeds)


def _kind(node: Node) -> str:
    return type(node).__name__


def _children(node: Node) -> list[Node]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else getattr(node, "ex_iterables", [])


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for child in _children(node):
        yield from _walk(child)


def _seed(node: Node) -> int:
    return int(copy.deepcopy(node.generator).integers(2**63))


def _is_blockwise(node: Node) -> bool:
    """Report whether a node can be given any block of rows, without regard to the others."""
    if getattr(node, "drop_last_batch", False):
        return False
    if _kind(node) in _MAPS:
        accumulates = getattr(node, "is_batch_accumulate_arrow_table_function", False)
        takes_all = node.batched and (node.batch_size or 0) <= 0
        return not (node.with_indices or accumulates or takes_all)
    return _kind(node) in {*_CASTS, _SHUFFLE, _SHUFFLE_OF_SHARDS}


def _depends_on_reader(node: Node, in_order: bool = False) -> bool:
    """Report whether a node gives other rows when it is read as tables than one by one.

    A shuffle has another order each way, which matters beneath ``skip`` and its like. A map of
    plain rows always reads one by one, so such a node must be left whole up to one of those.
    """
    if _kind(node) in _MAPS and not node.iter_arrow:
        return False
    if _kind(node) == _SHUFFLE and in_order and node.iter_arrow:
        return True
    divides = _is_blockwise(node) or _kind(node) in {_REPEAT, _CONCATENATION, *_MIXTURES}
    return any(_depends_on_reader(child, in_order or not divides) for child in _children(node))


def _descend(node: Node) -> tuple[list[Node], Node, int | None]:
    """Return the blockwise nodes, innermost first, what is beneath them, and its repeats."""
    nodes: list[Node] = []
    repeats: int | None = 1
    while (_is_blockwise(node) or _kind(node) == _REPEAT) and not _depends_on_reader(node):
        if _kind(node) != _REPEAT:
            nodes.insert(0, node)
        elif repeats is not None:
            repeats = None if node.num_times is None else repeats * max(node.num_times, 0)
        node = node.ex_iterable
    return nodes, node, repeats


def _source(
    dataset: Any, below: list[Node], base: Node, above: list[Node], of: str, repeats: int | None
) -> Source:
    """Return a source, given the nodes ``below`` and ``above`` the place of the mixture."""
    stores = _stores(base)
    shuffles = [n for n in [*below, *above, *_walk(base)] if _kind(n) == _SHUFFLE]
    widths = [n.max_input_shards for n in below + above if _kind(n) == _SHUFFLE_OF_SHARDS]
    width = min(max(widths, default=1), len(stores))

    # The mixture's draws are counted just before the first node that can change their number.
    same = len(list(itertools.takewhile(_keeps_count, above)))
    shards: list[Shard] = []
    for own, leaf, index, identity in stores:
        file = _file_name(leaf, index, identity)
        name = f"shard {len(shards)}{of} ({file})" if file else f"shard {len(shards)}{of}"
        pipeline = _Pipeline(dataset, own + below + above[:same], above[same:])
        store = _store(name, leaf, index)
        shards.append(Shard(name, store, pipeline, pipeline.block_size(width), identity))
    code = _code_of([*_walk(base), *below, *above])
    return Source(shards, repeats=repeats, shuffled_shards=width if shuffles else 0, code=code)


def _keeps_count(node: Node) -> bool:
    return _kind(node) not in _MAPS or (
        _kind(node) == "MappedExamplesIterable" and not node.batched
    )


def _stores(node: Node) -> list[tuple[list[Node], Node, int | None, Identity]]:
    """Return each shard's own blockwise nodes, its leaf, its number in that, and its identity."""
    if _kind(node) in _LEAVES:
        return [([], node, *numbered) for numbered in enumerate(_identities(node))]
    if _kind(node) == _CONCATENATION and not _depends_on_reader(node):
        children = [_descend(child) for child in node.ex_iterables]
        if all(repeats == 1 for _, _, repeats in children):
            return [
                (own + nodes, leaf, index, identity)
                for nodes, base, _ in children
                for own, leaf, index, identity in _stores(base)
            ]
    return [([], node, None, _identity_of_all(node))]


def _lists(leaf: Node) -> dict[str, list[Any]]:
    """Return the arguments of a leaf's generator that have an entry for each shard."""
    return {name: v for name, v in leaf.kwargs.items() if isinstance(v, list) and v}


def _one_shard(leaf: Node, index: int) -> Node:
    """Do as ``shard_data_sources``, which takes time in proportion to the number of shards."""
    shard = copy.copy(leaf)
    shard.kwargs = leaf.kwargs | {name: [v[index]] for name, v in _lists(leaf).items()}
    shard._state_dict = None
    return shard


def _identities(leaf: Node) -> list[Identity]:
    lists = _lists(leaf).values()
    return identify([[v[index] for v in lists] for index in range(leaf.num_shards)], _describe)


def _identity_of_all(node: Node) -> Identity:
    leaves = (each for each in _walk(node) if _kind(each) in _LEAVES)
    return Identity.of_all([identity for leaf in leaves for identity in _identities(leaf)])


def _describe(shard: Any) -> tuple[Any, Any] | None:
    """Return the content and the origin of a shard that ``to_iterable_dataset`` made."""
    if not isinstance(shard, datasets.Dataset):
        return None
    rows = datasets.formatting.query_table(shard._data, _three_rows(len(shard)), shard._indices)
    return (len(shard), rows.to_pydict()), shard._fingerprint


def _three_rows(count: int) -> list[int]:
    return [0, count // 2, count - 1] if count else []


def _file_name(leaf: Node, index: int | None, identity: Identity) -> str:
    entries = [] if index is None else [values[index] for values in _lists(leaf).values()]
    name = posixpath.basename(next((entry for entry in entries if isinstance(entry, str)), ""))
    return name and posixpath.join(posixpath.dirname(identity.file), name[:100])


def _code_of(nodes: Iterable[Node]) -> UserCode:
    functions: dict[int, tuple[Any, dict[str, Any]]] = {}
    for node in nodes:
        if _kind(node) in _MAPS:
            functions[id(node)] = getattr(node, "mask_function", node.function), node.fn_kwargs
        elif _kind(node) == "ExamplesIterable":
            builder = getattr(node.generate_examples_fn, "__self__", None)
            if builder is None or isinstance(builder, Generator):
                function = builder.config.generator if builder else node.generate_examples_fn
                lists = _lists(node)
                shared = {name: v for name, v in node.kwargs.items() if name not in lists}
                functions[id(node)] = function, shared
    return UserCode(list(functions.values()), _contents)


def _readers_of(nodes: Iterable[Node]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the methods of the user's own builders, and functions such as CSV's ``skiprows``."""
    for node in nodes:
        yield from ((option, {}) for option in options_of(node).values() if callable(option))
        if (builder := builder_of(node)) and not type(builder).__module__.startswith("datasets."):
            yield getattr(node, "generate_tables_fn", None) or node.generate_examples_fn, {}


def _definition(nodes: Iterable[Node]) -> Definition:
    steps = []
    for node in nodes:
        settings = describe_step(node)
        if (builder := builder_of(node)) and not isinstance(builder, Generator):
            lists = _lists(node)
            shared = {name: value for name, value in node.kwargs.items() if name not in lists}
            settings["the builder's gen_kwargs"] = identify([[shared]], _describe)[0].origin
        steps.append((f"{_kind(node)} of {len(_children(node))}", settings))
    return steps


def _contents(value: Any) -> Any:
    """Return what decides the rows of a dataset that one of the user's functions refers to."""
    if isinstance(value, datasets.Dataset):
        return value._fingerprint
    if isinstance(value, pa.Table | pd.DataFrame):
        return len(value), str(value.take(_three_rows(len(value))) if len(value) else "")
    if not isinstance(value, hf.IterableDataset):
        return None
    nodes = list(_walk(value._ex_iterable))
    lists = [_lists(node) for node in nodes if _kind(node) in _LEAVES]
    return repr(value._distributed), lists, repr(_definition(nodes)), _code_of(nodes).functions


def _store(name: str, leaf: Node, index: int | None) -> Store:
    if index is None:
        return _Subtree(name, leaf)
    return _Tables(leaf, index) if leaf.iter_arrow else _Generated(name, leaf, index)


@dataclass(frozen=True)
class _Tables:
    """A shard of Arrow tables. Seeking decodes those before the mark, but makes no rows of them."""

    leaf: Node
    index: int

    def blocks(self, size: int, start: Mark, epoch: int) -> Iterator[tuple[Block, None]]:
        skip = start.stored
        held: list[Any] = []
        for _, table in _one_shard(self.leaf, self.index).iter_arrow():
            table, skip = table[skip:], max(skip - len(table), 0)
            while len(table):
                room = size - sum(map(len, held))
                held.append(table[:room])
                table = table[room:]
                if len(held[-1]) == room:
                    yield pa.concat_tables(held, promote_options="permissive"), None
                    held = []
        if held:
            yield pa.concat_tables(held, promote_options="permissive"), None


class _Generated(Iterated):
    def __init__(self, name: str, leaf: Node, index: int) -> None:
        super().__init__(name, can_seek=False)
        self._leaf, self._index = leaf, index

    def _open(self, state: Any, epoch: int) -> tuple[Any, Iterator[Any]]:
        return None, (row for _, row in _one_shard(self._leaf, self._index))


class _Subtree(Iterated):
    """Rows whose order matters, read just as ``datasets`` would in the first epoch.

    Its later epochs shuffle anew beneath ``skip``, which lets held-out rows in.
    """

    def __init__(self, name: str, node: Node, **arguments: Any) -> None:
        super().__init__(name, can_seek=all(_kind(each) != _SHUFFLE for each in _walk(node)))
        self._node, self._arguments = node, arguments

    def _open(self, state: Any, epoch: int) -> tuple[Any, Iterator[Any]]:
        dataset = hf.IterableDataset(_copy_tree(self._node), **self._arguments)
        if state is not None:
            dataset.load_state_dict(state)
        return dataset, iter(dataset)


def _copy_tree(node: Node) -> Node:
    """Nodes hold their position, and are shared with the user's other streams."""
    node = copy.copy(node)
    if hasattr(node, "ex_iterable"):
        node.ex_iterable = _copy_tree(node.ex_iterable)
    elif hasattr(node, "ex_iterables"):
        node.ex_iterables = [_copy_tree(child) for child in node.ex_iterables]
    return node


@dataclass(frozen=True)
class _Pipeline(Functions):
    """Runs copies of the user's nodes on a block. What ``lower`` yields counts as draws."""

    dataset: Any
    lower: list[Node]
    upper: list[Node]

    @property
    def shuffles(self) -> bool:
        return any(_kind(node) == _SHUFFLE for node in self.lower + self.upper)

    def block_size(self, open_shards: int) -> int:
        """Return whole batches, enough for the open shards together to fill any shuffle buffer."""
        nodes = self.lower + self.upper
        batch = max((n.batch_size for n in nodes if _kind(n) in _MAPS and n.batched), default=1)
        buffers = [n.buffer_size / open_shards for n in nodes if _kind(n) == _SHUFFLE]
        return int(math.ceil(max([_BLOCK, *buffers]) / batch) * batch)

    def apply(self, block: Block, salt: Sequence[int]) -> Iterator[tuple[Any, float]]:
        if isinstance(block, pa.Table):
            base = hf.ArrowExamplesIterable(lambda: [(0, block)], {})
        else:
            base = hf.ExamplesIterable(lambda: enumerate(block), {})
        lower = _stack(base, self.lower, salt)
        if not self.upper:
            yield from zip(self._finish(lower), itertools.count(1))
            return

        draws = shared = 0

        def counted() -> Iterator[Any]:
            nonlocal draws
            for row in lower:
                draws += 1
                yield row

        rows = self._finish(_stack(hf.ExamplesIterable(counted, {}), self.upper, salt))
        for drawn, group in itertools.groupby(rows, lambda _: draws):
            burst = list(group)  # whose rows share the draws that were taken for them
            for number, row in enumerate(burst, 1):
                yield row, shared + (drawn - shared) * number / len(burst)
            shared = drawn
        yield NO_ROW, draws

    def _finish(self, node: Node) -> Iterator[Any]:
        """Yield rows with the features and the format of the user's dataset."""
        dataset: Any = object.__new__(type(self.dataset))  # the constructor maps shared memory
        vars(dataset).update(vars(self.dataset), _ex_iterable=node, _distributed=None, _epoch=0)
        features = dataset.features
        if not (node.iter_arrow and features) or dataset._formatting or _needs_decoding(features):
            return map(copy_row, dataset)
        tables = dataset._prepare_ex_iterable_for_iteration(batch_size=_BLOCK).iter_arrow()
        return (row for _, table in tables for row in _rows_of(table))


def _needs_decoding(features: Any) -> bool:
    return any(features._column_requires_decoding.values())


def _rows_of(table: Any) -> Iterator[dict[str, Any]]:
    """Yield rows whose tokens are arrays, since making lists of them takes most of the time."""
    for batch in table.to_batches():
        names = batch.schema.names
        columns = (
            _arrays(batch[name]) if name in UNDERSTOOD else batch[name].to_pylist()
            for name in names
        )
        for values in zip(*columns, strict=True):
            yield dict(zip(names, values, strict=True))


def _arrays(column: Any) -> list[Any]:
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if not (is_list and pa.types.is_integer(column.type.value_type)) or column.null_count:
        return list(column.to_pylist())
    flat, offsets = column.flatten(), column.offsets.to_numpy()
    if flat.null_count:
        return list(column.to_pylist())
    values = flat.to_numpy().astype(np.int64)
    return [values[a:b] for a, b in itertools.pairwise((offsets - offsets[0]).tolist())]


def _stack(base: Node, nodes: list[Node], salt: Sequence[int]) -> Node:
    for node in nodes:
        if _kind(node) == _SHUFFLE_OF_SHARDS:
            continue
        node = copy.copy(node)
        node.ex_iterable, node._state_dict, node._owned_loops_and_tasks = base, None, []
        if _kind(node) == _SHUFFLE:
            node.generator = np.random.default_rng([_seed(node), *salt])
        base = node
    return base

"""Translates the private tree behind an ``IterableDataset`` into plain descriptions of its steps.

A node of a known class must have every attribute that its description needs, or ``UpstreamChanged``
is raised. A node of any other class becomes an ``Unknown`` step, of which nothing is assumed.
"""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import datasets
import datasets.iterable_dataset as hf
import numpy as np
from datasets.packaged_modules.generator.generator import Generator

from lockstep._upstream import require

# A function, and the keyword arguments that the stream passes to it.
Call = tuple[Any, dict[str, Any]]

# Before release 5, a stream gave its shuffles new generators whenever it was iterated.
SHUFFLES_KEEP_THEIR_SEEDS = int(datasets.__version__.partition(".")[0]) >= 5

# These attributes of a node are described elsewhere, or cannot change which rows the node yields.
_NOT_SETTINGS = {
    *("ex_iterable", "ex_iterables", "kwargs", "fn_kwargs", "generator", "formatting"),
    *("token_per_repo_id", "decoding_pool", "max_num_running_async_map_functions_in_parallel"),
}
# The same holds for these arguments of ``load_dataset``. Each machine may have its own directory.
_NOT_OPTIONS = {"data_dir", "data_files", "features", "generator", "gen_kwargs"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One operation of a stream. The subclass says which.

    Attributes:
        node: The node of datasets' tree. Only this package may look inside the node.
        name: A word for the operation that an error can show, such as "skip".
        inputs: The steps whose rows this step reads.
        has_tables: Whether the step can yield Arrow tables as well as single rows.
        settings: The step's other arguments, by name.
        seeds: A number for each random generator of the step. Equal generators give equal numbers.
        functions: The user's functions that make, change or filter the step's rows.
        drops_last_batch: Whether the step leaves out a last batch that is not full.
    """

    node: Any
    name: str
    inputs: Sequence["Step"]
    has_tables: bool
    settings: Mapping[str, Any]
    seeds: Sequence[int] = ()
    functions: Sequence[Call] = ()
    drops_last_batch: bool = False

    def walk(self) -> Iterator["Step"]:
        """Yield this step, and then every step that it reads from, directly or not."""
        yield self
        for step in self.inputs:
            yield from step.walk()


@dataclass(frozen=True, eq=False, kw_only=True)
class Read(Step):
    """Reads stored rows from files, from memory or from a generator.

    Attributes:
        shard_count: The number of shards, each of which can be read without the others.
        shard_arguments: The arguments of the reading function that have an entry for each shard.
        builder_arguments: The other arguments, if a ``DatasetBuilder`` reads the rows.
        options: The arguments of ``load_dataset`` that say how to read the files.
        own_reader: The method that reads the rows, if the user wrote the builder.
    """

    shard_count: int
    shard_arguments: Mapping[str, list[Any]]
    builder_arguments: Mapping[str, Any] | None
    options: Mapping[str, Any]
    own_reader: Any

    def arguments_of(self, shard: int) -> list[Any]:
        """Return the arguments that only one shard is read with, such as the path of its file."""
        return [values[shard] for values in self.shard_arguments.values()]


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Step):
    """A ``map`` or a ``filter``. datasets also removes and renames columns with a ``map``.

    Attributes:
        is_filter: Whether the step is a ``filter``.
        batch_size: The rows in each call of a batched function, or None if it is not batched.
            The value is 0 for a function that gets all rows in one call.
        with_indices: Whether the function is told the index of each row.
        column_changes: If the step only removes or renames columns, a mapping from each of those
            columns to its new name, or to None for a removed column. Otherwise None.
    """

    is_filter: bool
    batch_size: int | None
    with_indices: bool
    column_changes: Mapping[str, str | None] | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Cast(Step):
    """Casts rows to ``features`` unless those are None, and may convert rows to a format."""

    features: Any
    has_format: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Rebatch(Step):
    """Regroups Arrow tables into tables of ``batch_size`` rows."""

    batch_size: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectColumns(Step):
    """A ``select_columns``."""

    columns: Sequence[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Shuffle(Step):
    """The part of ``shuffle`` that shuffles rows in a buffer."""

    buffer_size: int


@dataclass(frozen=True, eq=False, kw_only=True)
class InterleaveShards(Step):
    """The part of ``shuffle`` that reads from up to ``open_shards`` shards in turn."""

    open_shards: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Repeat(Step):
    """A ``repeat``, which has no end if ``times`` is None."""

    times: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Concatenate(Step):
    """Yields the rows of one input after another."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixture(Step):
    """An ``interleave_datasets``, with a weight for each input."""

    weights: Sequence[float]
    stopping_strategy: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class SkipOrTake(Step):
    """A ``skip`` or a ``take``.

    Attributes:
        follows_split: Whether the step was added after ``split_dataset_by_node``, and so counts
            the rows of one rank.
    """

    follows_split: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Ordered(Step):
    """Another step that needs its inputs whole and in order, such as a join of columns."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Unknown(Step):
    """A step of a class that this file does not know. The step may do anything with its inputs."""


@dataclass(frozen=True)
class Description:
    """A whole stream.

    Attributes:
        dataset: The user's ``IterableDataset``.
        last_step: The step that yields the stream's rows.
        split: The rank and the world size that ``split_dataset_by_node`` was given, if any.
        has_loaded_state: Whether the user has called the stream's own ``load_state_dict``.
        has_plain_features: Whether the stream's features are known, and its rows are neither
            decoded, as images are, nor converted by ``with_format``.
    """

    dataset: Any = field(repr=False)
    last_step: Step
    split: tuple[int, int] | None
    has_loaded_state: bool
    has_plain_features: bool


def describe(dataset: Any) -> Description:
    """Describe an ``IterableDataset``.

    Raises:
        UpstreamChanged: The installed datasets lacks a private name that is needed to read it.
    """
    require(dataset, "_ex_iterable", "_distributed", "_formatting", "_starting_state_dict")
    require(dataset, "_epoch", "_token_per_repo_id", "_prepare_ex_iterable_for_iteration")
    require(hf, "_BaseExamplesIterable", "ExamplesIterable", "ArrowExamplesIterable")
    split = None
    if dataset._distributed:
        require(dataset._distributed, "rank", "world_size")
        split = dataset._distributed.rank, dataset._distributed.world_size
    features = dataset.features
    return Description(
        dataset,
        _describe_node(dataset._ex_iterable),
        split,
        has_loaded_state=bool(dataset._starting_state_dict),
        has_plain_features=bool(features) and not (dataset._formatting or _decodes(features)),
    )


def _decodes(features: Any) -> bool:
    require(features, "_column_requires_decoding")
    return any(features._column_requires_decoding.values())


def input_attributes(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield each attribute that holds a node's inputs, with the node or list of nodes in it."""
    for name, value in vars(node).items():
        nodes = value if isinstance(value, list | tuple) else [value]
        is_position = name == "_interleaved"  # InterleaveShards keeps its open shards here
        if nodes and isinstance(nodes[0], hf._BaseExamplesIterable) and not is_position:
            yield name, value


def _describe_node(node: Any) -> Step:
    require(node, "iter_arrow")
    kind = type(node).__name__ if type(node).__module__ == hf.__name__ else None
    if kind:
        require(node, "_state_dict")  # which is cleared to send a copy of the node to its start
    holders = dict(input_attributes(node))
    inputs = [
        each
        for value in holders.values()
        for each in (value if isinstance(value, list | tuple) else [value])
    ]
    public = {k: v for k, v in vars(node).items() if not (k.startswith("_") or k in holders)}
    common: dict[str, Any] = {
        "node": node,
        "name": type(node).__name__.removesuffix("ExamplesIterable").lower() or "source",
        "inputs": [_describe_node(each) for each in inputs],
        "has_tables": bool(node.iter_arrow),
        "settings": {name: value for name, value in public.items() if name not in _NOT_SETTINGS},
    }

    match kind:
        case "ExamplesIterable" | "ArrowExamplesIterable":
            return _describe_read(node, common)
        case "MappedExamplesIterable" | "FilteredExamplesIterable":
            return _describe_map(node, common, is_filter=kind == "FilteredExamplesIterable")
        case "FormattedExamplesIterable":
            require(node, "ex_iterable", "features", "formatting")
            return Cast(**common, features=node.features, has_format=bool(node.formatting))
        case "RebatchedArrowExamplesIterable":
            require(node, "ex_iterable", "batch_size", "drop_last_batch")
            common["drops_last_batch"] = node.drop_last_batch
            return Rebatch(**common, batch_size=node.batch_size)
        case "SelectColumnsIterable":
            require(node, "ex_iterable", "column_names")
            return SelectColumns(**common, columns=node.column_names)
        case "BufferShuffledExamplesIterable":
            require(node, "ex_iterable", "buffer_size", "generator")
            return Shuffle(**common, seeds=[_seed(node.generator)], buffer_size=node.buffer_size)
        case "InterleavedShardsExamplesIterable":
            require(node, "ex_iterable", "max_input_shards")
            return InterleaveShards(**common, open_shards=node.max_input_shards)
        case "RepeatExamplesIterable":
            require(node, "ex_iterable", "num_times")
            return Repeat(**common, times=node.num_times)
        case "VerticallyConcatenatedMultiSourcesExamplesIterable":
            require(node, "ex_iterables")
            return Concatenate(**common)
        case "CyclingMultiSourcesExamplesIterable":
            return _describe_mixture(node, common, probabilities=None)
        case "RandomlyCyclingMultiSourcesExamplesIterable":
            require(node, "probabilities", "generator")
            common["seeds"] = [_seed(node.generator)]
            return _describe_mixture(node, common, node.probabilities)
        case "SkipExamplesIterable" | "TakeExamplesIterable":
            require(node, "ex_iterable", "n", "split_when_sharding")
            return SkipOrTake(**common, follows_split=not node.split_when_sharding)
        case "StepExamplesIterable" | "HorizontallyConcatenatedMultiSourcesExamplesIterable":
            return Ordered(**common)
    return _describe_unknown(public, common)


def _describe_read(node: Any, common: dict[str, Any]) -> Read:
    attribute = "generate_tables_fn" if node.iter_arrow else "generate_examples_fn"
    require(node, attribute, "kwargs", "num_shards")
    read = getattr(node, attribute)
    builder = getattr(read, "__self__", None)  # None if ``read`` is a plain function
    per_shard = {name: v for name, v in node.kwargs.items() if isinstance(v, list) and v}
    shared = {name: value for name, value in node.kwargs.items() if name not in per_shard}

    if isinstance(builder, Generator):
        require(builder.config, "generator")
        common["functions"] = [(builder.config.generator, shared)]
    elif builder is None and not node.iter_arrow:
        common["functions"] = [(read, shared)]
    options = vars(builder.config) if isinstance(builder, datasets.DatasetBuilder) else {}
    is_own = builder is not None and not type(builder).__module__.startswith("datasets.")
    return Read(
        **common,
        shard_count=node.num_shards,
        shard_arguments=per_shard,
        builder_arguments=None if builder is None or isinstance(builder, Generator) else shared,
        options={name: value for name, value in options.items() if name not in _NOT_OPTIONS},
        own_reader=read if is_own else None,
    )


def _describe_map(node: Any, common: dict[str, Any], is_filter: bool) -> Map:
    require(node, "ex_iterable", "function", "fn_kwargs", "batched", "batch_size", "with_indices")
    require(node, "drop_last_batch", "remove_columns", "formatting", "_owned_loops_and_tasks")
    if is_filter:
        require(node, "mask_function")
    return Map(
        **common,
        functions=[(node.mask_function if is_filter else node.function, node.fn_kwargs)],
        drops_last_batch=node.drop_last_batch,
        is_filter=is_filter,
        batch_size=max(node.batch_size or 0, 0) if node.batched else None,
        with_indices=node.with_indices,
        column_changes=_column_changes(node),
    )


def _column_changes(node: Any) -> dict[str, str | None] | None:
    require(hf, "identity_func", "_rename_columns_fn")
    require(node, "input_columns", "features")
    function = node.function
    if node.batched or node.formatting or node.input_columns or node.fn_kwargs or node.features:
        return None
    if function is hf.identity_func:
        return dict.fromkeys(node.remove_columns or ())
    if isinstance(function, functools.partial) and function.func is hf._rename_columns_fn:
        return dict(function.keywords["column_mapping"])
    return None


def _describe_mixture(node: Any, common: dict[str, Any], probabilities: Any) -> Mixture:
    require(node, "ex_iterables", "stopping_strategy")
    weights = [1] * len(node.ex_iterables) if probabilities is None else list(probabilities)
    return Mixture(**common, weights=weights, stopping_strategy=node.stopping_strategy)


def _describe_unknown(attributes: Mapping[str, Any], common: dict[str, Any]) -> Unknown:
    """Count every attribute as something that could decide the rows, so that ranks compare it."""
    generators = {k: v for k, v in attributes.items() if isinstance(v, np.random.Generator)}
    common["settings"] = {k: v for k, v in attributes.items() if k not in generators}
    return Unknown(
        **common,
        seeds=[_seed(generator) for generator in generators.values()],
        functions=[(value, {}) for value in attributes.values() if callable(value)],
    )


def _seed(generator: np.random.Generator) -> int:
    return int(copy.deepcopy(generator).integers(2**63))

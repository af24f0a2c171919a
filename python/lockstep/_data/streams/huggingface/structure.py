"""Finds the components of a stream, their shards, and the steps that can run on single blocks.

A step is *blockwise* if it gives the right rows when it is run on each block separately, as a
``map`` or a ``filter`` does. Any other step, such as ``skip``, counts as one shard together with
all the steps that it reads from. datasets itself then reads that shard from start to end.
"""

import itertools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lockstep._data.streams.huggingface import definition
from lockstep._data.streams.huggingface.functions import MIN_BLOCK_ROWS, StepFunctions
from lockstep._data.streams.huggingface.identities import combined_identity, shard_identities
from lockstep._data.streams.huggingface.stores import (
    GeneratorStore,
    SequentialStore,
    SlicedTableStore,
    TableStore,
)
from lockstep._data.streams.identity import Identity
from lockstep._data.streams.shards import Component, Functions, Shard, Store, Stream
from lockstep._errors import InputError
from lockstep._upstream.datasets import steps
from lockstep._upstream.datasets.steps import Description, Step

_LONGEST_FILE_NAME = 100  # characters of a file's name that a shard's name shows


def take_apart(dataset: Any, ranks: int, alone: bool) -> Stream:
    """Return the whole stream, even if ``split_dataset_by_node`` has divided it among the ranks.

    Args:
        dataset: The user's stream.
        ranks: The number of ranks. A split among any other number of ranks is kept.
        alone: Whether there are other ranks which this rank cannot reach.
    """
    description = steps.describe(dataset)
    if description.has_loaded_state:
        raise InputError(
            "the stream was given a state of its own, but the loader keeps the position",
            "save and load the loader's state_dict in its place",
        )
    keeps_split = _must_keep_split(description, ranks)
    if keeps_split and alone:
        raise InputError(
            "the stream is already divided, and the other ranks cannot be reached",
            "pass the whole stream, or process_group in place of num_replicas and rank",
            ["process_group", "num_replicas", "rank"],
        )
    if keeps_split or _differs_as_tables(description.last_step):
        stream = _as_one_shard(description, keeps_split)
    else:
        stream = _as_components(description)
    all_steps = list(description.last_step.walk())
    return replace(
        stream,
        code=definition.user_code(all_steps),
        code_with_readers=definition.user_code(all_steps, with_readers=True),
        definition=definition.describe_steps(all_steps),
    )


def _must_keep_split(description: Description, ranks: int) -> bool:
    """Report whether the stream has a split by node that cannot be undone."""
    if description.split is None:
        return False
    _, world_size = description.split
    return world_size != ranks or any(
        (isinstance(step, steps.SkipOrTake) and step.follows_split)
        or (isinstance(step, steps.Unknown) and step.inputs)
        for step in description.last_step.walk()
    )


def _as_one_shard(description: Description, keeps_split: bool) -> Stream:
    name, last = "the stream", description.last_step
    store = SequentialStore.of_stream(name, description, keeps_split)
    shard = Shard(name, store, Functions(), MIN_BLOCK_ROWS, combined_identity(last))
    component = Component([shard], code=definition.user_code(last.walk()))
    return Stream([component], seeds=_seeds(last), split=description.split if keeps_split else None)


def _as_components(description: Description) -> Stream:
    last = description.last_step
    outer = _blockwise_tail(last)
    mixture = outer.base
    if not isinstance(mixture, steps.Mixture) or _differs_as_tables(mixture):
        return Stream([_component(description, outer, [], "")], seeds=_seeds(last))

    components, total = [], sum(mixture.weights)
    for number, (step, weight) in enumerate(zip(mixture.inputs, mixture.weights, strict=True)):
        tail = _blockwise_tail(step)
        component = _component(description, tail, outer.steps, f" of component {number}")
        components.append(replace(component, weight=float(weight / total)))
    # Lockstep mixes in exact proportions, so the seed of the mixture itself has no effect.
    seeds = _seeds(last, without=mixture)
    return Stream(components, mixture.stopping_strategy, outer.repeats, seeds)


def _seeds(last: Step, without: Step | None = None) -> tuple[int, ...]:
    return tuple(seed for step in last.walk() if step is not without for seed in step.seeds)


def _is_blockwise(step: Step) -> bool:
    if step.drops_last_batch:
        return False
    if isinstance(step, steps.Map):
        return not step.with_indices and step.batch_size != 0
    columns = steps.Cast, steps.Rebatch, steps.SelectColumns
    return isinstance(step, (*columns, steps.Shuffle, steps.InterleaveShards))


def _differs_as_tables(step: Step, order_matters: bool = False) -> bool:
    """Report whether a step may give other rows when it is read as tables than row by row.

    A shuffle gives another order each way, which changes the rows that a later ``skip`` or ``take``
    keeps. The steps that follow decide which way datasets reads, so they must stay in the same
    shard. The first ``map`` of plain rows ends the doubt, because it always reads in one way.
    """
    if isinstance(step, steps.Map) and not step.has_tables:
        return False
    if isinstance(step, steps.Shuffle) and step.has_tables and order_matters:
        return True
    if isinstance(step, steps.Unknown) and step.has_tables:
        return True
    combines = isinstance(step, steps.Repeat | steps.Concatenate | steps.Mixture)
    order_matters = order_matters or not (_is_blockwise(step) or combines)
    return any(_differs_as_tables(each, order_matters) for each in step.inputs)


class _Tail(NamedTuple):
    """The blockwise steps with which a stream ends.

    Attributes:
        base: The step before them.
        steps: The blockwise steps, in the order in which they run.
        repeats: How often the ``repeat`` steps among them read the base, or None for no end.
    """

    base: Step
    steps: list[Step]
    repeats: int | None


def _blockwise_tail(step: Step) -> _Tail:
    tail: list[Step] = []
    repeats: int | None = 1
    while (_is_blockwise(step) or isinstance(step, steps.Repeat)) and not _differs_as_tables(step):
        if not isinstance(step, steps.Repeat):
            tail.insert(0, step)
        elif repeats is not None:
            repeats = None if step.times is None else repeats * max(step.times, 0)
        [step] = step.inputs
    return _Tail(step, tail, repeats)


def _component(
    description: Description, tail: _Tail, after_mixture: list[Step], name_suffix: str
) -> Component:
    """Return one input of a mixture, or the only component of a stream that mixes nothing."""
    found = list(_find_shards(tail.base))
    shared = tail.steps + after_mixture
    all_steps = [*tail.base.walk(), *shared]
    counts = [step.open_shards for step in shared if isinstance(step, steps.InterleaveShards)]
    open_shards = min(max(counts, default=1), len(found))

    # The mixture's draws are counted just before the first step that can add or drop rows.
    one_to_one = len(list(itertools.takewhile(_keeps_row_count, after_mixture)))
    before_count, after_count = tail.steps + after_mixture[:one_to_one], after_mixture[one_to_one:]
    shards = []
    for number, shard in enumerate(found):
        file = _file_name(shard)
        name = f"shard {number}{name_suffix}" + (f" ({file})" if file else "")
        is_sequential = shard.number is None
        own_steps = [*shard.own_steps, *before_count]
        functions = StepFunctions(description, own_steps, after_count, is_sequential)
        store = _store(name, shard, functions)
        block_size = functions.block_size(open_shards)
        shards.append(Shard(name, store, functions, block_size, shard.identity))

    shuffles = any(isinstance(step, steps.Shuffle) for step in all_steps)
    return Component(
        shards,
        repeats=tail.repeats,
        shuffled_shards=open_shards if shuffles else 0,
        code=definition.user_code(all_steps),
    )


def _keeps_row_count(step: Step) -> bool:
    return not isinstance(step, steps.Map) or (not step.is_filter and step.batch_size is None)


class _FoundShard(NamedTuple):
    """Where the rows of a shard come from.

    Attributes:
        step: The step that yields the rows.
        number: Which of that step's shards this is, or None if it is all of the step's rows.
        identity: What tells the shard apart from other shards.
        own_steps: The blockwise steps that run on the shard before it is concatenated with others.
    """

    step: Step
    number: int | None
    identity: Identity
    own_steps: Sequence[Step] = ()


def _find_shards(step: Step) -> Iterator[_FoundShard]:
    if isinstance(step, steps.Read):
        for index, identity in enumerate(shard_identities(step)):
            yield _FoundShard(step, index, identity)
        return
    if isinstance(step, steps.Concatenate) and not _differs_as_tables(step):
        tails = [_blockwise_tail(each) for each in step.inputs]
        if all(tail.repeats == 1 for tail in tails):
            for tail in tails:
                for shard in _find_shards(tail.base):
                    yield shard._replace(own_steps=[*shard.own_steps, *tail.steps])
            return
    yield _FoundShard(step, None, combined_identity(step))


def _file_name(shard: _FoundShard) -> str:
    """Return the path of a shard's file below the directory of all shards, if it has a file."""
    if shard.number is None:
        return ""
    assert isinstance(shard.step, steps.Read)
    paths = (each for each in shard.step.arguments_of(shard.number) if isinstance(each, str))
    name = posixpath.basename(next(paths, ""))[:_LONGEST_FILE_NAME]
    return name and posixpath.join(posixpath.dirname(shard.identity.file), name)


def _store(name: str, shard: _FoundShard, functions: StepFunctions) -> Store:
    step = shard.step
    if shard.number is not None:
        assert isinstance(step, steps.Read)
        if step.has_tables:
            return TableStore(step, shard.number)
        return GeneratorStore(name, step, shard.number)
    if functions.only_rearranges and SlicedTableStore.can_read(step):
        return SlicedTableStore(name, step)
    return SequentialStore.of_step(name, step)

"""If datasets or torch changes a private name, a stream is refused or is read exactly."""

from collections import Counter

import datasets
import pytest
import torch
from datasets import interleave_datasets
from datasets.distributed import split_dataset_by_node

from forked import error_of, fork
from stream_kinds import OTHER, small_blocks, two_components  # noqa: F401
from streams import (
    Counting,
    counted,
    every_token,
    first_of_each,
    in_memory,
    load,
    number_of,
    numbers_in,
    take,
)

pytestmark = pytest.mark.filterwarnings("ignore:in a window of")


def node_of(stream, kind):
    """Return the first node of a class in the private tree behind a stream."""
    nodes = [stream._ex_iterable]
    for node in nodes:
        if type(node).__name__ == kind:
            return node
        nodes += vars(node).get("ex_iterables", [])
        nodes += [node.ex_iterable] if "ex_iterable" in vars(node) else []
    raise LookupError(kind)


def rename_attribute(owner, name):
    vars(owner)[f"{name}_renamed"] = vars(owner).pop(name)


def rename_class(stream, kind):
    node = node_of(stream, kind)
    node.__class__ = type(f"New{kind}", (type(node),), {"__module__": type(node).__module__})
    return stream


def every_step():
    inputs = [in_memory(range(99), 3).skip(1).repeat(2), in_memory(range(OTHER, OTHER + 99), 3)]
    mixture = interleave_datasets(inputs, [0.75, 0.25], seed=0)
    return mixture.shuffle(0).filter(lambda row: True).map(lambda row: row)


ATTRIBUTES = {
    "RandomlyCyclingMultiSourcesExamplesIterable": "probabilities stopping_strategy",
    "ArrowExamplesIterable": "generate_tables_fn _state_dict",
    "MappedExamplesIterable": "function with_indices drop_last_batch ex_iterable _state_dict",
    "FilteredExamplesIterable": "mask_function batched batch_size",
    "BufferShuffledExamplesIterable": "generator buffer_size",
    "RebatchedArrowExamplesIterable": "drop_last_batch",
    "SkipExamplesIterable": "split_when_sharding",
    "RepeatExamplesIterable": "num_times",
}


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, names in ATTRIBUTES.items() for name in names.split()]
)
def test_a_step_without_an_attribute_is_refused(kind, name):
    rename_attribute(node_of(stream := every_step(), kind), name)
    with pytest.raises(RuntimeError, match=f"{kind} has no {name}, which Lockstep depends on"):
        load(stream)


@pytest.mark.parametrize(
    "name", ["_ex_iterable", "_distributed", "_starting_state_dict", "_formatting", "_epoch"]
)
def test_a_stream_without_an_attribute_is_refused(name):
    rename_attribute(stream := every_step(), name)
    with pytest.raises(RuntimeError, match=f"IterableDataset has no {name}"):
        load(stream)


def test_a_dataset_without_a_fingerprint_is_refused():
    stream = in_memory(range(9), 1)
    [shard] = node_of(stream, "ArrowExamplesIterable").kwargs["shards"]
    rename_attribute(shard, "_fingerprint")
    with pytest.raises(RuntimeError, match="Dataset has no _fingerprint"):
        load(stream)


def test_a_mixture_of_an_unknown_class_keeps_its_proportions():
    stream = two_components((300, 300), probabilities=[0.75, 0.25], seed=0)
    batches = take(load(rename_class(stream, "RandomlyCyclingMultiSourcesExamplesIterable")))
    assert counted(batches) == every_token(stream)
    shares = Counter(number >= OTHER for number in numbers_in(batches))
    assert shares[False] / shares.total() == pytest.approx(0.75, abs=0.06)


UNKNOWN = {
    "BufferShuffledExamplesIterable": lambda s: s.shuffle(0, buffer_size=50).skip(60),
    "FilteredExamplesIterable": lambda s: s.filter(first_of_each()),
    "SkipExamplesIterable": lambda s: s.skip(60),
    "ArrowExamplesIterable": lambda s: s,
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_a_step_of_an_unknown_class_resumes_exactly(kind):
    def stream():
        return UNKNOWN[kind](in_memory([*range(200), *range(100)], 4))

    first = take(loader := load(rename_class(stream(), kind)), 20)
    again = load(rename_class(stream(), kind))
    again.load_state_dict(loader.state_dict())
    assert counted(first, take(again)) == every_token(stream())


def divided_by_unknown_steps(rank):
    whole = in_memory(range(200), 4)
    taken = rename_class(split_dataset_by_node(whole, rank, 2).take(100), "TakeExamplesIterable")
    filtered = whole.filter(lambda row: number_of(row) % 2 == rank)
    own = datasets.IterableDataset.from_generator(
        lambda numbers: iter(Counting(numbers[0])), gen_kwargs={"numbers": [9 + rank]}
    )
    return take(load(taken)), [
        error_of(lambda: load(rename_class(filtered, "FilteredExamplesIterable"))),
        error_of(lambda: load(rename_class(own, "ExamplesIterable"))),
    ]


def test_ranks_do_not_mistake_unknown_steps_that_divide_a_stream_for_a_whole_one():
    served, errors = zip(*fork(2, divided_by_unknown_steps), strict=True)
    assert counted(*served) == every_token(Counting(200))
    assert all("divided=True" in error for own in errors for error in own)


@pytest.mark.parametrize("change", ["deleted", "unused"])
def test_workers_that_cannot_be_told_their_ids_are_refused(monkeypatch, change):
    if change == "deleted":
        monkeypatch.delattr(torch.utils.data._utils.worker, "_worker_info")
    else:
        monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: None)
    options = {"num_workers": 2, "divided": "workers", "multiprocessing_context": "fork"}
    with pytest.raises(RuntimeError, match="_worker_info, which Lockstep depends on"):
        load(Counting(100, by_worker=True), **options)

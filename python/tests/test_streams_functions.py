"""The user's functions see each row once, and their state is respected."""

import array
import functools
import itertools
import json
import os
import queue
import random
import re
import sqlite3
import sys
import warnings
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerFast

from stream_kinds import small_blocks  # noqa: F401
from streams import (
    PLACES,
    Counting,
    counted,
    every_token,
    first_of_each,
    first_of_each_from,
    in_memory,
    load,
    number_of,
    numbers_in,
    row,
    rows,
    take,
)

pytestmark = pytest.mark.filterwarnings("ignore:in a window of", "ignore:.* keeps state in")

TWICE = [*range(200), *range(50, 250)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("epoch", [0, 2])
@pytest.mark.parametrize("kind", ["map", "batched", "generator", "mixture", "skip", "pytorch"])
def test_each_row_passes_through_user_code_once_and_in_order(tmp_path, kind, epoch, workers):
    log = tmp_path / "log"

    def note(stored):
        with log.open("a") as file:
            file.write(f"{number_of(stored)}\n")
        return stored

    def note_batch(batch):
        return {"input_ids": [note({"input_ids": ids})["input_ids"] for ids in batch["input_ids"]]}

    def generate(starts):
        for start in starts:
            yield from map(note, rows(range(start, start + 50)))

    class Noting(IterableDataset):
        def __iter__(self):
            return generate([0, 50, 100, 150])

    halves = [in_memory(range(first, first + 100), 2) for first in (0, 100)]
    stream = {
        "map": lambda: in_memory(range(200), 4).map(note),
        "batched": lambda: in_memory(range(200), 4).map(note_batch, batched=True, batch_size=16),
        "generator": lambda: datasets.IterableDataset.from_generator(
            generate, gen_kwargs={"starts": [0, 50, 100, 150]}
        ),
        "mixture": lambda: datasets.interleave_datasets(halves).map(note),
        "skip": lambda: in_memory(range(200), 4).map(note).skip(0),
        "pytorch": Noting,
    }[kind]()
    loader = load(stream, 512, num_workers=workers)
    loader.set_epoch(epoch)
    assert sorted(numbers_in(take(loader))) == list(range(200))
    calls = list(map(int, log.read_text().split()))
    assert sorted(calls, key=lambda number: number // 50) == list(range(200))


def test_a_generator_over_a_database_cursor_loses_no_row():
    def query():
        database = sqlite3.connect(":memory:")
        database.execute("create table rows (number)")
        database.executemany("insert into rows values (?)", [(n,) for n in range(300)])
        for (number,) in database.execute("select number from rows"):
            yield row(number)

    cursor = iter(rows(range(300)))
    for generate in query, lambda: (yield from cursor):
        stream = datasets.IterableDataset.from_generator(generate)
        assert counted(take(load(stream))) == every_token(Counting(300))


def carrying():
    """Return a batched map that holds a row back for its next call, and never gives the last."""
    held = []

    def shift(batch):
        joined = held + batch["input_ids"]
        held[:] = joined[-1:]
        return {"input_ids": joined[:-1]}

    return shift


def sampled():
    generator = random.Random(0)
    return lambda _: generator.random() < 0.6


def deduplicated_components():
    sources = [in_memory([n + first for n in TWICE], 4) for first in (0, 1000)]
    features = sources[0].features
    sources = [source.filter(first_of_each()).cast(features) for source in sources]
    return datasets.interleave_datasets(
        sources, [0.7, 0.3], seed=0, stopping_strategy="all_exhausted_without_replacement"
    )


STATEFUL = {
    "duplicates": lambda: in_memory(TWICE, 5).filter(first_of_each()),
    "shuffled": lambda: in_memory(TWICE, 5).shuffle(0, buffer_size=30).filter(first_of_each()),
    "taken": lambda: in_memory(TWICE, 5).filter(first_of_each()).take(220),
    "carried": lambda: in_memory(range(200), 4).map(carrying(), batched=True, batch_size=10),
    "sampled": lambda: in_memory(range(300), 4).filter(sampled()).repeat(2),
    "mixed": deduplicated_components,
}
STAGES = st.tuples(st.integers(0, 2), st.integers(30, 120), st.integers(0, 25))


@pytest.mark.parametrize("kind", STATEFUL)
@settings(max_examples=4)
@given(st.lists(STAGES, min_size=1, max_size=2))
def test_functions_with_state_give_the_rows_of_the_bare_stream_across_resumes(kind, stages):
    state, runs = None, []
    for workers, max_tokens, steps in [*stages, (0, 400, None)]:
        loader = load(STATEFUL[kind](), max_tokens, num_workers=workers, shuffle=kind != "sampled")
        if state:
            loader.load_state_dict(state)
        runs.append(take(loader, steps))
        state = loader.state_dict()
    assert counted(*runs) == every_token(STATEFUL[kind]())


def test_state_that_shows_late_is_rebuilt_by_one_reader_and_refused_by_several():
    def stream():
        return in_memory(TWICE, 5).filter(first_of_each_from(50))

    first = take(loader := load(stream()), 45)
    again = load(stream(), num_workers=2)
    again.load_state_dict(loader.state_dict())
    assert counted(first, take(again)) == every_token(Counting(250))
    with pytest.raises(ValueError, match=r"reads seen, which has changed(.|\n)*stateful=True"):
        take(load(stream(), num_workers=2))
    assert counted(take(load(stream(), num_workers=2, stateful=True))) == every_token(Counting(250))


def test_reading_in_one_process_is_reported_and_can_be_declined(tmp_path):
    def stream():
        cache = {}
        return in_memory(range(200), 4).map(
            lambda stored: cache.setdefault(number_of(stored), {"weight": os.getpid()})
        )

    def readers(**options):
        batches = load(stream(), 512, num_workers=2, columns=["weight"], **options)
        return {int(process) for batch in batches for process in batch["weight"].flatten()}

    with pytest.warns(UserWarning, match="keeps state in cache"):
        assert len(readers()) == 1
    assert len(readers(stateful=False)) == 2


def test_state_cannot_be_rebuilt_in_a_repeated_mixture():
    def stream():
        sources = [in_memory(range(first, first + 20), 2) for first in (0, 100)]
        return datasets.interleave_datasets(sources).filter(sampled()).repeat(None)

    take(loader := load(stream()), 20)
    again = load(stream())
    again.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="cannot be rebuilt"):
        take(again, 1)


def importing_a_name(stored):
    from deduplication import is_new as keep

    return keep(number_of(stored))


def importing_a_module(stored):
    import deduplication

    return deduplication.is_new(number_of(stored))


def with_cached_set(cache, make):
    get_seen = cache(make)
    return lambda stored: not (number_of(stored) in get_seen() or get_seen().add(number_of(stored)))


def with_set_for_each_key(make):
    get_seen = functools.cache(make)

    def is_new(stored):
        seen = get_seen(number_of(stored) % 2)
        return not (number_of(stored) in seen or seen.add(number_of(stored)))

    return is_new


def with_count_for_each_key():
    get_count = functools.cache(lambda key: {"seen": 0})

    def is_first(stored):
        count = get_count(number_of(stored) // 2)
        count[number_of(stored)] = count.get(number_of(stored), 0) + 1
        return count[number_of(stored)] == 1

    return is_first


class Keys:
    def __init__(self):
        self.seen = frozenset()

    def is_new(self, key):
        was_seen, self.seen = key in self.seen, self.seen | {key}
        return not was_seen


def with_object_for_each_key():
    get_keys = functools.cache(lambda key: Keys())
    return lambda stored: get_keys(number_of(stored) % 2).is_new(number_of(stored))


class WithCachedProperty:
    @functools.cached_property
    def bloom(self):
        return Bloom()

    def __call__(self, stored):
        return not self.bloom.add(number_of(stored))


def in_batches(keep):
    return lambda batch: [keep({"input_ids": ids}) for ids in batch["input_ids"]]


INDIRECT = {
    "imported name": lambda: importing_a_name,
    "imported module": lambda: importing_a_module,
    "cache": lambda: with_cached_set(functools.cache, lambda: {-1}),
    "lru_cache": lambda: with_cached_set(functools.lru_cache(1), lambda: {-1}),
    "batched": lambda: in_batches(with_cached_set(functools.cache, lambda: set())),
    "an empty set for each key": lambda: with_set_for_each_key(lambda key: set()),
    "a set for each key": lambda: with_set_for_each_key(lambda key: {-key - 1}),
    "a count for each key": with_count_for_each_key,
    "an object for each key": with_object_for_each_key,
    "cached_property": WithCachedProperty,
}


@pytest.mark.parametrize("kind", INDIRECT)
def test_state_is_found_behind_an_import_or_a_cache(tmp_path, monkeypatch, kind):
    source = "SEEN = set()\ndef is_new(key): return not (key in SEEN or SEEN.add(key))"
    (tmp_path / "deduplication.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deduplication", raising=False)
    stream = in_memory(TWICE, 5).filter(INDIRECT[kind](), batched=kind == "batched")
    assert counted(take(load(stream, num_workers=2))) == every_token(Counting(250))


@pytest.mark.filterwarnings("error:.* keeps state in")
@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(4)])
def test_cached_results_that_are_only_read_are_not_state(cache):
    banned, cached_row = cache(lambda: {-1, -2}), cache(lambda number: row(number))

    def keep(stored):
        import json

        return json.loads(f"{number_of(stored)}") not in banned()

    stream = in_memory(range(200), 4).filter(keep).map(lambda r: cached_row(number_of(r)))
    assert counted(take(load(stream, num_workers=2))) == every_token(Counting(200))


@pytest.mark.filterwarnings("error:.* keeps state in")
def test_a_cached_tool_is_not_state_although_the_function_changes_a_list():
    get_decoder = functools.cache(lambda strict: json.JSONDecoder(strict=strict))

    def parse(stored):
        tokens = get_decoder(True).decode(str(stored["input_ids"][:-1]))
        tokens.append(stored["input_ids"][-1])
        return {"input_ids": tokens}

    stream = in_memory(range(200), 4).map(parse)
    assert counted(take(load(stream, num_workers=2))) == every_token(Counting(200))


SEEN = set()


def remember(number):
    return number in SEEN or SEEN.add(number)


class Bloom:
    __slots__ = ["bits"]

    def __init__(self):
        self.bits = np.zeros(10_000, bool)

    def add(self, number):
        known, self.bits[number] = self.bits[number], True
        return known


class Quota:
    def __init__(self):
        self.counts = Counter()

    def __call__(self, number):
        self.counts[number % 3] += 1
        return self.counts[number % 3] < 5


class Inheriting(Quota):
    def __call__(self, number):
        return super().__call__(number)


class Statistics:
    def __init__(self):
        self.calls, self.tokenizer = 0, None
        self.lengths, self.kinds, self.odd = [], Counter(), set()

    def __call__(self, number):
        self.calls += 1
        self.kinds["all"] += number
        self.lengths.append(number)
        self.odd.add(number % 2)
        if self.tokenizer is None:
            words = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
            self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
        return self.tokenizer(re.sub(f"{number}", "", "a"), truncation=True, max_length=number)


def counting(returned):
    count = 0

    def every_other(_):
        nonlocal count
        count += 1
        return count % 2

    def tally(number):
        nonlocal count
        count += number

    return every_other if returned else tally


def using(value, use):
    return lambda number: use(value, number)


@pytest.mark.parametrize(
    ("make", "has_state"),
    [
        (lambda: lambda number: remember(number), True),
        (lambda: lambda number, seen={}: seen.setdefault(number, 1), True),
        (lambda: functools.partial(lambda seen, number: seen.add(number), set()), True),
        (lambda: using(Bloom(), lambda bloom, number: bloom.add(number)), True),
        (lambda: using([False] * 9999, lambda flags, n: flags.__setitem__(n, True)), True),
        (lambda: using(torch.zeros(9), lambda flags, n: flags[n].add_(1)), True),
        (lambda: using(np.random.default_rng(0), lambda generator, _: generator.random()), True),
        (lambda: using(itertools.count(), lambda counter, _: next(counter)), True),
        (lambda: Quota().__call__, True),
        (Quota, True),
        (Inheriting, True),
        (lambda: using(queue.Queue(), lambda items, n: items.put_nowait(n)), True),
        (lambda: counting(returned=True), True),
        (lambda: counting(returned=False), False),
        (Statistics, False),
        (lambda: using(functools.cache(str), lambda cached, number: cached(number)), False),
        (lambda: using(random.random, lambda draw, _: draw()), False),
        (lambda: using(set(range(9999)), lambda banned, number: number in banned), False),
    ],
)
def test_only_a_value_that_is_both_changed_and_read_is_state(make, has_state):
    def call_and_keep(function, stored):
        function(7)
        return True

    stream = in_memory(range(40), 2).shuffle(0).filter(functools.partial(call_and_keep, make()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(stream)
    assert any("keeps state in" in str(warning.message) for warning in caught) == has_state


BUFFERS = {
    "list": list,
    "array": lambda ids: array.array("q", ids),
    "numpy": np.array,
    "torch": torch.tensor,
}


@pytest.mark.parametrize("buffer", BUFFERS)
@pytest.mark.parametrize("kind", ["pytorch", "generator", "map"])
def test_a_stream_may_refill_one_object(kind, buffer):
    same = {"input_ids": BUFFERS[buffer]([0, 0, 0])}

    def refill(number):
        for place in range(3):
            same["input_ids"][place] = number * PLACES + place
        return same

    def generate():
        yield from map(refill, range(100))

    class Refilling(IterableDataset):
        def __iter__(self):
            return generate()

    stream = {
        "pytorch": Refilling,
        "generator": lambda: datasets.IterableDataset.from_generator(generate),
        "map": lambda: in_memory(range(100), 2).map(lambda stored: refill(number_of(stored))),
    }[kind]()
    assert sorted(numbers_in(take(load(stream)))) == list(range(100))

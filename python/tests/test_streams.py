"""Streams on one rank, and on ranks that cannot reach each other."""

import io
import itertools
import random
import threading
from collections import Counter

import datasets
import pytest
import torch
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

import lockstep
import streams
from streams import Counting, counted, every_token, in_memory, load, numbers_in, take
from support import make_model, make_rows

pytestmark = pytest.mark.filterwarnings("ignore:in a window of .* (filler|split)")

SIZES = [130, 3, 260, 40]
OTHER = 10_000  # the first row of a mixture's second source


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    return {kind: streams.write_shards(directory, SIZES, kind) for kind in ("parquet", "json")}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for m in "functions", "structure":
        monkeypatch.setattr(f"lockstep._data.streams.huggingface.{m}.MIN_BLOCK_ROWS", 20)


def generate(shards):
    for start in shards:
        yield from streams.rows(range(start, start + 90))


def twice(batch):
    rows = batch["input_ids"]
    return {"input_ids": [own for ids in rows for own in (ids, [t + 500 for t in ids])]}


def two_sources(sizes=(300, 60), **options):
    first, second = in_memory(range(sizes[0]), 5), in_memory(range(OTHER, OTHER + sizes[1]), 2)
    return interleave_datasets([first, second], **options)


def tokenized(paths):
    return streams.open_shards(paths).map(streams.tokenize, remove_columns="text")


def held_out(stream):
    """The rows that this leaves depend on whether what follows reads tables or rows."""
    return stream.shuffle(4, buffer_size=50).skip(100)


class Seeking(IterableDataset):
    """Keeps its own position, as torchdata's protocol has it."""

    def __init__(self):
        self.next, self.read = 0, 0

    def __iter__(self):
        while self.next < 400:
            self.next, self.read = self.next + 1, self.read + 1
            yield streams.row(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Forgetting(Seeking):
    """Its state leaves out the rows that it holds back."""

    def __iter__(self):
        rows = super().__iter__()
        while held := list(itertools.islice(rows, 50)):
            yield from reversed(held)


WITHOUT_REPLACEMENT = "all_exhausted_without_replacement"
KINDS = {
    "parquet": lambda f: tokenized(f["parquet"]),
    "json, batched": lambda f: streams.open_shards(f["json"]).map(
        streams.tokenize_batch, batched=True, batch_size=16
    ),
    "shuffled first": lambda f: (
        streams.open_shards(f["json"]).shuffle(1, buffer_size=150).map(streams.tokenize)
    ),
    "filtered, shuffled": lambda f: (
        tokenized(f["json"]).filter(lambda r: len(r["input_ids"]) % 3).shuffle(2, buffer_size=70)
    ),
    "more rows": lambda f: in_memory(range(150), 3).map(twice, batched=True, batch_size=7),
    "torch format": lambda f: in_memory(range(300), 7).with_format("torch").shuffle(3),
    "generator": lambda f: datasets.IterableDataset.from_generator(
        generate, gen_kwargs={"shards": [0, 100, 200]}
    ),
    "skip and take": lambda f: tokenized(f["parquet"]).skip(140).take(250),
    "held out": lambda f: held_out(tokenized(f["json"])),
    "held out as text": lambda f: held_out(streams.open_shards(f["json"])).map(streams.tokenize),
    "held out as tokens": lambda f: held_out(in_memory(range(400), 4)),
    "held out, mixed": lambda f: interleave_datasets(
        [held_out(in_memory(range(n, n + 200), 4)) for n in (0, OTHER)],
        stopping_strategy=WITHOUT_REPLACEMENT,
    ).filter(lambda r: len(r["input_ids"]) > 4),
    "by index": lambda f: in_memory(range(400), 3).filter(lambda _, i: i > 99, with_indices=True),
    "repeated": lambda f: in_memory(range(100), 3).shuffle(5).repeat(3),
    "concatenated": lambda f: concatenate_datasets(
        [tokenized(f["json"]), tokenized(f["parquet"]).take(30)]
    ),
    "mixture": lambda f: two_sources(
        probabilities=[0.6, 0.4], seed=0, stopping_strategy=WITHOUT_REPLACEMENT
    ).filter(lambda r: len(r["input_ids"]) > 4),
    "repeated mixture": lambda f: (
        two_sources((90, 60), stopping_strategy=WITHOUT_REPLACEMENT)
        .shuffle(6, buffer_size=30)
        .repeat(2)
    ),
    "pytorch": lambda f: Counting(400),
    "seeking": lambda f: Seeking(),
    "forgetting": lambda f: Forgetting(),
}


def bare(kind, files):
    return Counter(int(t) for sample in KINDS[kind](files) for t in sample["input_ids"])


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_identically_and_has_the_tokens_of_the_bare_stream(files, kind):
    loader, batches, states = load(KINDS[kind](files), window=8), [], []
    for batch in loader:
        batches.append(streams.tokens_in(batch))
        states.append(stored(loader.state_dict()))
    assert counted(batches) == bare(kind, files)
    assert max(map(len, batches)) <= 64
    assert counted(take(loader)) == counted(batches)  # in the next epoch
    for step in 0, len(batches) // 2, len(batches) - 2, len(batches) - 1:
        resumed = load(KINDS[kind](files), window=8)
        resumed.load_state_dict(states[step])
        assert resumed.state_dict() == states[step]
        assert take(resumed) == batches[step + 1 :]
        assert resumed.state_dict() == states[-1]


STAGES = st.fixed_dictionaries(
    {
        "num_replicas": st.integers(1, 3),
        "max_tokens": st.integers(16, 200),
        "gradient_accumulation_steps": st.integers(1, 2),
        "window": st.integers(1, 9),
        "shuffle": st.booleans(),
        "seed": st.integers(0, 3),
        "steps": st.integers(0, 12),
    }
)


@settings(max_examples=25)
@given(st.sampled_from(sorted(KINDS)), st.lists(STAGES, min_size=1, max_size=3))
def test_no_token_is_lost_or_repeated_whatever_changes(files, kind, stages):
    state, runs = None, []
    for stage in [*stages, {"num_replicas": 1, "max_tokens": 400, "steps": None}]:
        options = {name: value for name, value in stage.items() if name != "steps"}
        ranks = range(stage["num_replicas"])
        options.update(too_long="split", divided=False)
        loaders = [load(KINDS[kind](files), rank=rank, **options) for rank in ranks]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            runs.append(take(loader, stage["steps"]))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert counted(*runs) == bare(kind, files)


def test_without_shuffling_each_step_is_a_consecutive_run(files):
    batches = take(load(tokenized(files["parquet"]), shuffle=False))
    assert [n for batch in batches for n in sorted(numbers_in([batch]))] == list(range(sum(SIZES)))


def test_each_epoch_has_every_row_in_another_order(files):
    loader = load(KINDS["shuffled first"](files))
    first, second = take(loader), take(loader)
    assert loader.epoch == 1
    assert counted(first) == counted(second)
    assert set(numbers_in(first[:8])) != set(numbers_in(second[:8]))
    loader.set_epoch(0)
    assert take(loader, 3) == take(loader, 3) == first[:3]


@pytest.mark.parametrize("passes", [1, 4])
def test_a_mixture_keeps_its_proportions_in_every_window(passes):
    """A filter after the mixture changes them just as it does in the bare stream."""
    first, second = (in_memory(range(n, n + 200), 4).repeat(None) for n in (0, OTHER))
    stream = interleave_datasets([first, second], [0.75, 0.25], seed=0).shuffle(0, buffer_size=40)
    stream = stream.filter(lambda r: (n := r["input_ids"][0] // 1000) >= OTHER or n % passes == 0)
    batches = take(load(stream, 256, window=10), 60)
    for start in range(0, 60, 20):
        numbers = numbers_in(batches[start : start + 20])
        share = sum(n >= OTHER for n in numbers) / len(numbers)
        assert share == pytest.approx(0.25 / (0.25 + 0.75 / passes), abs=0.03)


def test_a_mixture_ends_with_its_first_source_or_its_last():
    options = {"probabilities": [0.75, 0.25], "seed": 0}
    served = Counter(numbers_in(take(load(two_sources(**options)))))
    assert set(served.values()) == {1}
    assert Counter(n >= OTHER for n in served) == {True: 60, False: 180}

    served = Counter(
        numbers_in(take(load(two_sources(**options, stopping_strategy="all_exhausted"))))
    )
    assert [served[n] for n in range(300)] == [1] * 300
    assert Counter(served[n] for n in range(OTHER, OTHER + 60)) == {1: 20, 2: 40}


def test_an_endless_stream_is_read_little_ahead_and_no_sample_waits():
    class Watched(Counting):
        def __iter__(self):
            for self.read, sample in enumerate(super().__iter__()):
                yield sample

    loader, served, sizes = load(stream := Watched(None), window=8), set(), []
    for batch in itertools.islice(loader, 300):
        served.update(numbers_in([streams.tokens_in(batch)]))
        assert served >= set(range(len(served) - 60))
        assert stream.read < len(served) + 200
        sizes.append(len(repr(loader.state_dict())))
    assert max(sizes) < 700
    assert loader.steps_left is None
    with pytest.raises(TypeError, match="no length"):
        len(loader)
    assert not [thread for thread in threading.enumerate() if thread.name == "lockstep stream"]


def test_rows_that_suddenly_grow_are_not_read_far_ahead(monkeypatch):
    for module in "reader", "mixer":
        monkeypatch.setattr(f"lockstep._data.streams.{module}.MOST_BYTES", 50_000)

    class Growing(IterableDataset):
        def __iter__(self):
            for self.read in itertools.count():
                yield [1] * (2 if self.read < 3000 else 900)

    loader = load(stream := Growing(), 1000)
    next(batch for batch in loader if batch["max_length_q"] == 900)
    assert stream.read < 3100
    mixture = two_sources(probabilities=[0.75, 0.25], seed=0)
    monkeypatch.setattr("lockstep._data.streams.mixer.MOST_BYTES", 1000)
    assert len(set(numbers_in(take(load(mixture))))) == pytest.approx(240, abs=12)


def test_a_stream_that_gives_each_row_once_loses_none():
    class Draining(IterableDataset):
        def __init__(self):
            self.rows = iter(Counting(200))

        def __iter__(self):
            return self.rows

    assert counted(take(load(Draining()))) == every_token(Counting(200))


def resumed(make, steps, **options):
    loader = load(make())
    take(loader, steps)
    again = load(make(), **options)
    again.load_state_dict(loader.state_dict())
    return again


def test_resuming_tokenizes_only_around_the_position(files):
    seen = []
    stream = streams.open_shards(files["parquet"]).shuffle(0, buffer_size=20)
    loader = resumed(lambda: stream.map(lambda r: seen.append(r) or streams.tokenize(r)), 70)
    seen.clear()
    take(loader, 1)
    assert 0 < len(seen) < 150


def test_only_a_stream_that_cannot_seek_is_replayed(capsys):
    loader = resumed(Seeking, 60)
    take(loader, 1)
    assert loader.dataset.read < 250
    assert "replaying" not in capsys.readouterr().err
    take(resumed(lambda: Counting(400), 60), 1)
    assert "replaying Counting" in capsys.readouterr().err


def test_a_stream_that_does_not_repeat_itself_is_refused_on_resume(files):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(streams.rows(random.Random().sample(range(400), 400)))

    with pytest.raises(ValueError, match="Unseeded does not repeat the rows"):
        take(resumed(Unseeded, 9))
    with pytest.raises(ValueError, match=r"does not repeat the rows|has other shards"):
        take(resumed(lambda: tokenized(files["json"]).shuffle(), 9))
    counts = iter([400, 30])
    with pytest.raises(ValueError, match="does not repeat the rows"):
        take(resumed(lambda: Counting(next(counts)), 9))


def test_the_state_of_other_data_is_refused(files):
    loader = load(tokenized(files["json"]))
    take(loader, 2)
    with pytest.raises(ValueError, match="has other shards"):
        load(tokenized(files["json"][::-1])).load_state_dict(loader.state_dict())
    listed = lockstep.PackedLoader(streams.rows(range(9)), 64, model=None)
    with pytest.raises(ValueError, match="it was a stream, and this is a dataset"):
        listed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="it was a dataset, and this is a stream"):
        loader.load_state_dict(listed.state_dict())


def test_files_are_told_apart_by_directory_and_content_and_may_be_moved(tmp_path):
    def languages(directory, order=(0, 1, 2)):
        return tokenized([f"{tmp_path}/{directory}/lang={n}/part-0.parquet" for n in order])

    for n in range(3):
        streams.write_shards(tmp_path / "old" / f"lang={n}", [60], first=60 * n)
    first = take(loader := load(languages("old")), 5)
    (tmp_path / "old").rename(tmp_path / "new")
    moved = load(languages("new"))
    moved.load_state_dict(loader.state_dict())
    assert counted(first, take(moved)) == every_token(Counting(180))

    with pytest.raises(ValueError, match="has other shards"):
        load(languages("new", (0, 2, 1))).load_state_dict(loader.state_dict())
    streams.write_shards(tmp_path / "new" / "lang=2", [60], first=500)
    with pytest.raises(ValueError, match="has other shards"):
        load(languages("new")).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda starts: datasets.IterableDataset.from_generator(
            generate, gen_kwargs={"shards": starts}
        ),
        lambda starts: in_memory([n for start in starts for n in range(start, start + 90)], 3),
        lambda starts: in_memory([n for s in starts for n in range(s, s + 90)], 3).skip(1),
    ],
)
def test_shards_that_are_not_files_are_told_apart_too(make):
    take(loader := load(make([0, 100, 200])), 2)
    with pytest.raises(ValueError, match="has other shards"):
        load(make([0, 200, 100])).load_state_dict(loader.state_dict())


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from([(1, 0), (0, 1), (0.5, 0.5)]), st.integers(1, 6)),
        min_size=1,
        max_size=3,
    )
)
def test_a_source_with_a_weight_of_0_waits_and_loses_nothing(stages):
    state, runs = None, []
    for weights, steps in [*stages, ((0.5, 0.5), None)]:
        options = {"probabilities": weights, "seed": 0, "stopping_strategy": WITHOUT_REPLACEMENT}
        loader = load(two_sources((200, 200), **options))
        if state:
            loader.load_state_dict(state)
        runs.append(take(loader, steps))
        state = loader.state_dict()
    assert sorted(numbers_in(*runs)) == [*range(200), *range(OTHER, OTHER + 200)]


@pytest.mark.parametrize("ending", ["first_exhausted", "all_exhausted", WITHOUT_REPLACEMENT])
def test_a_mixture_ends_without_the_source_that_a_resume_gives_no_weight(ending):
    def mixture(*weights):
        return two_sources((100, 200), probabilities=weights, seed=0, stopping_strategy=ending)

    first = take(loader := load(mixture(0.5, 0.5)), 2)
    again = load(mixture(1, 0))
    again.load_state_dict(loader.state_dict())
    served = sorted(numbers_in(first, take(again)))
    assert served == [*range(100), *range(OTHER, OTHER + len(served) - 100)]
    assert len(served) < 130


def test_the_work_grows_in_proportion_to_the_number_of_shards():
    def one_row(shards):
        yield {"input_ids": [shards[0] * 1000, 1]}

    def lines_run(shards):
        stream = datasets.IterableDataset.from_generator(
            one_row, gen_kwargs={"shards": list(range(shards))}
        )
        lines = itertools.count()

        def trace(*_):
            next(lines)
            return trace

        threading.settrace(trace)
        try:
            assert len(numbers_in(take(load(stream, 4096)))) == shards
        finally:
            threading.settrace(None)
        return next(lines)

    assert lines_run(400) < 4.4 * lines_run(100)


@pytest.mark.filterwarnings("ignore:in a window of")
@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.sampled_from([0, 99]), st.integers(0, 700)), min_size=2, max_size=2),
    st.integers(1, 30),
    st.integers(1, 3),
)
def test_any_run_of_empty_or_dropped_rows_is_passed_over(gaps, count, steps):
    class Gapped(IterableDataset):
        def __iter__(self):
            for number, (length, rows) in enumerate(gaps):
                yield from [{"input_ids": [1] * length}] * rows
                yield from streams.rows(range(number * count, (number + 1) * count))
            yield from [{"input_ids": []}] * gaps[0][1]

    first = take(loader := load(Gapped(), too_long="drop"), steps)
    again = load(Gapped(), too_long="drop")
    again.load_state_dict(loader.state_dict())
    assert counted(first, take(again)) == every_token(Counting(2 * count))


def test_whole_windows_that_are_dropped_are_reported():
    long = [{"input_ids": [1] * 99}] * 600
    stream = datasets.Dataset.from_list([*long, *streams.rows(range(3))]).to_iterable_dataset()
    options = {"too_long": "drop", "drop_last": True, "gradient_accumulation_steps": 2}
    with pytest.warns(UserWarning, match=r"dropped \d+ samples as too long"):
        assert counted(take(load(stream, **options))) == every_token(Counting(3))
    with (
        pytest.warns(UserWarning, match="dropped"),
        pytest.raises(ValueError, match="all 600 rows"),
    ):
        take(load(stream.take(600), too_long="drop"))


def test_the_steps_of_a_stream_are_estimated_from_its_length():
    class Sized(Counting):
        def __len__(self):
            return self.count

    loader = load(Sized(300), window=8)
    estimates = [loader.estimate_steps() for _ in loader]
    total = len(estimates)
    assert [taken for taken, _ in estimates] == list(range(1, total + 1))
    assert all(taken < steps < 1.3 * total for taken, steps in estimates[:-1])
    assert estimates[-1] == (total, total)
    take(unsized := load(Counting(300)), 2)
    assert unsized.estimate_steps() == (2, None)


@pytest.fixture(scope="module")
def loaded():
    loader = resumed(lambda: Counting(100), 2)
    return loader, loader.state_dict()


@given(st.data())
def test_a_damaged_state_is_refused(loaded, data):
    loader, state = loaded
    place = data.draw(st.integers(0, len(state["cursor"]) - 1))
    text = state["cursor"][:place] + data.draw(st.text(max_size=3)) + state["cursor"][place + 1 :]
    name = data.draw(st.sampled_from(sorted(state)))
    for damaged in {**state, "cursor": text}, {**state, name: data.draw(st.floats())}:
        if damaged != state:
            with pytest.raises(ValueError, match="state"):
                loader.load_state_dict(damaged)


def spoil(make):
    return lambda r: make(r) if r["text"] == "300" else streams.tokenize(r)


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        (lambda r: 1 / 0, "the stream failed in {}: ZeroDivisionError"),
        (lambda r: {"input_ids": None}, "{}: input_ids is None"),
        (lambda r: {"input_ids": [1] * 65}, "{}: 65 tokens exceed the 64 that max_tokens allows"),
        (lambda r: {"input_ids": [1, 2], "labels": [1]}, "{} has 2 input_ids but 1 values"),
        (lambda r: {"input_ids": [1, 2], "weights": [1, 2]}, "{}: the column 'weights'"),
    ],
)
def test_a_bad_row_is_named_by_its_place_in_its_file(files, spoiled, message):
    stream = streams.open_shards(files["parquet"]).filter(lambda r: int(r["text"]) % 2 == 0)
    with pytest.raises((ValueError, RuntimeError)) as raised:
        take(load(stream.shuffle(0, buffer_size=30).map(spoil(spoiled))))
    text = str(raised.value)
    shard = text.partition("of shard ")[2][0]
    assert message.format(f"row 167 of shard {shard} (part-2.parquet)") in text


def test_a_read_error_names_the_shard_and_the_row(tmp_path):
    class Failing(IterableDataset):
        def __iter__(self):
            yield from Counting(150)
            raise OSError("disk")

    with pytest.raises(RuntimeError, match="row 150 of Failing: OSError: disk"):
        take(load(Failing()))
    paths = streams.write_shards(tmp_path, [100, 100])
    (tmp_path / "part-1.parquet").write_text("not Parquet")
    with pytest.raises(RuntimeError, match=r"shard 1 \(part-1.parquet\), at row 0"):
        take(load(tokenized(paths)))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Counting(0), {}, "the stream is empty"),
        (lambda: Counting(9), {"lengths": "length"}, "lengths is only for a map-style dataset"),
        (lambda: Counting(9), {"groups": "prompt"}, "pass group_size"),
        (lambda: Counting(9), {"window": 0}, "window is 0"),
        (lambda: Counting(99), {"group_size": 2}, "99 rows, which do not divide into groups of 2"),
        (lambda: Counting(99), {"group_size": 3, "max_tokens": 30}, r"sample \d+ of Counting"),
        (lambda: Counting(9), {"num_replicas": 2, "rank": 0, "divided": True}, "needs to reach"),
        (lambda: Counting(9), {"num_replicas": 2, "rank": 0}, "pass divided=False if every"),
        (lambda: Counting(9), {"divided": "nodes"}, "divided is 'nodes'"),
        (lambda: streams.rows(range(9)), {}, "window is only for an IterableDataset"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        take(load(make(), **options))


def test_a_stream_that_was_split_by_node_is_not_divided_twice():
    def ranks(make):
        halves = (split_dataset_by_node(make(), rank, 2) for rank in range(2))
        return [take(load(half, num_replicas=2, rank=n)) for n, half in enumerate(halves)]

    assert counted(*ranks(lambda: in_memory(range(200), 4))) == every_token(Counting(200))
    half = split_dataset_by_node(in_memory(range(200), 4), 1, 2)
    assert counted(take(load(half))) == every_token(half)


def test_groups_and_limits_hold():
    batches = take(load(in_memory(range(240), 2), 100, group_size=3, max_samples=6))
    assert counted(batches) == every_token(Counting(240))
    for batch in batches:
        numbers = numbers_in([batch])
        assert len(numbers) <= 6
        assert numbers == [first + n for first in numbers[::3] for n in range(3) if first % 3 == 0]


def test_what_is_left_out_is_reported():
    with pytest.warns(UserWarning, match=r"in a window of \d+ samples: truncated"):
        batches = take(load(Counting(200), max_length=9, too_long="truncate"))
    assert counted(batches) == Counter(t for t in every_token(Counting(200)) if t % 1000 < 9)
    with pytest.warns(UserWarning, match="in a window of"):
        numbers = numbers_in(
            take(load(Counting(200), gradient_accumulation_steps=3, drop_last=True))
        )
    assert set(range(100)) < set(numbers) < set(range(200))


def test_rows_that_are_already_packed_are_taken_apart():
    def join(batch):
        rows = batch["input_ids"]
        return {"input_ids": [[t for r in rows for t in r]], "seq_lengths": [list(map(len, rows))]}

    stream = in_memory(range(200), 2).map(join, batched=True, batch_size=10)
    assert counted(take(load(stream))) == every_token(Counting(200))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("kind", ["shuffled first", "mixture", "pytorch", "by worker", "seeking"])
def test_workers_lose_nothing_and_may_change_in_number(files, kind, workers):
    make = KINDS.get(kind, lambda _: Counting(400, by_worker=True))
    state, runs = None, []
    for count, steps in (workers, 9), (0, 9), (2, None):
        divided = "workers" if kind == "by worker" else None
        loader = load(make(files), num_workers=count, divided=divided)
        if state:
            loader.load_state_dict(state)
        runs.append(take(loader, steps))
        state = loader.state_dict()
    assert counted(*runs) == every_token(make(files))


def test_a_worker_that_dies_is_an_error():
    class Dying(IterableDataset):
        def __iter__(self):
            yield from Counting(150)
            import os

            os._exit(3)

    with pytest.raises(RuntimeError, match="ended with status 3"):
        take(load(Dying(), num_workers=1))


def test_the_layout_is_checked_again_when_a_longer_sample_comes():
    """This model computes a sample differently once the batch has a position past 32."""
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    model = make_model(max_position_embeddings=32, rope_scaling=rope, initializer_range=0.5)
    short = make_rows(90)

    def stream(last):
        return datasets.Dataset.from_list([*short, last]).to_iterable_dataset()

    assert take(load(stream(short[0]), 128, model=model, window=1))
    long = {"input_ids": list(range(90)), "labels": list(range(90))}
    loader = load(stream(long), 128, model=model, window=1)
    assert take(loader)
    assert loader.layout == "padded"
    loader = load(stream(long), 128, model=model, window=1, layout="packed")
    assert take(loader, 1)
    with pytest.raises(RuntimeError, match="cannot be packed"):
        take(loader)

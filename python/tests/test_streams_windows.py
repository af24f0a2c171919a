"""Which rows the windows of a stream hold, and how far ahead the stream is read."""

import itertools
import threading
from collections import Counter

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

import streams
from stream_kinds import KINDS, SIZES, shard_files, small_blocks, tokenized, two_components  # noqa: F401
from streams import Counting, counted, every_token, in_memory, load, numbers_in, take
from support import make_model, make_rows

pytestmark = pytest.mark.filterwarnings("ignore:in a window of .* (filler|split)")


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
    for module in "open_shard", "mixer":
        monkeypatch.setattr(f"lockstep._data.streams.{module}.MAX_READ_BYTES", 50_000)

    class Growing(IterableDataset):
        def __iter__(self):
            for self.read in itertools.count():
                yield [1] * (2 if self.read < 3000 else 900)

    loader = load(stream := Growing(), 1000)
    next(batch for batch in loader if batch["max_length_q"] == 900)
    assert stream.read < 3100
    mixture = two_components(probabilities=[0.75, 0.25], seed=0)
    monkeypatch.setattr("lockstep._data.streams.mixer.MAX_READ_BYTES", 1000)
    assert len(set(numbers_in(take(load(mixture))))) == pytest.approx(240, abs=12)


def test_a_stream_that_gives_each_row_once_loses_none():
    class Draining(IterableDataset):
        def __init__(self):
            self.rows = iter(Counting(200))

        def __iter__(self):
            return self.rows

    assert counted(take(load(Draining()))) == every_token(Counting(200))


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

"""Streams that worker processes read."""

import os
import random

import pytest
from torch.utils.data import IterableDataset, get_worker_info

import streams
from lockstep._errors import InputError
from stream_kinds import KINDS, shard_files, small_blocks  # noqa: F401
from streams import Counting, counted, every_token, load, numbers_in, take

pytestmark = pytest.mark.filterwarnings("ignore:in a window of .* (filler|split)")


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
            os._exit(3)

    with pytest.raises(RuntimeError, match="ended with status 3"):
        take(load(Dying(), num_workers=1))


def test_without_being_told_workers_never_lose_or_repeat_rows():
    class ByWorker(IterableDataset):
        def __init__(self, choose):
            self.choose = choose

        def __iter__(self):
            return iter(streams.rows(self.choose([1] * 70 + [*range(100)], get_worker_info())))

    strided = ByWorker(lambda numbers, info: numbers[info.id :: info.num_workers])
    for divided in None, "workers":
        assert len(numbers_in(take(load(strided, num_workers=2, divided=divided)))) == 170
    halved = ByWorker(lambda numbers, info: numbers[info.id :: 2])
    shuffled = ByWorker(lambda numbers, info: random.Random(info.id).sample(numbers, 170))
    for stream, divided in (halved, "workers"), (shuffled, False):
        with pytest.raises(ValueError, match="depends on which worker reads it"):
            load(stream, num_workers=2)
        assert len(numbers_in(take(load(stream, num_workers=2, divided=divided)))) == 170


def test_an_error_from_a_worker_keeps_the_options_that_it_names():
    class ByWorker(Counting):
        def __iter__(self):
            return iter(streams.rows(range(get_worker_info().id, 100, 2)))

    with pytest.raises(InputError) as raised:
        load(ByWorker(100), num_workers=2)
    assert raised.value.options == {"divided"}
    assert raised.value.hint.startswith("pass divided='workers'")

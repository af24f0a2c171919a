"""States of version 1 resume with the batches that the release which wrote them would serve.

To write the states again, run this file with that release's package first on PYTHONPATH.
"""

import json
import random
import tempfile
from pathlib import Path

import pytest
from datasets import interleave_datasets
from torch.utils.data import IterableDataset

import streams
from streams import Counting, counted, in_memory, load, numbers_in, take
from support import RELEASED

pytestmark = pytest.mark.filterwarnings("ignore:in a window of", "ignore:one worker reads")

STATES = RELEASED / "stream_states.json"
UNTIL_ALL_END = {"seed": 0, "stopping_strategy": "all_exhausted_without_replacement"}


class Reshuffling(IterableDataset):
    def __iter__(self):
        return iter(streams.rows(random.sample(range(150), 150)))


def languages(directory):
    shards = [streams.write_shards(directory / f"lang={n}", [50], first=50 * n) for n in range(3)]
    return streams.open_shards([path for [path] in shards]).map(streams.tokenize)


def mixture(weights):
    sources = [in_memory(range(first, first + 60), 2) for first in (0, 100, 200)]
    return interleave_datasets(sources, weights, **UNTIL_ALL_END)


def cached():
    cache = {}
    return lambda stored: cache.setdefault(streams.number_of(stored), stored)


# For each case: the stream, the epoch that was saved, and the loader's arguments.
CASES = {
    "same base names": (languages, 0, {}),
    "shuffled, second epoch": (lambda d: languages(d).shuffle(1, buffer_size=30), 1, {}),
    "a weight of 0": (lambda _: mixture([0.5, 0, 0.5]), 0, {}),
    "held out": (lambda _: in_memory(range(200), 3).skip(50), 0, {}),
    "a cache": (lambda _: in_memory(range(150), 3).map(cached()), 0, {}),
    "pytorch": (lambda _: Counting(150), 0, {}),
    "divided by worker": (lambda _: Counting(150, by_worker=True), 0, {"num_workers": 2}),
    "seeded by one worker": (lambda _: Reshuffling(), 0, {"num_workers": 1}),
    "seeded by two workers": (lambda _: Reshuffling(), 0, {"num_workers": 2}),
}


def resume(stream, state, **options):
    loader = load(stream, **options)
    loader.load_state_dict(state | {"consumed": list(map(bytes, state["consumed"]))})
    return loader


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_goes_on_with_the_same_batches(name, tmp_path):
    saved, (make, _, options) = json.loads(STATES.read_text())[name], CASES[name]
    assert saved["state"]["version"] == 1
    loader = resume(make(tmp_path), saved["state"], **options)
    first = take(loader, 3)
    again = load(make(tmp_path), **options)
    again.load_state_dict(loader.state_dict())
    assert [numbers_in([batch]) for batch in first + take(again)] == saved["rest"]


def test_a_component_that_a_released_state_left_out_can_be_given_a_weight():
    saved = json.loads(STATES.read_text())["a weight of 0"]
    rest = take(resume(mixture([0.2, 0.6, 0.2]), saved["state"]))
    expected = [*range(60), *range(100, 160), *range(200, 260)]
    assert sorted(saved["served"] + numbers_in(rest)) == expected
    assert set(counted(rest).values()) == {1}


def test_a_released_state_of_other_shards_is_refused():
    with pytest.raises(ValueError, match="has other shards"):
        resume(in_memory(range(150), 4), json.loads(STATES.read_text())["a cache"]["state"])


def write_states(directory):
    lines = []
    for name, (make, epoch, options) in CASES.items():
        loader = load(make(directory), **options)
        loader.set_epoch(epoch)
        steps = loader.steps()
        served = numbers_in([streams.tokens_in(next(steps)[0]) for _ in range(13)])
        state = loader.state_dict()
        state["consumed"] = list(map(list, state["consumed"]))
        rest = [numbers_in([streams.tokens_in(batch)]) for [batch] in steps]
        case = json.dumps({"state": state, "served": served, "rest": rest}, separators=(",", ":"))
        lines.append(f"{json.dumps(name)}:{case}")
    STATES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_states(Path(scratch))

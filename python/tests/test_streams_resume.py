"""A saved position in a stream is resumed exactly, or is refused."""

import io
import random
from collections import Counter

import datasets
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

import lockstep
import streams
from stream_kinds import (
    KINDS,
    Seeking,
    generate,
    shard_files,  # noqa: F401
    small_blocks,  # noqa: F401
    tokenized,
)
from streams import Counting, counted, every_token, in_memory, load, take

pytestmark = pytest.mark.filterwarnings("ignore:in a window of .* (filler|split)")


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

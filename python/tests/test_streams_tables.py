"""Stored tokens stay in arrays unless a function of the user's sees them."""

import datasets
import numpy as np
import pytest
from datasets import interleave_datasets

import streams
from stream_kinds import WITHOUT_REPLACEMENT, small_blocks  # noqa: F401
from streams import load, take

pytestmark = pytest.mark.filterwarnings("ignore:in a window of")


def stored(first=0, last_row=None):
    rows = [
        {**streams.row(n), "tags": [7, -1, 3] * 9, "text": "a"} for n in range(first, first + 150)
    ]
    rows[-1] |= last_row or {}
    return datasets.Dataset.from_list(rows).to_iterable_dataset(2)


def shuffled(stream, buffer_size=30):
    return stream.shuffle(1, buffer_size=buffer_size)


def mixed(*inputs):
    return interleave_datasets(list(inputs), [0.7, 0.3], 0, stopping_strategy=WITHOUT_REPLACEMENT)


REARRANGED = {
    "plain": lambda s: s,
    "shuffled twice": lambda s: shuffled(shuffled(s), 7),
    "selected": lambda s: shuffled(s).select_columns(["tags", "input_ids"]),
    "removed": lambda s: shuffled(shuffled(s).remove_columns("text"), 11),
    "renamed": lambda s: shuffled(s.rename_column("text", "name")),
    "sliced": lambda s: shuffled(s.skip(25).take(125)),
    "mixed": lambda s: shuffled(mixed(shuffled(s), stored(1000).skip(3))),
}


def collated(stream):
    def describe(rows):
        return [
            {name: (type(v), np.asarray(v).tolist()) for name, v in row.items()} for row in rows
        ]

    return list(load(stream, collate_fn=describe))


@pytest.mark.parametrize("kind", REARRANGED)
def test_rows_are_what_datasets_makes_of_them_but_no_list_of_tokens_is_made(kind, monkeypatch):
    def refuse(*_):
        raise AssertionError("datasets made Python objects of a table")

    stream = REARRANGED[kind](stored())
    with monkeypatch.context() as patch:
        patch.setattr(datasets.formatting.PythonFormatter, "format_batch", refuse)
        batches = collated(stream)
    assert {row["tags"][0] for batch in batches for row in batch} == {list}
    monkeypatch.setattr(
        "lockstep._data.streams.huggingface.tables.only_rearranges", lambda _: False
    )
    assert batches == collated(stream)


@pytest.mark.parametrize("kind", REARRANGED)
def test_a_function_of_the_users_sees_lists(kind):
    types = []
    stream = REARRANGED[kind](stored())
    assert take(load(stream.map(lambda row: types.append(type(row["input_ids"])) or row)))
    assert set(types) == {list}


@pytest.mark.parametrize("kind", REARRANGED)
@pytest.mark.parametrize("tokens", [None, [1, None]])
def test_a_null_is_refused(kind, tokens):
    stream = REARRANGED[kind](stored(last_row={"input_ids": tokens}))
    with pytest.raises(ValueError, match=r"row \d+ of shard .*: input_ids is .*None"):
        take(load(stream))


def test_a_cast_is_applied():
    stream = stored().skip(1).cast_column("text", datasets.ClassLabel(names=["b", "a"]))
    assert {row["text"][1] for batch in collated(stream) for row in batch} == {1}


def test_sliced_tables_resume_without_a_replay(capsys):
    first = take(loader := load(stored().skip(10)), 18)
    again = load(stored().skip(10))
    again.load_state_dict(loader.state_dict())
    assert sorted(streams.numbers_in(first, take(again))) == list(range(10, 150))
    assert "replaying" not in capsys.readouterr().err

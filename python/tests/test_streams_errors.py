"""What a stream cannot do is refused, and a bad row is named by its place."""

import pytest
from torch.utils.data import IterableDataset

import streams
from stream_kinds import shard_files, small_blocks, tokenized  # noqa: F401
from streams import Counting, load, take

pytestmark = pytest.mark.filterwarnings("ignore:in a window of .* (filler|split)")


def spoil(make):
    return lambda r: make(r) if r["text"] == "300" else streams.tokenize(r)


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        (lambda r: 1 / 0, "the stream failed in {}: ZeroDivisionError"),
        (lambda r: {"input_ids": None}, "{}: input_ids is None"),
        (lambda r: {"input_ids": [1] * 65}, "{}: a sample of 65 tokens exceeds the budget of 64"),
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

"""A stream of each kind that Lockstep reads in its own way, and fixtures for their tests."""

import itertools

import datasets
import pytest
from datasets import concatenate_datasets, interleave_datasets
from torch.utils.data import IterableDataset

import streams
from streams import Counting, in_memory

SIZES = [130, 3, 260, 40]
OTHER = 10_000  # the first row of a mixture's second component


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Make blocks so small that each shard of a test has several."""
    for module in "functions", "structure":
        monkeypatch.setattr(f"lockstep._data.streams.huggingface.{module}.MIN_BLOCK_ROWS", 20)


@pytest.fixture(name="files", scope="module")
def shard_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    return {kind: streams.write_shards(directory, SIZES, kind) for kind in ("parquet", "json")}


def generate(shards):
    for start in shards:
        yield from streams.rows(range(start, start + 90))


def twice(batch):
    rows = batch["input_ids"]
    return {"input_ids": [own for ids in rows for own in (ids, [t + 500 for t in ids])]}


def two_components(sizes=(300, 60), **options):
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
    "skip and take, stored tokens": lambda f: (
        in_memory(range(400), 3).skip(90).take(250).shuffle(8)
    ),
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
    "mixture": lambda f: two_components(
        probabilities=[0.6, 0.4], seed=0, stopping_strategy=WITHOUT_REPLACEMENT
    ).filter(lambda r: len(r["input_ids"]) > 4),
    "repeated mixture": lambda f: (
        two_components((90, 60), stopping_strategy=WITHOUT_REPLACEMENT)
        .shuffle(6, buffer_size=30)
        .repeat(2)
    ),
    "pytorch": lambda f: Counting(400),
    "seeking": lambda f: Seeking(),
    "forgetting": lambda f: Forgetting(),
}

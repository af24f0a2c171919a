"""Streams on real ranks."""

import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter

import datasets
import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

import streams
from forked import DIED, error_of, fork
from streams import Counting, counted, every_token, in_memory, load, take
from support import backward_unpacked, gradients, make_model, make_rows

ALL = every_token(Counting(300))
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(streams.rows(random.Random().sample(range(300), 300)))


class Reshuffling(IterableDataset):
    def __iter__(self):
        return iter(streams.rows(random.sample(range(300), 300)))


def served_whole(rank):
    """Return streams that together hold rows 0 to 299, and the loader's arguments for each."""
    whole = in_memory(range(300), 6)
    return {
        "shards": (whole.shuffle(0, buffer_size=30), {}),
        "shards, workers": (whole, FORKED),
        "fewer shards than ranks": (in_memory(range(300), 2), {}),
        "split by node": (split_dataset_by_node(whole, rank, 3), {}),
        "split, then taken": (split_dataset_by_node(whole, rank, 3).take(100), {}),
        "sharded by hand": (whole.shard(3, rank), {}),
        "sharded, one empty": (in_memory(range(300), 2).filter(lambda _: rank == 1), {}),
        "filtered by rank": (whole.filter(lambda r: r["input_ids"][0] // 1000 % 3 == rank), {}),
        "pytorch": (Counting(300), {}),
        "pytorch, workers": (Counting(300), FORKED),
        "by rank": (Counting(300, by_rank=True), {}),
        "by worker": (Counting(300, by_worker=True), FORKED),
        "by both": (Counting(300, by_rank=True, by_worker=True), FORKED),
        "said to be divided": (Counting(300, True, True), {"divided": True, **FORKED}),
        "said to be whole": (Unseeded(), {"divided": False}),
        "random on each rank": (Reshuffling(), {}),
    }


def bad(stored):
    return {"input_ids": [0.5]} if stored["text"] == "250" else streams.tokenize(stored)


def three_ranks(rank, paths):
    random.seed(rank)
    served = {name: take(load(s, **options)) for name, (s, options) in served_whole(rank).items()}

    read = []
    stream = streams.open_shards(paths).map(lambda r: read.append(r) or streams.tokenize(r))
    served["uneven shards"] = take(load(stream))

    by_rank = load(Counting(300, by_rank=True))
    first = take(by_rank, 5)
    again = load(Counting(300, by_rank=True), 100)
    again.load_state_dict(by_rank.state_dict())
    served["by rank, resumed"] = first + take(again)

    failing = streams.open_shards(paths).map(bad)
    errors = {
        "bad row": lambda: take(load(failing)),
        "bad row in a worker": lambda: take(load(failing, **FORKED)),
        "unseeded": lambda: load(Unseeded()),
        "seeds": lambda: load(in_memory(range(300), 6).shuffle(rank)),
        "order of files": lambda: load(
            streams.open_shards(paths[rank:] + paths[:rank]).map(streams.tokenize)
        ),
        "window": lambda: load(Counting(300), window=rank + 1),
        "fewer parts": lambda: load(Counting(300)).load_state_dict(by_rank.state_dict()),
    }
    return served, len(read), {name: error_of(action) for name, action in errors.items()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    paths = streams.write_shards(tmp_path_factory.mktemp("shards"), [40, 70, 5, 45, 60, 80], "json")
    return list(zip(*fork(3, three_ranks, paths), strict=True))


def test_every_token_is_served_once_and_ranks_end_together(results):
    for name in results[0][0]:
        runs = [served[name] for served in results[0]]
        assert counted(*runs) == ALL, name
        assert len(set(map(len, runs))) == 1, name


def test_each_rank_tokenizes_about_its_share(results):
    looked_at = 32  # by every rank, at the start
    assert sum(results[1]) == 300 + 3 * looked_at
    assert max(results[1]) - looked_at <= 150


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bad row", "row 30 of shard 5 (part-5.json): input_ids is [0.5]"),
        ("bad row in a worker", "row 30 of shard 5 (part-5.json): input_ids is [0.5]"),
        ("unseeded", "pass divided=False"),
        ("seeds", "the same seed on all ranks"),
        ("order of files", "disagree on the stream's shards"),
        ("window", "ranks disagree on window"),
        ("fewer parts", "came divided into 3"),
    ],
)
def test_an_error_is_one_on_all_ranks(results, name, message):
    for errors in results[2]:
        assert errors[name].startswith("ValueError")
        assert message in errors[name]


def pairs():
    """Return pairs with a common prompt."""
    rows = make_rows(24, longest=30, seed=3)
    return [
        {"input_ids": prompt + own["input_ids"], "labels": [-100] * len(prompt) + own["labels"]}
        for first in range(0, 24, 2)
        for prompt in [[first, 5, 6, 7, 8]]
        for own in rows[first : first + 2]
    ]


LAYOUTS = {
    "packed": (64, {}),
    "padded": (70, {"layout": "padded"}),
    "shared": (70, {"group_size": 2, "share_prefixes": True}),
    "cut": (20, {"context_parallel": True}),
}


def epoch_gradients(rank):
    """Return the gradient of each layout's summed loss over an epoch."""
    found = {}
    for name, (max_tokens, options) in LAYOUTS.items():
        model = DistributedDataParallel(make_model())
        stream = datasets.Dataset.from_list(pairs()).to_iterable_dataset(2)
        loader = load(stream, max_tokens, model=model, window=2, **options)
        for batch in loader:
            (model(**batch).loss * batch["num_items_in_batch"] * 2).backward()
        found[name] = gradients(model).tolist()
    return found


def test_each_layout_gives_the_gradient_of_the_samples_alone():
    backward_unpacked(model := make_model(), pairs())
    labels = sum(label != -100 for row in pairs() for label in row["labels"][1:])
    for found in fork(2, epoch_gradients):
        for name, gradient in found.items():
            torch.testing.assert_close(
                torch.tensor(gradient) / labels, gradients(model), msg=name, atol=1e-6, rtol=1e-4
            )


SIZES = [900, 40, 1300, 560, 800]


def train_until_killed(rank, paths, checkpoint, seconds, options):
    """The "model" counts how often it has been trained on each token."""
    stream = streams.open_shards(paths).shuffle(7, buffer_size=200)
    stream = stream.map(streams.tokenize_batch, batched=True, batch_size=100)
    loader = load(stream, too_long="split", **options)
    counts = torch.zeros(sum(SIZES), 24)
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        counts = saved["counts"]
        loader.load_state_dict(saved["loader"])
    with contextlib.suppress(*[RuntimeError] if seconds else []):  # when another rank goes first
        for number, step in enumerate(loader.steps()):
            if seconds and number == 0:
                threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()
            update = torch.zeros_like(counts)
            for token in counted(map(streams.tokens_in, step)).elements():
                update[divmod(token, streams.PLACES)] += 1
            dist.all_reduce(update)
            counts += update
            if rank == 0:
                torch.save({"counts": counts, "loader": loader.state_dict()}, f"{checkpoint}.new")
                os.replace(f"{checkpoint}.new", checkpoint)
            time.sleep(0.01 if seconds else 0)
    time.sleep(60 if seconds else 0)


def test_every_token_counts_once_over_twenty_kills(tmp_path):
    paths, checkpoint = streams.write_shards(tmp_path, SIZES, "json"), tmp_path / "checkpoint"
    draw = random.Random(0)
    for _ in range(20):
        ranks, options = draw.randint(1, 3), {"max_tokens": draw.choice([16, 64, 100])}
        arguments = paths, checkpoint, draw.uniform(0.001, 0.12), options
        assert fork(ranks, train_until_killed, *arguments) == [DIED] * ranks
    assert not torch.load(checkpoint)["loader"]["finished"]
    assert torch.load(checkpoint)["counts"].any()
    fork(2, train_until_killed, paths, checkpoint, None, {"max_tokens": 2000})
    counts = torch.load(checkpoint)["counts"]
    found = {
        row * streams.PLACES + place: counts[row, place] for row, place in counts.nonzero().tolist()
    }
    assert Counter({token: int(n) for token, n in found.items()}) == every_token(
        Counting(sum(SIZES))
    )

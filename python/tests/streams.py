"""Small streams, whose every token says which row and place it is."""

import itertools
import random
from collections import Counter

import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

import lockstep

PLACES = 1000


def row(number, longest=24):
    length = random.Random(number).randint(2, longest)
    return {"input_ids": [number * PLACES + place for place in range(length)]}


def rows(numbers, longest=24):
    return [row(number, longest) for number in numbers]


def tokenize(stored):
    return row(int(stored["text"]))


def tokenize_batch(stored):
    return {"input_ids": [row(int(text))["input_ids"] for text in stored["text"]]}


def number_of(stored):
    return stored["input_ids"][0] // PLACES


def first_of_each():
    """Return a filter that removes duplicates."""
    seen = set()
    return lambda stored: not (number_of(stored) in seen or seen.add(number_of(stored)))


def first_of_each_from(start):
    """Return a filter whose state does not change before the row with a certain number."""
    is_new = first_of_each()
    return lambda stored: number_of(stored) < start or is_new(stored)


def write_shards(directory, sizes, kind="parquet", first=0):
    """Write shards whose text is each row's number, and return their paths."""
    import datasets

    directory.mkdir(parents=True, exist_ok=True)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=first))
    paths = []
    for number, (start, stop) in enumerate(bounds):
        paths.append(str(directory / f"part-{number}.{kind}"))
        shard = datasets.Dataset.from_dict({"text": [f"{n}" for n in range(start, stop)]})
        getattr(shard, f"to_{kind}")(paths[-1], batch_size=50)
    return paths


def open_shards(paths):
    import datasets

    kind = paths[0].rpartition(".")[2]
    return datasets.load_dataset(kind, data_files=paths, split="train", streaming=True)


def in_memory(numbers, shards):
    import datasets

    return datasets.Dataset.from_list(rows(numbers)).to_iterable_dataset(shards)


class Counting(IterableDataset):
    """Rows in order, perhaps without end, and perhaps only a rank's or a worker's."""

    def __init__(self, count, by_rank=False, by_worker=False, longest=24):
        self.count, self.by_rank, self.by_worker, self.longest = count, by_rank, by_worker, longest

    def __iter__(self):
        numbers = itertools.islice(itertools.count(), self.count)
        if self.by_rank:
            numbers = itertools.islice(numbers, dist.get_rank(), None, dist.get_world_size())
        if self.by_worker and (info := get_worker_info()):
            numbers = itertools.islice(numbers, info.id, None, info.num_workers)
        return (row(number, self.longest) for number in numbers)


def load(stream, max_tokens=64, **options):
    return lockstep.PackedLoader(stream, max_tokens, **{"model": None, "window": 4, **options})


def tokens_in(batch):
    """Return the tokens that a batch trains on. Filler has no labels."""
    real = (batch["labels"] != -100).any() or batch["input_ids"].shape[1] == 1
    return batch["input_ids"].flatten().tolist() if real else []


def take(loader, steps=None):
    """Return the tokens of each batch of so many steps."""
    return [tokens_in(b) for step in itertools.islice(loader.steps(), steps) for b in step]


def numbers_in(*runs):
    return [t // PLACES for batches in runs for batch in batches for t in batch if t % PLACES == 0]


def counted(*runs):
    return Counter(token for batches in runs for batch in batches for token in batch)


def every_token(stream):
    return Counter(token for sample in stream for token in list(sample["input_ids"]))

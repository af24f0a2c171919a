import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict, Features, LargeList, List, Value, concatenate_datasets
from torch.utils.data import DataLoader

from lockstep import PackedCollator, PackedLoader, PackedSampler
from support import backward_unpacked, gradients, make_model, make_rows, rows_in

ROWS = make_rows(60)


def served(loader):
    """Return the token sequences of an epoch, in order."""
    return [
        tokens.tolist()
        for batch in loader
        for tokens in batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())
    ]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_change_nothing(context):
    options = {"too_long": "split", "align": 4, "gradient_accumulation_steps": 2}
    plain = PackedLoader(ROWS, 16, model=None, **options)
    workers = PackedLoader(
        ROWS,
        16,
        model=None,
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context=context,
        **options,
    )
    for epoch in range(2):
        plain.set_epoch(epoch)
        workers.set_epoch(epoch)
        torch.testing.assert_close(list(workers), list(plain), rtol=0, atol=0)


def test_a_wrapped_collator_keeps_the_alignment():
    wrapped = PackedLoader(
        ROWS, 64, model=None, align=8, collate_fn=lambda rows: PackedCollator()(rows)
    )
    assert {length % 8 for length in map(len, served(wrapped))} == {0}
    assert any(len(row["input_ids"]) % 8 for row in ROWS)


def test_a_misused_sampler_says_what_to_do():
    dataset, lengths = Dataset.from_list(ROWS), [len(row["input_ids"]) for row in ROWS]
    with pytest.raises(TypeError, match="wrap the dataset"):
        list(DataLoader(dataset, batch_sampler=PackedSampler(lengths, 4, too_long="split")))
    with pytest.raises(TypeError, match="as batch_sampler"):
        list(DataLoader(dataset, sampler=PackedSampler(lengths, 64)))


def test_steps_are_the_batches_in_groups_with_their_label_count():
    loader = PackedLoader(ROWS, 64, model=None, gradient_accumulation_steps=3)
    steps = list(loader.steps())
    loader.set_epoch(0)
    assert [rows_in(b) for step in steps for b in step] == [rows_in(b) for b in loader]
    assert [len(step) for step in steps] == [3] * (len(loader) // 3)
    for step in steps:
        labels = [x for batch in step for row in rows_in(batch) for x in ROWS[row]["labels"][1:]]
        assert [b["num_items_in_batch"] for b in step] == [len(labels) - labels.count(-100)] * 3


def test_ranks_without_a_process_group_still_count_the_whole_step():
    model, loaders = (
        make_model(),
        [PackedLoader(ROWS, 64, model=None, num_replicas=3, rank=r) for r in range(3)],
    )
    batches = [next(iter(loader)) for loader in loaders]
    sum(model(**batch).loss for batch in batches).backward()
    packed = gradients(model)
    model.zero_grad()
    backward_unpacked(model, [ROWS[row] for batch in batches for row in rows_in(batch)])
    torch.testing.assert_close(packed, gradients(model))


def test_long_rows_are_served_in_pieces_or_truncated():
    rows = [list(range(1, 24)), [50, 51]]
    pieces = [list(range(1, 11)), list(range(11, 21)), [21, 22, 23], [50, 51]]
    assert sorted(served(PackedLoader(rows, 10, model=None, too_long="split"))) == pieces
    with pytest.warns(UserWarning, match="13 tokens"):
        assert (
            sorted(served(PackedLoader(rows, 10, model=None, too_long="truncate"))) == pieces[::3]
        )


def with_padding(row, side):
    pad = 24 - len(row["input_ids"])
    join = (lambda a, b: a + b) if side == "right" else (lambda a, b: b + a)
    return {
        "input_ids": join(row["input_ids"], [0] * pad),
        "attention_mask": join([1] * len(row["input_ids"]), [0] * pad),
    }


def tokens_as(feature):
    columns = {"input_ids": [row["input_ids"] for row in ROWS]}
    return Dataset.from_dict(columns, Features(input_ids=feature))


def padded(side):
    return Dataset.from_list([with_padding(row, side) for row in ROWS])


STORED = {
    "lists": lambda: Dataset.from_list(ROWS),
    "large lists": lambda: tokens_as(LargeList(Value("uint16"))),
    "chunks": lambda: concatenate_datasets([Dataset.from_list(r) for r in (ROWS[:7], ROWS[7:])]),
    "full masks": lambda: Dataset.from_list(
        [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in ROWS]
    ),
    "left padding": lambda: padded("left"),
    "right padding": lambda: padded("right"),
    "fixed size": lambda: padded("right").cast_column("attention_mask", List(Value("bool"), 24)),
}
VIEWS = {
    "whole": lambda d: d,
    "slice": lambda d: d.select(range(5, 41)),
    "select": lambda d: d.select([9, 3, 3, 40, 17]),
    "filter": lambda d: d.filter(lambda _, i: i % 3, with_indices=True),
    "shuffle of a slice": lambda d: d.select(range(3, 50)).shuffle(seed=1),
    "slice of a shuffle": lambda d: d.shuffle(seed=1).select(range(3, 50)),
    "torch format": lambda d: d.shuffle(seed=2).with_format("torch"),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("stored", STORED)
def test_serves_a_hugging_face_dataset(stored, view):
    numbers = VIEWS[view](Dataset.from_dict({"n": range(60)}))["n"]
    expected = sorted(ROWS[n]["input_ids"] for n in numbers)
    assert sorted(served(PackedLoader(VIEWS[view](STORED[stored]()), 64, model=None))) == expected


def test_takes_lengths_without_reading_every_row(monkeypatch):
    dataset = Dataset.from_dict({"input_ids": [[1, 2, 3]] * 5000}).shuffle(seed=0)
    reads, read = [], Dataset._getitem
    monkeypatch.setattr(Dataset, "_getitem", lambda d, key: reads.append(key) or read(d, key))
    assert PackedLoader(dataset, 30, model=None).batch_sampler.summary()["tokens"] == 15_000
    assert 0 < len(reads) < 40


def test_a_transform_decides_the_lengths():
    halves = Dataset.from_list(ROWS).with_transform(
        lambda rows: {"input_ids": [tokens[::2] for tokens in rows["input_ids"]]}
    )
    assert sorted(served(PackedLoader(halves, 64, model=None))) == [
        row["input_ids"][::2] for row in ROWS
    ]


@pytest.mark.parametrize("make", [list, lambda rows: Dataset.from_list(rows).shuffle(seed=0)])
def test_lengths_and_groups_can_be_columns(make):
    rows = [{**r, "n": len(r["input_ids"]), "prompt": f"p{i % 20}"} for i, r in enumerate(ROWS)]

    def collate(rows):
        return PackedCollator()(rows) | {"prompts": [row["prompt"] for row in rows]}

    loader = PackedLoader(
        make(rows), 128, model=None, lengths="n", groups="prompt", collate_fn=collate
    )
    prompts = [set(batch["prompts"]) for batch in loader]
    assert sum(map(len, prompts)) == len(set.union(*prompts)) == 20


def test_moves_tensors_to_the_device():
    batch = next(iter(PackedLoader(ROWS, 64, model=None, device="meta")))
    assert {value.device.type for value in batch.values() if torch.is_tensor(value)} == {"meta"}
    assert type(batch["max_length_q"]) is int


def test_stale_lengths_are_an_error_not_an_overfull_batch():
    loader = PackedLoader([[1, 2], [1, 2, 3, 4, 5]], 4, model=None, lengths=[2, 2])
    with pytest.raises(ValueError, match="row 1 has 5 tokens, but was planned with 2"):
        list(loader)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (lambda: Dataset.from_dict({"text": ["hi"]}), {}, "no input_ids, only text"),
        (lambda: Dataset.from_dict({"input_ids": [[1], None]}), {}, "row 1: input_ids is None"),
        (lambda: Dataset.from_dict({"input_ids": [[1], None] + [[1]] * 98}), {}, "row 1: .* null"),
        (lambda: iter(ROWS), {}, "is not an IterableDataset"),
        (lambda: DatasetDict(train=Dataset.from_list(ROWS)), {}, r"dataset\['train'\]"),
        (lambda: Dataset.from_list(ROWS), {"groups": "id"}, "no column 'id'"),
        (lambda: Dataset.from_list(ROWS).select([]), {}, "the dataset is empty"),
        (lambda: ROWS, {"lengths": np.ones(59, int)}, "59 values for 60 rows"),
        (lambda: ROWS, {"batch_size": 8}, "takes no batch_size"),
        (lambda: ROWS, {"in_order": False}, "would mix up the steps"),
    ],
)
def test_bad_input_is_explained(dataset, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PackedLoader(dataset(), 64, model=None, **options)

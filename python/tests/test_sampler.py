import array
import pickle
import warnings

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lockstep import MultipackDistributedBatchSampler, PackedDataset, PackedSampler, Piece
from support import all_ranks, every_token, make_lengths, spans, tokens_served

LENGTHS = make_lengths(200)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=60).filter(any),
    max_tokens=st.integers(8, 40),
    ranks=st.integers(1, 4),
    accumulation=st.integers(1, 3),
    align=st.sampled_from([1, 3, 8]),
    max_samples=st.none() | st.integers(1, 4),
    shuffle=st.booleans(),
    layout=st.sampled_from(["packed", "padded"]),
    epoch=st.integers(0, 3),
)
def test_every_token_is_served_once_within_budget(
    lengths, max_tokens, ranks, accumulation, align, max_samples, shuffle, layout, epoch
):
    options = {"align": align, "max_samples": max_samples, "shuffle": shuffle, "too_long": "split"}
    options["layout"], batches = layout, []
    for sampler in all_ranks(
        lengths, max_tokens, ranks, gradient_accumulation_steps=accumulation, **options
    ):
        sampler.set_epoch(epoch)
        own = list(sampler)
        assert len(sampler) == sampler.summary()["steps"] * accumulation == len(own)
        batches += own
    assert tokens_served(batches) == every_token(lengths)
    for batch in batches:
        sizes = [-(-(stop - start) // align) * align for _, start, stop in spans(batch)]
        assert 0 < (sum(sizes) if layout == "packed" else len(sizes) * max(sizes)) <= max_tokens
        assert len(batch) <= (max_samples or max_tokens)


def test_order_follows_seed_and_epoch_alone():
    def batches(seed, epoch):
        sampler = PackedSampler(LENGTHS, 64, seed=seed)
        sampler.set_epoch(epoch)
        return list(sampler)

    assert batches(1, 2) == batches(1, 2)
    assert batches(1, 2) != batches(1, 3)
    assert batches(1, 2) != batches(2, 2)


def test_efficiency_is_tokens_over_budget():
    sampler = PackedSampler(LENGTHS, 64, 3, 1)
    assert sampler.efficiency() == pytest.approx(sum(LENGTHS) / (len(sampler) * 3 * 64), abs=1e-4)


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        lambda x: np.array(x, np.uint8),
        lambda x: np.array(x, np.uint64),
        lambda x: np.array(x, ">i2"),
        lambda x: np.array(x, object),
        lambda x: np.repeat(np.array(x, np.int32), 2)[::2],
        lambda x: array.array("H", x),
        lambda x: pa.chunked_array([x[:50], x[50:]]),
        torch.tensor,
    ],
)
def test_accepts_any_integer_sequence(convert):
    assert list(PackedSampler(convert(LENGTHS), np.int64(64))) == list(PackedSampler(LENGTHS, 64))


def test_is_unaffected_by_later_changes_to_the_callers_array():
    lengths = np.array(LENGTHS, np.int32)
    sampler = PackedSampler(lengths, 64)
    lengths[:] = 1
    sampler.set_epoch(1)
    assert tokens_served(sampler) == every_token(LENGTHS)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([], {}, "lengths is empty"),
        ([1.5], {}, "float64 values, not integers"),
        ([1, None], {}, "object values, not integers"),
        ([[1, 2], [3]], {}, "holds sequences"),
        ([[1, 2]], {}, r"has shape \(1, 2\)"),
        ((n for n in [1]), {}, "is a generator"),
        ([3, -1], {}, "^row 1: length -1"),
        ([3, 2**32 + 3], {}, "^row 1: length 4294967299"),
        ([0, 0], {}, "^no sample has any tokens"),
        (
            [4, 11, 4, 12],
            {},
            "^row 1: .*11 tokens.* 2 such samples.*\n"
            "hint: raise max_tokens to \\d+, or choose too_long='truncate', 'drop' or 'split'$",
        ),
        ([4], {"too_long": "wrap"}, "^too_long must be .*not .wrap"),
        ([4], {"gradient_accumulation_steps": 0}, "^gradient_accumulation_steps is 0, but"),
        ([4], {"hidden_size": 2**40}, "^hidden_size must be"),
        ([4], {"seed": -1}, "^seed is -1, but"),
        (
            [4],
            {"drop_last": True, "num_replicas": 2, "rank": 0},
            "leave out drop_last, or lower max_tokens",
        ),
        ([4], {"num_replicas": 2, "rank": 2}, "rank is 2, but must be from 0 to 1"),
        ([4], {"num_replicas": 2}, "needs a rank"),
        ([4, 4, 4], {"group_size": 2}, "3 rows do not divide into groups of 2"),
        ([4, 4], {"groups": [1]}, "there are 2 rows"),
        ([4, 4], {"groups": ["a", None]}, "missing keys"),
        ([4, 4], {"groups": [0, 0], "group_size": 2}, "only one of"),
        ([1, 1, 6, 6], {"group_size": 2}, "^row 2: a group of 12 tokens"),
    ],
)
def test_bad_input_is_explained_in_pythons_terms(lengths, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        PackedSampler(lengths, 10, **options)
    assert "--" not in str(caught.value)
    assert ".npy" not in str(caught.value)


def test_refuses_to_give_every_rank_all_the_data(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(RuntimeError, match="every rank would train on all the data"):
        PackedSampler(LENGTHS, 64)


def test_what_is_left_out_is_warned_of_by_rank_zero():
    with pytest.warns(UserWarning, match="tokens") as caught:
        first = PackedSampler([4, 0, 15, 6], 10, 2, 0, too_long="drop")
    assert len(caught) == 2
    assert {warning.filename for warning in caught} == {__file__}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        second = PackedSampler([4, 0, 15, 6], 10, 2, 1, too_long="drop")
    assert sorted([*first, *second]) == [[0], [3]]


def test_filler_is_marked_and_masked():
    with pytest.warns(UserWarning, match=r"check batch\.filler"):
        batches = [batch for sampler in all_ranks([3, 3, 3], 10, 4) for batch in sampler]
    assert sorted(row for batch in batches if not batch.filler for row in batch) == [0, 1, 2]
    (filler,) = [batch for batch in batches if batch.filler]
    (row,) = PackedDataset([[1, 2, 3]] * 3).__getitems__(filler)
    assert row["labels"].tolist() == [-100] * 3


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_a_cut_row_cannot_be_served_whole_by_mistake(container):
    dataset = container([list(range(15))])
    with pytest.warns(UserWarning, match="truncated"):
        sampler = PackedSampler([15], 10, too_long="truncate")
    assert list(sampler) == [[Piece(0, 0, 10)]]
    with pytest.raises((TypeError, IndexError, RuntimeError)):
        list(DataLoader(dataset, batch_sampler=sampler))
    (batch,) = DataLoader(PackedDataset(dataset), batch_sampler=sampler)
    assert batch["input_ids"].tolist() == [list(range(10))]


@pytest.mark.parametrize(
    ("options", "members"),
    [
        ({"group_size": 4}, lambda row: range(row - row % 4, row - row % 4 + 4)),
        ({"groups": [f"p{i % 50}" for i in range(200)]}, lambda row: range(row % 50, 200, 50)),
        ({"groups": [-(i % 50) << 40 for i in range(200)]}, lambda row: range(row % 50, 200, 50)),
    ],
    ids=["size", "strings", "hashes"],
)
def test_a_group_is_adjacent_and_in_order(options, members):
    batches = [batch for sampler in all_ranks(LENGTHS, 200, 2, **options) for batch in sampler]
    assert tokens_served(batches) == every_token(LENGTHS)
    for batch in batches:
        assert batch == [row for first in batch[::4] for row in members(first)]


def test_pickles_without_its_plan():
    sampler = PackedSampler(np.full(50_000, 5), 64)
    sampler.set_epoch(3)
    batches = list(sampler)
    sampler.set_epoch(3)
    pickled = pickle.dumps(sampler)
    assert len(pickled) < 4 * 50_000 + 4000  # the lengths alone
    assert list(pickle.loads(pickled)) == batches


def test_multipack_keeps_its_interface_and_order():
    samplers = [
        MultipackDistributedBatchSampler(
            batch_max_length=64, lengths=np.array(LENGTHS), num_replicas=2, rank=rank
        )
        for rank in range(2)
    ]
    steps = [np.concatenate(step) for step in zip(*(s.iter() for s in samplers), strict=True)]
    assert [row for step in steps for row in sorted(step)] == list(range(200))
    assert samplers[0].estimate_num_batches() == len(steps)
    assert samplers[0].efficiency() == pytest.approx(sum(LENGTHS) / (len(steps) * 128), abs=1e-4)


def test_multipack_drops_a_last_batch_when_asked():
    with pytest.warns(UserWarning, match="left out 1 sample"):
        sampler = MultipackDistributedBatchSampler(10, np.array([5, 5, 5]), 1, 0, True)
    assert [batch.tolist() for batch in sampler.iter()] == [[0, 1]]

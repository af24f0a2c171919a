import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep import PackedCollator, PackedDataset, Piece
from support import make_model, make_rows


def test_equals_the_flattening_collator_of_transformers():
    from transformers import DataCollatorWithFlattening

    rows = make_rows(9)
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)
    ours = PackedCollator()(rows)
    assert ours.pop("use_cache") is False
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)  # keys and dtypes too


def test_alignment_pads_each_sample_at_its_end():
    batch = PackedCollator(align=4)([[5, 6, 7, 8, 9], [3], [1, 2, 3, 4]])
    x = -100
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9, 0, 0, 0, 3, 0, 0, 0, 1, 2, 3, 4]]
    assert batch["labels"].tolist() == [[x, 6, 7, 8, 9, x, x, x, x, x, x, x, x, 2, 3, 4]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4, 4, 4, 4, 0, 1, 1, 1, 0, 1, 2, 3]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 8, 12, 16]
    assert batch["max_length_q"] == 8


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gpt2", {}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10.0}}),
    ],
    ids=["learned positions", "dynamic rope"],
)
def test_alignment_changes_no_real_token_even_at_the_longest_position(family, overrides):
    model = make_model(family, max_position_embeddings=10, initializer_range=0.3, **overrides)
    samples = [list(range(1, 11)), [7], [4, 5, 6]]
    batch = PackedCollator(align=8)(samples)
    logits = model(**batch).logits[0]
    for sample, start in zip(samples, batch["cu_seq_lens_q"].tolist(), strict=False):
        alone = model(input_ids=torch.tensor([sample])).logits[0]
        torch.testing.assert_close(logits[start : start + len(sample)], alone)


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [4, 5, 6], "labels": [-100, -100, 6]},
        {"input_ids": np.array([4, 5, 6], np.uint16), "completion_mask": [0, 0, 1]},
        {"input_ids": torch.tensor([4, 5, 6]), "assistant_masks": [False, False, True]},
        {"input_ids": [4, 5, 6], "completion_mask": [0, 1, 1], "assistant_masks": [1, 0, 1]},
        {"input_ids": [4, 5, 6], "loss_mask": [0.0, 0.0, 1.0], "text": "abc", "tags": [7]},
        {"input_ids": [4, 5, 6], "labels": [4, 5, 6], "response_mask": [0, 0, 1]},
        {"input_ids": [4, 5, 6], "labels": [4, -100, 6], "token_type_ids": [0, 0, 0]},
        {"input_ids": [4, 5, 6, 0], "labels": [-100, -100, 6, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [0, 4, 5, 6], "labels": [0, 4, -100, 6], "attention_mask": [0, 1, 1, 1]},
    ],
)
def test_rows_as_people_have_them(row):
    batch = PackedCollator()([row])
    assert batch["input_ids"].tolist() == [[4, 5, 6]]
    assert batch["labels"].tolist() == [[-100, -100, 6]]


def test_leaves_its_rows_alone():
    tokens = np.array([4, 5, 6])
    PackedCollator()([{"input_ids": tokens, "labels": tokens}])
    assert tokens.tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "hi"}, "row 1 has no input_ids, only text\nhint: tokenize"),
        ("some text", "row 1: input_ids is 'some text', not a flat sequence"),
        ({"input_ids": None}, "row 1: input_ids is None"),
        ({"input_ids": [[1, 2]]}, "no batch dimension"),
        ({"input_ids": [[1, 2], [3]]}, "not a flat sequence"),
        ({"input_ids": [1.5]}, "not a flat sequence of integers"),
        ({"input_ids": [1, 2], "labels": 1}, "row 1: labels is 1"),
        ({"input_ids": [1, 2], "labels": [2]}, "row 1 has 2 input_ids but 1 values in labels"),
        ({"input_ids": [1, 2], "loss_mask": [1, 0.5]}, "row 1: loss_mask holds 0.5"),
        ({"input_ids": [1, 2], "attention_mask": [1, -1]}, "row 1: attention_mask holds -1"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(ValueError, match=message):
        PackedDataset([[1], row])[1]


values = st.recursive(
    st.none() | st.booleans() | st.integers(-200, 200) | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=6,
) | st.lists(st.integers(0, 2), min_size=3, max_size=3)
columns = st.sampled_from(
    ["input_ids", "labels", "attention_mask", "completion_mask", "position_ids", "other"]
)


@given(st.dictionaries(columns, values) | values)
def test_any_row_is_read_consistently_or_refused(row):
    try:
        read = PackedDataset([row])[0]
    except ValueError as error:
        assert str(error).startswith("row 0")  # noqa: PT017
    else:
        assert read["input_ids"].dtype == read["labels"].dtype == np.int64
        assert read["input_ids"].shape == read["labels"].shape == (len(read["input_ids"]),)


def test_a_piece_cuts_every_column_that_has_a_value_a_token():
    row = {"input_ids": [1, 2, 3, 4], "weights": [0.1, 0.2, 0.3, 0.4], "name": "four", "tags": [9]}
    piece = PackedDataset([row])[Piece(0, 1, 3)]
    assert piece["input_ids"].tolist() == piece["labels"].tolist() == [2, 3]
    assert piece["weights"].tolist() == [0.2, 0.3]
    assert (piece["name"], piece["tags"]) == ("four", [9])

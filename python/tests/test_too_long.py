"""The limit on a sample, and the labels that it costs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel

from kinds import texts, tiny
from lockstep import PackedLoader
from support import make_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def longest(loader):
    return max(batch.get("max_length_q", batch["input_ids"].shape[1]) for batch in loader)


def test_pieces_stay_within_the_models_context():
    model, rows = tiny("gpt2", max_position_embeddings=32), texts([100, 9])
    loader = PackedLoader(rows, 128, model=model, too_long="split")
    assert longest(loader) == 32
    assert all(model(**batch).loss.isfinite() for batch in loader)
    assert longest(PackedLoader(rows, 128, model=model, too_long="split", max_length=20)) == 20
    with pytest.raises(ValueError, match=r"^row 0: a sample of 100 tokens exceeds max_length 32"):
        PackedLoader(rows, 128, model=model)


def test_a_context_does_not_count_the_positions_that_are_kept_for_padding():
    model = tiny("roberta", AutoModel, max_position_embeddings=34, pad_token_id=1)
    assert longest(PackedLoader([[5] * 100], 128, model=model, too_long="split")) == 32


def test_rotary_positions_may_run_past_the_context():
    model = tiny("llama", max_position_embeddings=32)
    assert longest(PackedLoader(texts([100, 9]), 128, model=model)) == 100


def test_lost_labels_are_warned_of():
    with pytest.warns(UserWarning, match=r"losing 80 tokens .*; 60 labels are lost"):
        PackedLoader(texts([100], prompt=40), 128, model=None, max_length=20, too_long="truncate")


@given(
    options=st.fixed_dictionaries(
        {
            "too_long": st.sampled_from(["truncate", "drop", "split"]),
            "max_length": st.integers(12, 30),
            "align": st.sampled_from([1, 4]),
            "layout": st.sampled_from(["packed", "padded"]),
        }
    ),
    grouped=st.booleans(),
    masked=st.booleans(),
)
def test_every_label_is_served_or_counted_as_lost(options, grouped, masked):
    rows = [r if masked else {"input_ids": r["input_ids"]} for r in make_rows(30, longest=30)]
    if grouped and options["too_long"] == "drop":
        options = options | {"group_size": 2}
    loader = PackedLoader(rows, 26, model=None, **options)
    served = sum(int((batch["labels"] != -100).sum()) for batch in loader)
    labels = sum(x != -100 for row in rows for x in row.get("labels", row["input_ids"])[1:])
    assert served + loader.batch_sampler.summary()["too_long_labels_lost"] == labels

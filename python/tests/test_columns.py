"""No column is lost unnoticed: packed rows, the model's inputs, and what is refused."""

import itertools

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import kinds
from kinds import BUDGET, texts, tiny
from lockstep import PackedCollator, PackedLoader, pack_step


def packed_row(samples, form, padding=0):
    row = {"input_ids": [token for sample in samples for token in sample] + [0] * padding}
    numbers = [n for n, sample in enumerate(samples, 1) for _ in sample]
    row["attention_mask"] = [n if form == "attention_mask" else 1 for n in numbers] + [0] * padding
    if form == "position_ids":
        row[form] = [i for sample in samples for i in range(len(sample))] + [0] * padding
    if form == "seq_lengths":
        row[form] = [len(sample) for sample in samples]
    if form in ("seq_start_id", "cu_seqlens"):
        offsets = [0, *itertools.accumulate(map(len, samples))]
        row[form] = offsets[:-1] if form == "seq_start_id" else [*offsets, -1]
    return row


def samples_in(batches):
    found = []
    for batch in batches:
        if "attention_mask" in batch:
            lines = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
            found += [tokens[attended].tolist() for tokens, attended in lines]
        else:
            sizes = batch["cu_seq_lens_q"].diff().tolist()
            found += [tokens.tolist() for tokens in batch["input_ids"][0].split(sizes)]
            assert batch["position_ids"][0].tolist() == [i for n in sizes for i in range(n)]
    return sorted(found)


samples = st.lists(st.integers(1, 99), min_size=1, max_size=8)


@given(
    rows=st.lists(st.lists(samples, min_size=1, max_size=4), min_size=1, max_size=5),
    form=st.sampled_from(
        ["position_ids", "attention_mask", "seq_lengths", "seq_start_id", "cu_seqlens"]
    ),
    padding=st.integers(0, 2),
    store=st.sampled_from([list, Dataset.from_list]),
    layout=st.sampled_from(["packed", "padded"]),
)
def test_packed_rows_are_taken_apart(rows, form, padding, store, layout):
    stored, want = [packed_row(row, form, padding) for row in rows], sorted(itertools.chain(*rows))
    assert samples_in(PackedLoader(store(stored), 8, model=None, layout=layout)) == want
    assert samples_in(pack_step(stored, 8, model=None, layout=layout)) == want
    assert samples_in([PackedCollator(layout=layout)(stored)]) == want


@pytest.mark.parametrize("form", ["position_ids", "attention_mask", "seq_lengths", "seq_start_id"])
def test_one_packed_row_among_many_is_found(form):
    rows = [packed_row([[1, 2, 3]], form)] * 200
    rows[101] = packed_row([[4, 5], [6]], form)
    found = samples_in(PackedLoader(Dataset.from_list(rows), 64, model=None))
    assert found[-3:] == [[1, 2, 3], [4, 5], [6]]


def test_an_error_about_a_sample_names_its_stored_row():
    rows = [packed_row([[1]] * 5, "seq_lengths"), packed_row([[1], [2] * 9], "seq_lengths")]
    with pytest.raises(ValueError, match=r"^row 1: a sample of 9 tokens"):
        PackedLoader(rows, 8, model=None)
    with pytest.raises(ValueError, match=r"row 0 has 2 tokens, but its seq_lengths are \[1, 2\]"):
        PackedLoader([{"input_ids": [1, 2], "seq_lengths": [1, 2]}], 8, model=None)


def test_positions_of_the_users_own_are_kept():
    batch = PackedCollator()([{"input_ids": [1, 2, 3], "position_ids": [0, 7, 8]}, [4, 5]])
    assert batch["position_ids"].tolist() == [[0, 7, 8, 0, 1]]


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("weights", [0.5, 1.0, 2.0], "has a number for each token"),
        ("token_type_ids", [0, 1, 1], "has a number for each token"),
        ("pixel_values", torch.zeros(4, 2), "looks like an input of a model"),
    ],
)
def test_a_column_that_seems_to_matter_is_refused_until_accounted_for(name, value, why):
    rows = [{"input_ids": [1, 2, 3], name: value}]
    for collate in (
        lambda **options: PackedCollator(**options)(rows),
        lambda **options: next(iter(PackedLoader(rows, 8, model=None, **options))),
        lambda **options: pack_step(rows, 8, model=None, **options)[0],
    ):
        with pytest.raises(ValueError, match=f"'{name}' {why}.*\nhint: .*ignore_columns"):
            collate()
        assert name not in collate(ignore_columns=[name])
        if not torch.is_tensor(value):
            assert collate(columns=[name])[name].tolist() == [value]


@pytest.mark.parametrize(
    "value", [[0], [0, 2], [2, 5], [3], [2, 3], [[0, 2], [2, 5]], [0, 2, 8, -1]]
)
def test_integers_that_could_list_a_rows_samples_are_refused(value):
    rows = [{"input_ids": [1, 2, 3, 4, 5], "documents": value}]
    with pytest.raises(ValueError, match=r"'documents' could say where.*\nhint: .*seq_lengths"):
        PackedLoader(rows, 8, model=None)
    assert len(PackedLoader(rows, 8, model=None, ignore_columns=["documents"])) == 1


@pytest.mark.parametrize("offsets", [[0, 9], [2, 1], [0.0, 1.5]])
def test_offsets_that_do_not_fit_their_row_are_named(offsets):
    with pytest.raises(ValueError, match=r"row 0 has 3 tokens, but its seq_start_id is"):
        PackedLoader([{"input_ids": [1, 2, 3], "seq_start_id": offsets}], 8, model=None)


def test_other_columns_are_named_and_left_out(caplog):
    rows = [{**row, "id": 7, "text": "hi", "prompt_ids": [1] * 7} for row in texts()]
    loader = PackedLoader(rows, BUDGET, model=tiny("llama"), max_samples=1)
    assert caplog.messages[-1].endswith("; columns not used: 'id', 'prompt_ids', 'text'")
    assert len(list(loader)) == len(rows)  # although one row is as long as its prompt_ids


@pytest.mark.parametrize("store", [list, Dataset.from_list])
def test_one_image_among_many_rows_is_found_and_trained_on(store):
    case = kinds.make("vision")
    pictured = case.rows[1]
    case.rows = [dict.fromkeys(pictured) | row for row in texts([5] * 99)]
    case.rows[50] = {k: v.tolist() if torch.is_tensor(v) else v for k, v in pictured.items()}
    loader = PackedLoader(store(case.rows), 1024, model=case.model, gradient_accumulation_steps=3)
    for batch in next(loader.steps()):
        case.model(**batch).loss.backward()
    got = kinds.gradient(case.model)

    case.rows[50] = pictured
    case.rows = [{k: v for k, v in row.items() if v is not None} for row in case.rows]
    kinds.backward_alone(case)
    kinds.assert_same_gradient(got, kinds.gradient(case.model))


def test_a_row_with_an_image_is_not_cut():
    case = kinds.make("vision")
    with pytest.raises(ValueError, match=r"row \d cannot be cut, since its pixel_values"):
        PackedLoader(case.rows, 32, model=case.model, too_long="truncate")


def test_padding_that_nothing_marks_is_refused():
    rows = [(row["input_ids"] + [0] * 64)[:64] for row in texts()]
    with pytest.raises(ValueError, match="would be trained on padding"):
        PackedLoader(rows, BUDGET, model=tiny("llama"))


def test_a_classifiers_label_may_have_its_usual_name():
    model = kinds.make("classifier").model
    (batch,) = PackedLoader([{"input_ids": [5, 6], "label": 2}], BUDGET, model=model)
    assert batch["labels"].tolist() == [2]

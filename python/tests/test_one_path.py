"""A dataset, a stream and the rows of one step get the same checks and the same batches."""

import inspect
import pickle

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lockstep
from forked import error_of, fork
from kinds import llama4, tiny

BUDGET = 256


def from_dataset(rows, **options):
    return next(lockstep.PackedLoader(rows, BUDGET, **options).steps())


def from_stream(rows, **options):
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    return next(lockstep.PackedLoader(stream, BUDGET, **options).steps())


def from_step(rows, **options):
    return lockstep.pack_step(rows, BUDGET, **options)


WAYS = pytest.mark.parametrize("way", [from_dataset, from_stream, from_step])
TOKENS = [list(range(start, start + 9)) for start in range(3, 40, 9)]
MISTAKES = {
    "has the token 9,999": [{"input_ids": ids} for ids in [*TOKENS, [5, 9999]]],
    "each label is the next token": [
        {"input_ids": ids, "labels": [*ids[1:], -100]} for ids in TOKENS
    ],
    "rows are padded with token 2": [{"input_ids": [*ids, 2, 2, 2]} for ids in TOKENS],
    "'weights' has a number for each token": [
        {"input_ids": ids, "weights": [0.5] * len(ids)} for ids in TOKENS
    ],
    "row 5.*: a sample of 257 tokens exceeds the budget of 256": [
        {"input_ids": ids} for ids in [*TOKENS, [5] * 257]
    ],
}


@WAYS
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_on_every_way_in(way, message):
    with pytest.raises(ValueError, match=message):
        way(MISTAKES[message], model=tiny("llama", pad_token_id=2))


def test_one_step_may_have_nothing_to_learn_from():
    rows = [{"input_ids": ids, "labels": [-100] * len(ids)} for ids in TOKENS]
    (batch,) = from_step(rows, model=tiny("llama"))
    assert (batch["loss_share"], batch["num_items_in_batch"]) == (0, 1)


def samples_in(batch):
    lengths = batch["cu_seq_lens_q"].diff().tolist()
    columns = (batch[name][0].split(lengths) for name in ("input_ids", "labels", "position_ids"))
    return sorted([part.tolist() for part in sample] for sample in zip(*columns, strict=True))


@WAYS
def test_every_way_in_gives_the_same_samples_and_counts(way):
    rows = [
        {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "loss_mask": [0, 0, 1, 1]},
        {"input_ids": [8, 9, 3, 4], "attention_mask": [1, 1, 2, 2], "loss_mask": [1, 1, 1, 1]},
    ]
    (batch,) = way(rows, model=tiny("llama"))
    assert samples_in(batch) == [
        [[3, 4], [-100, 4], [0, 1]],
        [[5, 6, 7], [-100, -100, 7], [0, 1, 2]],
        [[8, 9], [-100, 9], [0, 1]],
    ]
    assert (batch["num_items_in_batch"], batch["num_samples_in_step"]) == (3, 3)


@st.composite
def rows_of_any_kind(draw):
    tokens = draw(st.lists(st.integers(0, 99), min_size=1, max_size=6))
    flags = st.lists(st.integers(0, 1), min_size=len(tokens), max_size=len(tokens))
    kind = draw(st.sampled_from([list, np.array, torch.tensor]))
    row = {"input_ids": kind(tokens)}
    for name in draw(st.sets(st.sampled_from(["attention_mask", "loss_mask", "labels"]))):
        row[name] = None if name != "labels" and draw(st.booleans()) else kind(draw(flags))
    return row


def as_lists(row):
    return {name: np.asarray(value).tolist() for name, value in row.items()}


@given(st.lists(rows_of_any_kind(), min_size=1, max_size=8))
def test_rows_that_are_read_together_come_out_as_each_does_alone(rows):
    dataset = lockstep.PackedDataset(rows)
    for number, together in enumerate(dataset.__getitems__(list(range(len(rows))))):
        assert as_lists(together) == as_lists(dataset[number])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"loss_mask": [1, 0.5]}, "row 7: loss_mask holds 0.5"),
        ({"loss_mask": [1]}, "row 7 has 2 input_ids but 1 values in loss_mask"),
        ({"input_ids": [[1, 2]]}, r"row 7: input_ids is \[\[1, 2\]\], not a flat sequence"),
    ],
)
def test_the_bad_row_is_named_among_rows_that_are_read_together(bad, message):
    rows = [{"input_ids": [1, 2], "loss_mask": [1, 1]}, [3, 4, 5], []] * 4
    rows[7] = rows[0] | bad
    with pytest.raises(ValueError, match=message):
        lockstep.PackedDataset(rows).__getitems__(list(range(2, len(rows))))


def test_an_error_keeps_its_row_and_its_option_as_data():
    rows = [[1, 2], {"input_ids": [1] * 12, "seq_lengths": [3, 9]}]
    with pytest.raises(ValueError, match=r"^row 1: a sample of 9 tokens") as caught:
        lockstep.PackedLoader(rows, 16, model=None, max_length=8)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.rows, error.tokens, error.limit, error.option) == ([1], 9, 8, "max_length")
    assert (error.options, str(error)) == ({"max_length", "too_long"}, str(caught.value))


def test_the_loaders_signature_shows_every_argument():
    ours = inspect.signature(lockstep.PackedLoader).parameters
    for part in lockstep.PackedSampler, torch.utils.data.DataLoader:
        assert inspect.signature(part).parameters.keys() <= ours.keys()
    assert not any(each.kind is each.VAR_KEYWORD for each in ours.values())


@pytest.mark.parametrize("way", [from_dataset, from_step])
def test_groups_may_name_a_column(way):
    rows = [{"input_ids": [number] * 100, "prompt": f"p{number % 2}"} for number in range(4)]
    for batch in way(rows, model=None, groups="prompt"):
        assert batch["input_ids"].unique().tolist() in ([0, 2], [1, 3])


def test_only_the_loader_measures_a_cost():
    with pytest.raises(TypeError, match=r"must be a lockstep\.Cost"):
        from_step(TOKENS, model=tiny("llama"), cost="measured")


def pickled_loader(rank):
    loader = lockstep.PackedLoader(TOKENS, 18, model=tiny("llama"))
    batches = [batch["input_ids"].tolist() for batch in pickle.loads(pickle.dumps(loader))]
    return batches == [batch["input_ids"].tolist() for batch in loader]


def test_a_loader_can_be_pickled_on_ranks():
    assert fork(2, pickled_loader) == [True, True]


def test_a_padded_model_is_planned_once(tmp_path, wrap_binary):
    wrap_binary(f'tee -a {tmp_path}/requests | "$real" "$@"')
    loader = lockstep.PackedLoader(TOKENS, BUDGET, model=llama4(floor_scale=4))
    assert (loader.layout, len(list(loader))) == ("padded", 1)
    assert (tmp_path / "requests").read_bytes().count(b'"call": "epoch"') == 1


def test_a_release_of_accelerate_that_would_divide_the_loader_again_is_refused(monkeypatch):
    import accelerate

    monkeypatch.setattr(accelerate.Accelerator, "prepare_data_loader", lambda _, loader: loader)
    with pytest.raises(RuntimeError, match="does not read _is_accelerate_prepared"):
        lockstep.PackedLoader(TOKENS, BUDGET, model=None)


def test_a_step_of_scoring_leaves_the_loss_of_the_next_step_alone():
    config = transformers.BertConfig(
        vocab_size=64, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.BertForTokenClassification(config).eval()
    labelled = [{"input_ids": ids, "labels": [n % 2 for n in ids]} for ids in TOKENS]
    losses = []
    for _ in range(2):
        losses.append(sum(model(**b).loss.item() for b in from_step(labelled, model=model)))
        from_step(TOKENS, model=model)
    assert losses[1] == pytest.approx(losses[0])


def step_with_a_column_on_one_rank(rank):
    rows = [{"input_ids": ids} | ({"weights": ids} if rank else {}) for ids in TOKENS]
    return error_of(lambda: from_step(rows, model=None))


def test_all_ranks_refuse_a_column_that_one_rank_has():
    for error in fork(2, step_with_a_column_on_one_rank):
        assert "'weights' has a number for each token" in error


@pytest.mark.parametrize("max_tokens", [None, 4096])
def test_a_step_is_checked_on_at_most_twice_its_fullest_batch(max_tokens):
    model, sizes = tiny("llama"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, a: sizes.append(a[0].numel()))
    lockstep.pack_step([range(3, 43)] * 64, max_tokens, model=model, max_samples=2)
    assert 80 <= max(sizes) <= 160


def test_a_classifier_that_needs_the_last_token_takes_a_stream():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 64}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    model = transformers.BartForSequenceClassification(transformers.BartConfig(**sizes, **heads))
    rows = [{"input_ids": [0, *range(5, 15 + n), 2], "labels": n % 2} for n in range(4)]
    assert sum(len(batch["labels"]) for batch in from_stream(rows, model=model)) == 4


@pytest.mark.parametrize(
    ("given", "wanted"), [(torch.bfloat16, torch.bfloat16), (torch.float64, torch.float32)]
)
def test_a_regressions_labels_keep_their_half_precision(given, wanted):
    model = tiny("qwen2", transformers.AutoModelForSequenceClassification, num_labels=1)
    rows = [{"input_ids": ids, "labels": torch.tensor(0.5, dtype=given)} for ids in TOKENS]
    batches = from_step(rows, model=model, check_isolation=False)
    assert {batch["labels"].dtype for batch in batches} == {wanted}


def test_setting_a_streams_present_epoch_keeps_its_position():
    stream = datasets.Dataset.from_dict({"input_ids": TOKENS * 5}).to_iterable_dataset()
    loader = lockstep.PackedLoader(stream, 18, model=None)
    next(batches := iter(loader))
    before = loader.state_dict()
    loader.set_epoch(0)
    assert (loader.state_dict(), before["step"]) == (before, 1)
    batches.close()


def test_an_epoch_that_is_set_again_at_its_last_batch_is_repeated():
    sampler = lockstep.PackedSampler([5], 8)
    for _ in sampler:
        sampler.set_epoch(0)
    assert (list(sampler), sampler.epoch) == ([[0]], 0)


def test_a_collator_and_a_device_may_be_assigned_later():
    loader = lockstep.PackedLoader(TOKENS, 18, model=None, num_replicas=2, rank=0)

    def with_one_label(rows, collate=loader.collate_fn):
        batch = collate(rows)
        batch["labels"][0, 2:] = -100
        return batch

    loader.collate_fn = with_one_label
    assert [batch["num_items_in_batch"] for batch in loader] == [2, 2]
    loader.device = torch.device("meta")
    assert all(batch["input_ids"].is_meta for batch in loader)

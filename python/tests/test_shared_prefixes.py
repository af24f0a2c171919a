"""Shared prefixes in one process, beside each sample alone."""

import copy
import sys
from collections import Counter
from itertools import takewhile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

import kinds
import lockstep
from kinds import assert_same_gradient, gradient
from support import backward_unpacked, make_model
from trees import by_sample, distinct_tokens, log_probs_alone, make_trees

MODEL = make_model(num_attention_heads=4)
SHARING = {"group_size": 3, "share_prefixes": True}
CAUSAL = [*takewhile(lambda kind: kind != "classifier", kinds.KINDS), "vision, text only"]


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999), groups=st.integers(1, 3), size=st.integers(1, 5), cut=st.booleans()
)
def test_random_trees_give_the_gradient_and_log_probs_of_each_sample(seed, groups, size, cut):
    rows = make_trees(seed, groups, size)
    distinct = [distinct_tokens(rows[first : first + size]) for first in range(0, len(rows), size)]
    budget = 20 if cut else max(distinct)
    options = {"group_size": size, "share_prefixes": True, "divide_groups": cut}
    batches = lockstep.pack_step(rows, budget, model=MODEL, columns=["number"], **options)
    assert all(batch["input_ids"].numel() <= budget for batch in batches)
    # Only a prefix of a token or two is not worth sharing.
    computed = sum(batch["input_ids"].numel() for batch in batches)
    assert distinct_tokens(rows) <= computed
    assert cut or computed <= sum(distinct) + 2 * (len(rows) - groups)

    backward_unpacked(MODEL, rows)
    want, numbers = gradient(MODEL), []
    for batch in batches:
        MODEL(**batch).loss.backward()
        for number, scores in by_sample(batch, lockstep.log_probs(MODEL, batch)):
            torch.testing.assert_close(scores, log_probs_alone(MODEL, rows[number]))
            numbers.append(number)
    torch.testing.assert_close(gradient(MODEL), want)
    assert sorted(numbers) == list(range(len(rows)))
    assert cut or all(numbers[i] + 1 == numbers[i + 1] for i in range(len(rows)) if (i + 1) % size)


def forked(case):
    """Make each three rows begin alike, as far as the shortest reaches."""
    for number, row in enumerate(case.rows):
        first = case.rows[number - number % 3]
        common = min(len(row["input_ids"]), len(first["input_ids"])) - 2
        for name, values in row.items():
            row[name] = first[name][:common] + values[common:]
    return case


@pytest.mark.parametrize("kind", [kind for kind in CAUSAL if kind != "router loss"])
def test_every_causal_model_shares_or_keeps_samples_whole(kind, caplog):
    case = forked(kinds.make(kind))
    kinds.backward_alone(case)
    want = gradient(case.model)
    budget = 128 if case.layout == "packed" else 180
    loader = lockstep.PackedLoader(
        case.rows, budget, model=case.model, gradient_accumulation_steps=3, **SHARING
    )
    (step,) = loader.steps()
    for batch in step:
        case.model(**batch).loss.backward()
    assert_same_gradient(gradient(case.model), want)

    shares = any("past_key_values" in batch for batch in step)
    assert shares == (case.layout == "packed") or kinds.VERSION_4
    assert shares != ("samples stay whole, since" in caplog.text)
    for batch in step:
        with torch.no_grad():
            loss = -lockstep.log_probs(case.model, batch).sum() / batch["num_items_in_batch"]
            torch.testing.assert_close(loss, case.model(**batch).loss)


def test_a_routers_loss_keeps_its_weight():
    case = kinds.make("router loss")
    (batch,) = lockstep.pack_step(
        case.rows, 128, model=case.model, groups=[0] * 14, share_prefixes=True
    )
    assert batch["input_ids"].numel() == 20
    case.model(**batch).loss.backward()
    assert_same_gradient(gradient(case.model), kinds.expected("router loss"))


@pytest.mark.parametrize("heeds_the_mask", [True, False])
def test_a_routers_loss_counts_a_shared_token_for_each_sample(monkeypatch, caplog, heeds_the_mask):
    model, rows = kinds.make("router loss").model, make_trees(3, 1, 6)
    if not heeds_the_mask:
        source = sys.modules[type(model).__module__]
        balance = source.load_balancing_loss_func
        monkeypatch.setattr(source, "load_balancing_loss_func", lambda *args: balance(*args[:3]))
    results = []
    for options in {}, {"group_size": 6, "share_prefixes": True}:
        (batch,) = lockstep.pack_step(rows, 128, model=model, **options)
        output = model(**batch)
        output.loss.backward()
        results.append((output.loss, output.aux_loss, gradient(model)))
    torch.testing.assert_close(*results)
    assert (batch["input_ids"].numel() == distinct_tokens(rows)) == heeds_the_mask
    assert ("has an auxiliary loss that changes" in caplog.text) != heeds_the_mask


def test_a_model_that_mixes_neighbouring_tokens_keeps_samples_whole():
    def shift(module, args, kwargs):
        inside = (kwargs["position_ids"] > 0)[..., None]
        return (args[0] + inside * args[0].roll(1, 1), *args[1:]), kwargs

    model, rows = make_model(), make_trees(0, 2, 3)
    model.model.layers[0].register_forward_pre_hook(shift, with_kwargs=True)
    (batch,) = lockstep.pack_step(rows, 128, model=model, **SHARING)
    assert batch["input_ids"].numel() == sum(len(row["input_ids"]) for row in rows)
    with pytest.raises(
        ValueError, match=r"must stay whole, since Llama.* lie apart; row 0: a group"
    ):
        lockstep.PackedLoader([rows[0]] * 3, len(rows[0]["input_ids"]), model=model, **SHARING)


def test_an_attention_that_packs_by_itself_gives_way_to_segments():
    AttentionInterface.register("own", AttentionInterface()["sdpa"])
    AttentionMaskInterface.register("own", sdpa_mask)
    model, rows = make_model(), make_trees(1, 1, 3)
    model.config._attn_implementation = "own"
    (batch,) = lockstep.pack_step(rows, 128, model=model, **SHARING)
    assert batch["input_ids"].numel() == distinct_tokens(rows)
    model(**batch).loss.backward()
    got = gradient(model)
    backward_unpacked(model, rows)
    assert_same_gradient(got, gradient(model))
    assert model.config._attn_implementation == "own"


def test_logits_are_computed_once_and_only_for_labels():
    model, shapes = make_model(), []
    rows = [{"input_ids": [1] * 9 + [n, 5], "labels": [-100] * 9 + [n, 5]} for n in range(3)]
    for options, logits in (SHARING, 4), ({"layout": "packed"}, 6), ({"layout": "padded"}, 6):
        (batch,) = lockstep.pack_step(rows, 64, model=model, **{"group_size": 3, **options})
        with model.lm_head.register_forward_hook(lambda *call: shapes.append(call[2].shape[:2])):
            scores, best = lockstep.log_probs(
                model, batch, temperature=0.5, statistics=lambda logits: logits.argmax(-1)
            )
        assert shapes.pop() == (1, logits)
        want = 2 * model(torch.tensor([row["input_ids"] for row in rows])).logits[:, 8:10]
        labelled = batch["labels"] != -100
        assert best[labelled].tolist() == want.argmax(-1).flatten().tolist()
        picked = want.log_softmax(-1).flatten(0, 1)[range(6), batch["labels"][labelled]]
        torch.testing.assert_close(scores[labelled], picked)


def test_a_copy_takes_the_batches_and_a_stranger_refuses_them():
    model = make_model()
    (batch,) = lockstep.pack_step(make_trees(1, 1, 3), 64, model=model, **SHARING)
    assert copy.deepcopy(model)(**batch).loss == model(**batch).loss
    with pytest.raises(RuntimeError, match="the model was not prepared"):
        lockstep.log_probs(make_model(), batch)


def test_divided_groups_resume_under_another_budget_with_workers():
    rows, seen = make_trees(2, 6, 6), Counter()
    options = {
        "group_size": 6,
        "share_prefixes": True,
        "divide_groups": True,
        "columns": ["number"],
    }
    state = None
    for budget, steps in (24, 3), (40, 2), (30, 99):
        loader = lockstep.PackedLoader(rows, budget, model=MODEL, num_workers=1, **options)
        if state:
            loader.load_state_dict(state)
        for _, batch in zip(range(steps), loader, strict=False):
            for number, scores in by_sample(batch, lockstep.log_probs(MODEL, batch)):
                torch.testing.assert_close(scores, log_probs_alone(MODEL, rows[number]))
                seen[number] += 1
        state = loader.state_dict()
    assert seen == Counter(range(len(rows)))


def test_tokens_with_other_inputs_are_not_shared():
    rows = [
        {"input_ids": [1, 2, 3, 4], "position_ids": [n, n + 1, n + 2, n + 3]} for n in (0, 0, 7)
    ]
    (batch,) = lockstep.pack_step(rows, 64, model=MODEL, **SHARING)
    assert sorted(batch["position_ids"][0].tolist()) == [0, 1, 2, 3, 7, 8, 9, 10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "needs hooks on the model"),
        ({"align": 2}, "cannot go with align"),
        ({"layout": "padded"}, "cannot go with layout"),
        ({"max_tokens": 6}, r"row 0: a group of 7 distinct tokens exceeds(?s:.*)divide_groups"),
    ],
)
def test_refusals(options, message):
    rows = [[1, 2, 3, 4, last] for last in range(3)]
    for make in lockstep.PackedLoader, lockstep.pack_step:
        with pytest.raises(ValueError, match=message):
            make(rows, **{"max_tokens": 64, "model": MODEL, **SHARING, **options})


def test_a_batch_that_has_kept_only_its_tensors_is_refused():
    model, rows = make_model(), [[1, 2, 3, 4], [1, 2, 3, 5]]
    (batch,) = lockstep.pack_step(rows, 64, model=model, group_size=2, share_prefixes=True)
    tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
    for call in lambda: model(**tensors), lambda: lockstep.log_probs(model, tensors):
        with pytest.raises(ValueError, match="has lost its past_key_values"):
            call()

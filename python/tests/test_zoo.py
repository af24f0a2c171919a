"""A few models that each need a mechanism of their own. `make test-models` runs all of them."""

import pytest
import torch

import lockstep
from kinds import Case, assert_same_gradient, backward_alone, gradient
from zoo import tiny_model
from zoo_results import (
    ROWS,
    SHARES,
    gradient_alone,
    packs_without_lockstep,
    padded_batch,
    results_of,
    rows_with_pad_tokens,
)


@pytest.mark.parametrize("kind", ["gemma4", "roberta", "whisper", "xglm"])
def test_a_model_shares_prefixes_and_gets_the_gradient_of_each_sample_alone(kind):
    assert [result.outcome for result in results_of(kind)] == [SHARES, SHARES]


def test_the_comparison_with_transformers_own_packing_tells_models_apart():
    for kind, packs in ("llama", True), ("bloom", False):
        assert packs_without_lockstep(tiny_model(kind), gradient_alone(tiny_model(kind))) == packs


@pytest.mark.parametrize("kind", ["bigbird_pegasus", "mamba2"])
def test_only_unshifted_labels_are_shifted_although_the_loss_is_rounded(kind):
    model = tiny_model(kind).bfloat16()
    (batch,) = lockstep.pack_step(ROWS, 256, model=model)
    model(**batch).loss.backward()
    got, want = gradient(model).float(), gradient_alone(tiny_model(kind))
    assert (got - want).norm() < 0.1 * want.norm()


@pytest.mark.parametrize("share_prefixes", [False, True])
def test_positions_skip_pad_tokens_where_the_model_does(share_prefixes):
    model, rows = tiny_model("roberta"), rows_with_pad_tokens()
    (batch,) = lockstep.pack_step(rows, 256, model=model, share_prefixes=share_prefixes)
    assert len(batch["input_ids"]) == 1
    model(**batch).loss.backward()
    got = gradient(model)
    backward_alone(Case(model, "packed", rows))
    assert_same_gradient(got, gradient(model))


@pytest.mark.parametrize("call", ["own positions", "left padding"])
def test_pack_model_keeps_the_positions_that_such_a_model_would_use(call):
    model, batch = tiny_model("roberta"), padded_batch()
    del batch["labels"]
    if call == "left padding":
        batch = {name: value.flip(1) for name, value in batch.items()}
    else:
        batch["position_ids"] = torch.arange(batch["input_ids"].shape[1]).expand(len(ROWS), -1)
    is_real = batch["attention_mask"] == 1
    want = model(**batch).logits[is_real]
    torch.testing.assert_close(lockstep.pack_model(model)(**batch).logits[is_real], want)
